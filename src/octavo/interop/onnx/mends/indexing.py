"""Copying, scattering and sorting."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from octavo.graph.nodes import aten
from octavo.interop.onnx.mends.table import mends


@mends("copy.default")
def copy(_: Any, target: Tensor, source: Tensor, *__: Any) -> Tensor:
    """torch.onnx does not broadcast the source."""
    return source.to(target.dtype).expand(target.shape)


@mends("index_put.default")
def put(op: Any, x: Tensor, indices: list[Any], *rest: Any, **options: Any) -> Tensor:
    """ONNX takes only int64 positions here."""
    wide = [i.long() if getattr(i, "dtype", None) is torch.int32 else i for i in indices]
    return op(x, wide, *rest, **options)


@mends("scatter.src scatter_add.default")
def scatter(op: Any, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return op(x, axis, index, _cut_to(index, source))


@mends("scatter_reduce.two")
def scatter_reduce(
    op: Any,
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Tensor,
    how: str,
    include_self: bool = True,
) -> Tensor:
    source = _cut_to(index, source)
    if how != "mean" or not x.is_floating_point():
        return op(x, axis, index, source, how, include_self=include_self)
    counts = torch.full_like(x, include_self).scatter_add(axis, index, torch.ones_like(source))
    sums = (x if include_self else torch.zeros_like(x)).scatter_add(axis, index, source)
    return torch.where(counts > 0, sums / counts, x)


def _cut_to(index: Tensor, source: Tensor) -> Tensor:
    """ONNX wants exactly one value for each index."""
    for axis, size in enumerate(index.shape):
        if not statically_known_true(size == source.shape[axis]):
            source = source.index_select(axis, torch.arange(size))
    return source


@mends("sort.stable")
def stable_sort(
    _: Any, x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    """ONNX's only sort is stable."""
    return aten.sort.default(x, dim, descending)
