"""Quantized tensors, their dtypes and their parameters."""
