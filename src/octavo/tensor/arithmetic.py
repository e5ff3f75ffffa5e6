"""Quantizing and dequantizing arrays. Small ones stay in NumPy, which gives the same bits."""

import numpy as np

from octavo.tensor.dtypes import qint32
from octavo.tensor.qparams import QParams

# From this size a native call repays its overhead. The engines are imported only then.
LARGE = 2**15


@np.errstate(over="ignore")
def quantize_array(x: np.ndarray, params: QParams, device: str = "cpu") -> np.ndarray:
    """`clamp(round_half_even(x * (1 / scale)) + zero_point)`. NaN gives the zero point."""
    x = x.astype(np.float32, copy=False)
    if device != "cpu" or x.size >= LARGE:
        from octavo.tensor.kernels import run_quantize

        return run_quantize(x, params, device)
    steps = unclamped(x, params)
    np.minimum(steps, params.quant_max, out=steps)
    np.maximum(steps, params.quant_min, out=steps)
    np.copyto(steps, _along(params.zero_point, params, x), where=np.isnan(steps))
    return steps.astype(params.dtype.storage)


@np.errstate(over="ignore")
def dequantize_array(integers: np.ndarray, params: QParams, device: str = "cpu") -> np.ndarray:
    if device != "cpu" or integers.size >= LARGE:
        from octavo.tensor.kernels import run_dequantize

        return run_dequantize(integers, params, device)
    values: np.ndarray = integers.astype(_exact_float(params))
    values -= _along(params.zero_point, params, integers)
    values = values.astype(np.float32, copy=False)
    values *= _along(params.scale, params, integers)
    return values


def unclamped(x: np.ndarray, params: QParams) -> np.ndarray:
    """The integers for float32 `x` before they are clamped, held exactly in floats."""
    steps = np.rint(x * (1 / _along(params.scale, params, x)))
    steps = np.asarray(steps, _exact_float(params))
    steps += _along(params.zero_point, params, x)
    return steps


def _exact_float(params: QParams) -> type:
    return np.float64 if params.dtype is qint32 else np.float32


def _along(values: np.ndarray, params: QParams, x: np.ndarray) -> np.ndarray:
    return values if params.axis is None else values.reshape(-1, *[1] * (x.ndim - 1 - params.axis))
