"""Quantizing and dequantizing in one step, with a straight-through gradient."""

from typing import Any

import numpy as np

from octavo.tensor.arithmetic import dequantize_array, is_unclamped, quantize_array
from octavo.tensor.arrays import from_numpy, is_torch, to_numpy
from octavo.tensor.dtypes import QDType, as_qdtype, qint8, quint8
from octavo.tensor.qparams import QParams, per_channel_qparams, per_tensor_qparams


def fake_quantize_per_tensor(
    x: Any,
    scale: float,
    zero_point: int,
    dtype: QDType = quint8,
    *,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Any:
    """The values that `x` has once quantized. The gradient is 1, or 0 where `x` was clamped."""
    params = per_tensor_qparams(scale, zero_point, as_qdtype(dtype), quant_min, quant_max)
    return _fake_quantize(x, to_numpy(x, "x"), params)


def fake_quantize_per_channel(
    x: Any,
    scales: Any,
    zero_points: Any,
    axis: int,
    dtype: QDType = qint8,
    *,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Any:
    """As `fake_quantize_per_tensor`, with parameters for each index of `axis`."""
    array = to_numpy(x, "x")
    limits = as_qdtype(dtype), quant_min, quant_max
    params = per_channel_qparams(scales, zero_points, axis, array.shape, *limits)
    return _fake_quantize(x, array, params)


def _fake_quantize(x: Any, array: np.ndarray, params: QParams) -> Any:
    values = dequantize_array(quantize_array(array, params), params)
    if array.dtype.kind != "f":
        return from_numpy(values, is_torch(x))
    if not is_torch(x):
        return values.astype(array.dtype, copy=False)
    result = from_numpy(values, True).to(x)
    if not x.requires_grad:
        return result
    inside = from_numpy(is_unclamped(array, params), True).to(x.device)
    # The difference is exactly zero, and carries the gradient.
    return result + (x - x.detach()).where(inside, 0)
