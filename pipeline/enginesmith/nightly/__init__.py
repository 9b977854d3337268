"""Nightly builds: plans, their history, gates against the promoted engines, and promotion."""
