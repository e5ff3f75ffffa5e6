"""Quantizing and dequantizing arrays. Small ones stay in NumPy, which gives the same bits."""

import numpy as np

from octavo.tensor.dtypes import qint32
from octavo.tensor.placement import Data, to_host
from octavo.tensor.qparams import QParams

# From this size a native call repays its overhead. The engines are imported only then.
LARGE = 2**15

_last: tuple[QParams | None, int, tuple[np.ndarray, ...]] = None, 0, ()


@np.errstate(over="ignore")
def quantize_array(x: np.ndarray, params: QParams, device: str = "cpu") -> Data:
    """`clamp(round_half_even(x * (1 / scale)) + zero_point)`. NaN gives the zero point."""
    x = x.astype(np.float32, copy=False)
    if device != "cpu" or x.size >= LARGE:
        from octavo.tensor.kernels import run_quantize

        return run_quantize(x, params, device)
    inverse, zero_point, low, high = _operands(params, x.ndim)
    steps = np.asarray(np.rint(x * inverse) + zero_point)
    np.maximum(np.minimum(steps, high, out=steps), low, out=steps)
    np.copyto(steps, zero_point, where=np.isnan(steps))
    return steps.astype(params.dtype.storage)


@np.errstate(over="ignore")
def dequantize_array(integers: Data, params: QParams, device: str = "cpu") -> np.ndarray:
    if device != "cpu" or integers.size >= LARGE:
        from octavo.tensor.kernels import run_dequantize

        return to_host(run_dequantize(integers, params, device))
    scale, zero_point = _broadcast(params, integers.ndim)
    centred = np.asarray(integers.astype(zero_point.dtype) - zero_point, np.float32)
    return np.multiply(centred, scale, out=centred)


@np.errstate(over="ignore")
def is_unclamped(x: np.ndarray, params: QParams) -> np.ndarray:
    """Where quantizing `x` only rounds."""
    inverse, zero_point, *_ = _operands(params, x.ndim)
    steps = np.rint(x.astype(np.float32, copy=False) * inverse) + zero_point
    return np.asarray((params.quant_min <= steps) & (steps <= params.quant_max))


def _operands(params: QParams, rank: int) -> tuple[np.ndarray, ...]:
    """The inverse scale, the zero point and the limits, ready for ufuncs.

    Making them takes as long as quantizing a small array, so the last ones are kept.
    """
    global _last
    if (last := _last)[0] is not params or last[1] != rank:
        scale, zero_point = _broadcast(params, rank)
        low, high = (
            np.array(params.quant_min, zero_point.dtype),
            np.array(params.quant_max, zero_point.dtype),
        )
        _last = last = params, rank, (np.reciprocal(scale), zero_point, low, high)
    return last[2]


def _broadcast(params: QParams, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The scale, and the zero point in a float type that holds each integer exactly."""
    zero_point = params.zero_point.astype(np.float64 if params.dtype is qint32 else np.float32)
    if params.axis is None:
        return params.scale, zero_point
    shape = (-1,) + (1,) * (rank - 1 - params.axis)
    return params.scale.reshape(shape), zero_point.reshape(shape)
