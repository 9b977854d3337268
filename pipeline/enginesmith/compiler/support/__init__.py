"""The operator matrix and the checker that reads it."""
