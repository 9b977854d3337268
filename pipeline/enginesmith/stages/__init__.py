"""The order of work, and the output folder."""
