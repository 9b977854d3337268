"""The order of work, the cache and the output folder."""
