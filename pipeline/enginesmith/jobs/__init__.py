"""Running work in other processes, and caching its results."""
