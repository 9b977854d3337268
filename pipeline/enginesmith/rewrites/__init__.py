"""Exact graph rewrites that close operator gaps, one file for each family. `rewrite` registers your own."""

from enginesmith.graphs.builder import Builder, Decline
from enginesmith.rewrites.rule import Rewrite, rewrite

__all__ = ["Builder", "Decline", "Rewrite", "rewrite"]
