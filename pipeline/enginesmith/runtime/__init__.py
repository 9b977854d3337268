"""Opening and choosing the engines of an output folder."""
