"""Nearest-neighbour upsampling, which moves integers and so keeps their scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.tensor.kernels import run_take
from octavo.tensor.qparams import as_integer, single_number
from octavo.tensor.qtensor import QTensor

_LONGEST_SIDE = 2**24  # Positions are computed in float32.
SMALL_IMAGE = 128
"""Up to this sum of its sides, PyTorch ignores the factor of a side that it keeps or doubles."""


def upsample_nearest2d(
    x: QTensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
) -> QTensor:
    """PyTorch's `interpolate(mode="nearest")` on `[batch, channels, height, width]`."""
    if not isinstance(x, QTensor) or x.ndim != 4 or 0 in x.shape[2:]:
        given = f"of shape {x.shape}" if isinstance(x, QTensor) else type(x).__name__
        raise OctavoError(f"x is {given}, but must be a QTensor (batch, channels, height, width).")
    if x.params.axis in (2, 3):
        raise OctavoError("x has its scales along the height or the width. Dequantize first.")
    if (size is None) == (scale_factor is None):
        raise OctavoError("Give either size or scale_factor.")
    name, setting = ("scale_factor", scale_factor) if size is None else ("size", size)
    both = setting if isinstance(setting, Sequence) else (setting, setting)
    if len(both) != 2:
        raise OctavoError(f"{name} is {setting}, but must be one or two numbers.")
    rows, columns = sources = [
        _sources(*each, name) for each in zip(x.shape[2:], both, strict=True)
    ]
    if len(rows) + len(columns) <= SMALL_IMAGE:
        rows, columns = (
            _sources(length, len(own), "size") if len(own) in (length, 2 * length) else own
            for length, own in zip(x.shape[2:], sources, strict=True)
        )
    result = run_take(run_take(x.data, columns, 3, x.device), rows, 2, x.device)
    return QTensor(result, x.params, x.as_torch, x.device)


def _sources(length: int, setting: Any, name: str) -> np.ndarray:
    """The old position of each new one."""
    if name == "size":
        count: float = as_integer(setting, name)
    else:
        count = length * (setting := single_number(setting, name))
    if not 1 <= count <= _LONGEST_SIDE:
        raise OctavoError(f"{name} is {setting!r}, but must give a side of 1 to {_LONGEST_SIDE}.")
    step = np.float32(length) / np.float32(count) if name == "size" else np.float32(1 / setting)
    places = np.arange(int(count), dtype=np.float32) * step
    return np.minimum(places.astype(np.int64), length - 1)
