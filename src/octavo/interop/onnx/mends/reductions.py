"""Reductions."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.graph.nodes import aten
from octavo.interop.onnx.mends.arithmetic import whole_quotient
from octavo.interop.onnx.mends.table import mends

_HALF_WORD = 2**32


def _axes(x: Tensor, axes: Any) -> list[int]:
    return list(axes or range(x.ndim))


@mends("amax.default amin.default")
def extreme(op: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """ONNX Runtime passes over a NaN."""
    axes = _axes(x, dim)
    if not x.is_floating_point():
        return op(x, axes, keepdim)
    has_nan = x.isnan().int().amax(axes, keepdim) > 0
    return op(x, axes, keepdim).masked_fill(has_nan, math.nan)


@mends("max.default min.default")
def extreme_of_all(op: Any, x: Tensor) -> Tensor:
    return extreme(aten.amax.default if op is aten.max.default else aten.amin.default, x)


@mends("max.dim min.dim")
def extreme_and_place(op: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, places = op(x, dim, keepdim)
    if not x.is_floating_point():
        return values, places
    has_nan, first_nan = x.isnan().int().max(dim, keepdim)
    return values.masked_fill(has_nan > 0, math.nan), torch.where(has_nan > 0, first_nan, places)


@mends("argmax.default argmin.default")
def place_of_extreme(op: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return op(x).reshape([1] * x.ndim) if dim is None and keepdim else op(x, dim, keepdim)


@mends("linalg_vector_norm.default")
def norm(
    op: Any, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return op(x.to(dtype or x.dtype), order, _axes(x, dim), keepdim)


@mends("mean.dim mean.default")
def mean(op: Any, x: Tensor, *rest: Any, dtype: Any = None) -> Tensor:
    """torch.onnx casts the result, and not the values."""
    return op(x.to(dtype or x.dtype), *rest)


@mends("sum.dim_IntList")
def total(op: Any, x: Tensor, *rest: Any, **options: Any) -> Tensor:
    """ONNX Runtime adds integers in float64, which holds the sums of their halves."""
    if x.dtype is not torch.int64 or options.get("dtype"):
        return op(x, *rest, **options)
    low = x % _HALF_WORD
    high = whole_quotient(x - low, torch.full((), _HALF_WORD))
    return op(high, *rest) * _HALF_WORD + op(low, *rest)
