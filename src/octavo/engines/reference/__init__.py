"""The NumPy engine that defines the bits of every step."""
