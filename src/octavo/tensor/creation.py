"""Making quantized tensors from torch tensors or NumPy arrays."""

from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.tensor.arithmetic import quantize_array
from octavo.tensor.arrays import from_numpy, is_torch, to_numpy
from octavo.tensor.dtypes import QDType, as_qdtype, qint8, quint8
from octavo.tensor.placement import to_device
from octavo.tensor.qparams import (
    QParams,
    checked_axis,
    per_channel_qparams,
    per_tensor_qparams,
    range_qparams,
)
from octavo.tensor.qtensor import QTensor


def quantize_per_tensor(
    x: Any, scale: float, zero_point: int, dtype: QDType = quint8, device: str = "cpu"
) -> QTensor:
    """Round to nearest, ties to even. Infinities saturate, and NaN gives the zero point."""
    params = per_tensor_qparams(scale, zero_point, as_qdtype(dtype))
    return _quantized(x, to_numpy(x, "x"), params, str(device))


def quantize_per_channel(
    x: Any, scales: Any, zero_points: Any, axis: int, dtype: QDType = qint8, device: str = "cpu"
) -> QTensor:
    """As `quantize_per_tensor`, with a scale and a zero point for each index of `axis`."""
    array = to_numpy(x, "x")
    params = per_channel_qparams(scales, zero_points, axis, array.shape, as_qdtype(dtype))
    return _quantized(x, array, params, str(device))


def _quantized(x: Any, array: np.ndarray, params: QParams, device: str) -> QTensor:
    return QTensor(quantize_array(array, params, device), params, is_torch(x), device)


def quantize_per_tensor_dynamic(
    x: Any, dtype: QDType = quint8, *, symmetric: bool = False, device: str = "cpu"
) -> QTensor:
    """Quantize with the parameters that `choose_qparams` finds for `x` itself."""
    return quantize_per_tensor(x, *choose_qparams(x, dtype, symmetric=symmetric), dtype, device)


def choose_qparams(
    x: Any, dtype: QDType = quint8, *, axis: int | None = None, **settings: Any
) -> tuple[Any, Any]:
    """The scale and zero point that cover zero and the finite values of `x`.

    With `axis` they are vectors. `symmetric`, `quant_min`, `quant_max` and `eps` mean what they
    do for an observer.
    """
    array, others = to_numpy(x, "x"), None
    if axis is not None:
        axis = checked_axis(axis, array.ndim)
        others = tuple(each for each in range(array.ndim) if each != axis)
    low, high = array.min(others, initial=0), array.max(others, initial=0)
    if not np.isfinite([low, high]).all():
        finite = np.where(np.isfinite(array), array, 0)
        low, high = finite.min(others), finite.max(others)
    params = range_qparams(low, high, as_qdtype(dtype), axis=axis, **settings)
    if axis is None:
        return float(params.scale), int(params.zero_point)
    return from_numpy(params.scale, is_torch(x)), from_numpy(params.zero_point, is_torch(x))


def from_integers(
    integers: Any,
    scale: Any,
    zero_point: Any,
    dtype: QDType | None = None,
    *,
    axis: int | None = None,
    device: str = "cpu",
) -> QTensor:
    """Wrap a copy of integers that are already quantized. `dtype` defaults to theirs."""
    array = to_numpy(integers, "integers")
    dtype = as_qdtype(array.dtype if dtype is None else dtype)
    if array.size and (
        array.dtype.kind == "f" or array.min() < dtype.min or array.max() > dtype.max
    ):
        raise OctavoError(
            f"integers is {array.dtype} from {array.min()} to {array.max()}, but {dtype} holds "
            f"integers within {dtype.min}..{dtype.max}. To round floats, use quantize_per_tensor."
        )
    if axis is None:
        params = per_tensor_qparams(scale, zero_point, dtype)
    else:
        params = per_channel_qparams(scale, zero_point, axis, array.shape, dtype)
    data = to_device(array.astype(dtype.storage), str(device))
    return QTensor(data, params, is_torch(integers), str(device))
