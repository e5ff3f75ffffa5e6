"""The passes of `refine`, which trade calibration time for accuracy."""
