"""Serve the few ops whose result depends on how their input lies in memory.

Passes and engines choose layouts of their own, so the traced one is spelled out in the graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from octavo.graph.capture.errors import NotCapturable

aten = torch.ops.aten

_READS_BY_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default)
_BY_STRIDES = (*_READS_BY_STRIDES, aten.as_strided_scatter.default)
_NEAREST = (
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)
_FEWEST_PACKED_CHANNELS = 4


def traced_layouts(graph: Graph) -> dict[Node, Tensor]:
    """The input of each such op. Call this before the copies that set a layout are dropped."""
    nodes = (node for node in graph.nodes if node.target in (*_BY_STRIDES, *_NEAREST))
    return {node: node.all_input_nodes[0].meta["val"] for node in nodes}


def keep_layouts(layouts: dict[Node, Tensor]) -> None:
    for node, traced in layouts.items():
        twin = torch.empty_strided(
            [*map(traced_size, traced.shape)], [*map(traced_size, traced.stride())], device="meta"
        )
        if node.target in _BY_STRIDES:
            _lay_out_again(node, traced, twin)
        elif twin.shape[1] >= _FEWEST_PACKED_CHANNELS and twin.movedim(1, -1).is_contiguous():
            node.meta["channels_last"] = True


def traced_size(size: Any) -> int:
    """The value on the example, with no guard. One that depends on the data counts as 2."""
    if isinstance(size, int):
        return size
    return 2 if size.node.hint is None else size.node.hint


def _lay_out_again(node: Any, traced: Tensor, twin: Tensor) -> None:
    order = list(range(twin.ndim))
    is_read = node.target in _READS_BY_STRIDES
    if is_read and not twin.is_contiguous():
        order.sort(key=twin.stride, reverse=True)
    offset = node.args[-1] if len(node.args) == len(node.target._schema.arguments) else None
    starts_within = offset is not None and traced_size(traced.storage_offset())
    if starts_within or not twin.permute(order).is_contiguous():
        raise NotCapturable("it calls as_strided on a part of a tensor")
    meta = node.meta | {"val": traced.permute(order)}
    with node.graph.inserting_before(node):
        ordered = node.graph.call_function(aten.permute.default, (node.args[0], order))
        dense = node.graph.call_function(
            aten.clone.default, (ordered,), {"memory_format": torch.contiguous_format}
        )
    ordered.meta, dense.meta = meta, dict(meta)
    node.update_arg(0, dense)
