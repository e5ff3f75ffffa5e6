"""Pooling and resizing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from octavo.graph.capture.windows import for_each_axis, max_pool1d_at_any_length
from octavo.graph.nodes import aten, readers
from octavo.interop.onnx.mends.arithmetic import whole_quotient
from octavo.interop.onnx.mends.table import mends
from octavo.interop.onnx.mends.wide_floats import as_dtype
from octavo.interop.onnx.operators import round_trip
from octavo.tensor.resizing import SMALL_IMAGE


@mends("avg_pool2d.default avg_pool3d.default")
def average_pool(
    op: Any,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """ONNX has no divisor. Once the zeros are explicit, every window has the kernel's size."""
    if not divisor_override:
        return op(x, kernel, stride, padding, ceil_mode, count_include_pad)
    count = 2 if op is aten.avg_pool2d.default else 3
    kernel, stride, padding = (
        for_each_axis(each, count) for each in (kernel, stride or kernel, padding)
    )
    borders: list[int] = []
    for taps, step, pad in zip(kernel, stride, padding, strict=True):
        borders[:0] = pad, min(pad + step - 1, taps - 1) if ceil_mode else pad
    return op(F.pad(x, borders), kernel, stride) * (math.prod(kernel) / divisor_override)


def _beside_integers(node: Node) -> dict[str, bool]:
    """There Octavo takes no NaN either, and runtimes look for the bare op."""
    source, *_ = node.all_input_nodes
    is_beside = source.target is round_trip or all(x.target is round_trip for x in readers(node))
    return {"is_beside_integers": is_beside}


@mends("max_pool1d.default max_pool2d.default max_pool3d.default", _beside_integers)
def max_pool(op: Any, x: Tensor, *window: Any, is_beside_integers: bool, **options: Any) -> Tensor:
    """ONNX Runtime passes over a NaN."""
    pool = max_pool1d_at_any_length if op is aten.max_pool1d.default else op
    result = pool(x, *window, **options)
    if is_beside_integers or not x.is_floating_point():
        return result
    return result.masked_fill(pool(x.isnan().float(), *window, **options) > 0, math.nan)


@mends(
    "adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default "
    "_adaptive_avg_pool2d.default _adaptive_avg_pool3d.default"
)
def adaptive_pool(op: Any, x: Tensor, sizes: Any) -> Tensor:
    """torch.onnx would keep the windows of the example for every size."""
    olds = x.shape[-len(sizes) :]
    is_global = all(statically_known_true(size == 1) for size in sizes)
    if is_global or all(isinstance(size, int) for size in (*olds, *sizes)):
        return op(x, sizes)
    for axis, old, new in zip(range(-len(sizes), 0), olds, sizes, strict=True):
        if not statically_known_true(old == new):
            edges, count = torch.arange(new)[None] * old, as_dtype(new, torch.int64)
            starts, stops = (whole_quotient(each, count) for each in (edges, edges + old + new - 1))
            places = torch.arange(old)[:, None]
            shares = ((places >= starts) & (places < stops)).to(x.dtype) / (stops - starts)
            x = (x.movedim(axis, -1) @ shares).movedim(-1, axis)
    return x


def _layout(node: Node) -> dict[str, bool]:
    return {"channels_last": bool(node.meta.get("channels_last"))}


@mends(
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec "
    "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec",
    _layout,
)
def nearest(op: Any, x: Tensor, sizes: Any, factors: Any, channels_last: bool) -> Tensor:
    """ONNX rounds positions otherwise. lowering/rules/resizing.py describes PyTorch's two ways."""
    is_exact = "exact" in op.__name__
    if factors and not is_exact and all(x >= 1 and math.log2(x).is_integer() for x in factors):
        return op(x, sizes, factors)
    news = sizes or [torch.sym_int(n * by) for n, by in zip(x.shape[2:], factors, strict=True)]
    most_packed = math.inf if channels_last else SMALL_IMAGE if x.ndim == 4 else -1
    is_packed = _number(sum(news)) <= most_packed
    for axis, new in enumerate(news, start=2):
        old, index = x.shape[axis], torch.arange(new).float()
        ratio = _number(old) / _number(new)
        step = _number(1 / factors[axis - 2]) if factors else ratio
        if is_exact:
            packed = (index + 0.5) * step
            general = ((index + 0.5).double() * step.double() - 0.5).float() + 0.5
        else:
            packed = index * torch.where((ratio == 1) | (ratio == 0.5), ratio, step)
            general = index * step
        x = x.index_select(axis, torch.where(is_packed, packed, general).long().clamp(max=old - 1))
    return x


def _number(size: Any) -> Tensor:
    return as_dtype(size, torch.float32)
