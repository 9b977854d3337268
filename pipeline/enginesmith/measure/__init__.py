"""Parity, task accuracy, latency and throughput."""
