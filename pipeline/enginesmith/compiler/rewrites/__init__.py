"""Exact graph rewrites that close operator gaps, one file for each family."""
