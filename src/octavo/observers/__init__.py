"""Observers watch tensors during calibration and choose their quantization parameters."""
