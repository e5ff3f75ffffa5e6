"""What `refine` asks the engines to watch, and the graph that answers where a watch fires.

A quantize node's `meta["clipping"]` is a `ClippingWatch`, and any tensor's `meta["level"]` a
`LevelWatch`. The graph's `meta["sample_size"]` names the size that counts its samples, and
`meta["recomputation"]` has its inputs, with the limits beyond which even recomputing goes wrong.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from octavo.graph import nodes, ops
from octavo.graph.sharing import Module, copy_sharing_constants

LEVEL_RUNS, LEVEL_RUN = 32, 64
"""A long sample's level is taken from that many runs of that many values, at even steps."""
FEWEST_FOR_VARIANCE = 16


class ClippingWatch(NamedTuple):
    """A sample of so many `values` may lose `allowance` to clipping, in the tensor's own units."""

    allowance: float
    values: int


class LevelWatch(NamedTuple):
    """A sample's level may be 0, or lie within these."""

    lowest: float = 0.0
    highest: float = math.inf


def by_sample(x: Tensor, axis: int | None) -> Tensor:
    return x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1)


def levels(rows: Tensor) -> Tensor:
    """Each row's variance, or for a short row its mean square."""
    length = rows.shape[1]
    places = torch.arange(min(length, LEVEL_RUNS * LEVEL_RUN))
    step = max(LEVEL_RUN, (length - LEVEL_RUN) // (LEVEL_RUNS - 1))
    x = rows[:, places // LEVEL_RUN * step + places % LEVEL_RUN]
    x = x.to(torch.promote_types(x.dtype, torch.float32)).double()
    return (x - x.mean(1, keepdim=True) * (length >= FEWEST_FOR_VARIANCE)).square().mean(1)


def with_float_activations(reference: Module) -> Module:
    """The same weights, with no activation rounded and nothing watched."""
    module = copy_sharing_constants(reference)
    for node in list(module.graph.nodes):
        if (quantize := _quantize_behind(node)) is not None:
            node.replace_all_uses_with(quantize.all_input_nodes[0])
        elif (zero := node.meta.get("zero_input")) is not None:
            _keep_zero(module, node, zero)
    for node in reversed(module.graph.nodes):
        if not node.users and node.target in (*ops.QUANTIZE, *ops.DEQUANTIZE, operator.getitem):
            module.graph.erase_node(node)
    drop_watches(module)
    nodes.tidy(module)
    return module


def drop_watches(module: GraphModule) -> None:
    module.meta.pop("recomputation", None)
    for node in module.graph.nodes:
        node.meta.pop("clipping", None)
        node.meta.pop("level", None)


def _quantize_behind(node: Node) -> Node | None:
    if node.target not in ops.DEQUANTIZE:
        return None
    source = node.all_input_nodes[0]
    source = source.all_input_nodes[0] if source.target is operator.getitem else source
    return source if source.target in ops.QUANTIZE else None


def _keep_zero(module: GraphModule, layer: Node, zero: Tensor) -> None:
    """A layer that had no bias gives 0 for 0 again, or its fitted bias would drown a faint input.

    `zero` is what it reads where the float model's layer reads 0.
    """
    bias = None
    if zero.any():
        bias = nodes.add_constant(
            module, f"{layer.name}_bias", -_value(module, layer.args[1]) @ zero, layer
        )
    nodes.set_argument(layer, 2, bias)


def _value(module: GraphModule, node: Any) -> Any:
    """That of a constant, or of a weight that is dequantized from constants."""
    if node.op == "get_attr":
        return nodes.constant(module, node)
    return node.target(*map_arg(node.args, lambda each: _value(module, each)))
