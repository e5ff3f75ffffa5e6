"""Quantization parameters: checking them, and choosing them from a range."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from octavo.errors import OctavoError
from octavo.tensor.arrays import to_numpy
from octavo.tensor.dtypes import QDType

DEFAULT_EPS = float(np.finfo(np.float32).eps)
# Between these a float32 scale is a normal number, and its inverse is finite.
SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)
LARGEST_SCALE = float(np.finfo(np.float32).max)
_MOST_REMEMBERED = 256  # Channels.


class QParams(NamedTuple):
    """An integer q stands for `scale * (q - zero_point)`.

    `scale` is float32 and `zero_point` int32: 0-d per tensor, or one per index of `axis`.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    dtype: QDType
    quant_min: int
    quant_max: int
    axis: int | None = None


def as_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise OctavoError(f"{name} must be an integer, not {value!r}.") from None


def checked_axis(axis: Any, rank: int) -> int:
    axis = as_integer(axis, "axis")
    if not -rank <= axis < rank:
        raise OctavoError(f"axis {axis} does not exist in a tensor of {rank} dimensions.")
    return axis % rank


def checked_range(dtype: QDType, quant_min: int | None, quant_max: int | None) -> tuple[int, int]:
    """The range of integers in use, which is the dtype's own unless narrowed."""
    low = dtype.min if quant_min is None else as_integer(quant_min, "quant_min")
    high = dtype.max if quant_max is None else as_integer(quant_max, "quant_max")
    if not dtype.min <= low < high <= dtype.max:
        raise OctavoError(
            f"quant_min={low} and quant_max={high} must rise, "
            f"and lie within {dtype.min}..{dtype.max} for {dtype}."
        )
    return low, high


def checked_scale(scale: Any, name: str = "scale") -> float:
    if not isinstance(scale, float):
        scale = float(single_number(scale, name))
    if not SMALLEST_SCALE <= scale <= LARGEST_SCALE:
        raise OctavoError(
            f"{name} is {scale}, but must be positive and finite as a float32 "
            f"({SMALLEST_SCALE:.2g} to {LARGEST_SCALE:.2g})."
        )
    return scale


def per_tensor_qparams(
    scale: Any,
    zero_point: Any,
    dtype: QDType,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> QParams:
    low, high = checked_range(dtype, quant_min, quant_max)
    return QParams(
        np.array(checked_scale(scale), np.float32),
        np.array(_checked_zero_point(zero_point, low, high, "zero_point"), np.int32),
        dtype,
        low,
        high,
    )


def per_channel_qparams(
    scales: Any,
    zero_points: Any,
    axis: int,
    shape: tuple[int, ...],
    dtype: QDType,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> QParams:
    axis = checked_axis(axis, len(shape))
    scales, zero_points = to_numpy(scales, "scales"), to_numpy(zero_points, "zero_points")
    if not scales.shape == zero_points.shape == (shape[axis],):
        name, wrong = (
            ("scales", scales) if scales.shape != (shape[axis],) else ("zero_points", zero_points)
        )
        raise OctavoError(
            f"{name} has shape {wrong.shape}, but axis {axis} of a tensor of shape {shape} "
            f"needs {shape[axis]} values in one dimension."
        )
    check = _checked_vectors if shape[axis] <= _MOST_REMEMBERED else _checked_vectors.__wrapped__
    vectors = scales.tobytes(), scales.dtype, zero_points.tobytes(), zero_points.dtype
    return check(*vectors, dtype, *checked_range(dtype, quant_min, quant_max), axis)


@functools.lru_cache(256)
def _checked_vectors(
    scale_bytes: bytes,
    scale_dtype: np.dtype,
    zero_bytes: bytes,
    zero_dtype: np.dtype,
    dtype: QDType,
    low: int,
    high: int,
    axis: int,
) -> QParams:
    """Remembered, since on a small tensor the checks take as long as quantizing it."""
    scales, zero_points = (
        np.frombuffer(scale_bytes, scale_dtype),
        np.frombuffer(zero_bytes, zero_dtype),
    )
    if len(scales):
        # Only the extremes can be at fault. argmin and argmax both stop at a NaN.
        for index in (scales.argmin(), scales.argmax()):
            if not SMALLEST_SCALE <= scales.item(index) <= LARGEST_SCALE:
                checked_scale(scales[index], f"scales[{index}]")
        suspects = [zero_points.argmin(), zero_points.argmax()]
        if zero_points.dtype.kind == "f":
            suspects.append((np.rint(zero_points) != zero_points).argmax())
        for index in suspects:
            if not _is_zero_point(zero_points.item(index), low, high):
                _checked_zero_point(zero_points[index], low, high, f"zero_points[{index}]")
    return QParams(scales.astype(np.float32), zero_points.astype(np.int32), dtype, low, high, axis)


def symmetric_zero_point(dtype: QDType, quant_min: int, quant_max: int) -> int:
    """0 for a signed dtype, else the middle of the range, placed where PyTorch places it."""
    if dtype.min < 0:
        return min(max(0, quant_min), quant_max)
    if (quant_min, quant_max) == (dtype.min, dtype.max):
        return (dtype.max + 1) // 2
    return (quant_min + quant_max) // 2


@np.errstate(over="ignore")
def range_qparams(
    low: Any,
    high: Any,
    dtype: QDType,
    *,
    symmetric: bool = False,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float = DEFAULT_EPS,
    axis: int | None = None,
) -> QParams:
    """The parameters that cover `low..high`, widened to hold zero exactly."""
    quant_min, quant_max = checked_range(dtype, quant_min, quant_max)
    low = np.minimum(np.asarray(low, np.float32), 0)
    high = np.maximum(np.asarray(high, np.float32), 0)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise OctavoError("A range must be finite to give a scale, but this one holds inf or NaN.")
    # Halving both sides keeps the widest float32 range from overflowing, and rounds the same.
    half_span = np.maximum(-low, high) if symmetric else high / 2 - low / 2
    scale = half_span / np.float32((quant_max - quant_min) / 2)
    scale = np.clip(scale, np.float32(checked_scale(eps, "eps")), np.float32(LARGEST_SCALE))
    if symmetric:
        zero_point = np.full(scale.shape, symmetric_zero_point(dtype, quant_min, quant_max))
    else:
        zero_point = np.clip(quant_min - np.rint(low / scale).astype(float), quant_min, quant_max)
    return QParams(
        np.asarray(scale), np.asarray(zero_point, np.int32), dtype, quant_min, quant_max, axis
    )


def _is_zero_point(value: float, low: int, high: int) -> bool:
    return low <= value <= high and value % 1 == 0


def _checked_zero_point(value: Any, low: int, high: int, name: str) -> int:
    if not isinstance(value, int):
        value = single_number(value, name)
    if not _is_zero_point(value, low, high):
        raise OctavoError(f"{name} is {value}, but must be an integer within {low}..{high}.")
    return int(value)


def single_number(value: Any, name: str) -> int | float:
    array = to_numpy(value, name)
    if array.size != 1:
        raise OctavoError(
            f"{name} must be one number, not {array.size}. For one per channel, "
            "use the per-channel function."
        )
    return array.item()
