"""What `refine` does to a calibrated graph, and the measurements that it decides by.

*Noise* is the squared error that a rounding adds to the model's outputs, as a share of their
energy: 0.001 is 30 dB. A *site* is a tensor that is quantized. `refine.py` has the passes in order.
"""
