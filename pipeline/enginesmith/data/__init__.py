"""Generated samples, and calibration and evaluation sets."""
