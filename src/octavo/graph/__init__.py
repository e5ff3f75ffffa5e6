"""Capture, and the passes over torch.fx graphs, one pass a file."""
