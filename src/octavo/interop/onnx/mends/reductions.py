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
    if dim is None:
        return place_of_extreme(op, x.flatten(), 0).reshape([1] * x.ndim if keepdim else [])
    with_values = aten.max.dim if op is aten.argmax.default else aten.min.dim
    return extreme_and_place(with_values, x, dim, keepdim)[1]


@mends("linalg_vector_norm.default")
def norm(
    op: Any, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if math.isinf(order):
        return extreme(aten.amax.default if order > 0 else aten.amin.default, x.abs(), dim, keepdim)
    return op(x, order, _axes(x, dim), keepdim)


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


def squeeze_after_reducing(graph: Any) -> None:
    """In torch.onnx's result, no reduction drops its own axes.

    OpenVINO fuses a scale for each channel into one that does, and for a batch of sequences then
    reads the wrong scales.
    """
    import onnx_ir

    for node in list(graph):
        has_axes = node.op_type.startswith("Reduce") and len(node.inputs) == 2 and node.inputs[1]
        result = node.outputs[0]
        if has_axes and not node.attributes.get_int("keepdims", 1) and len(result.shape or ()) > 1:
            kept = onnx_ir.node(node.op_type, node.inputs, name=f"{node.name}_kept")
            kept.outputs[0].name = f"{result.name}_kept"
            graph.insert_before(node, kept)
            node.op_type = "Squeeze"
            node.attributes.clear()
            node.replace_input_with(0, kept.outputs[0])
