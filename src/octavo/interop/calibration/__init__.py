"""Calibration samples from files, and the batches that a model makes of them."""
