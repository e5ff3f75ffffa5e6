"""What `refine` asks the engines to watch, and the graph that answers where a watch fires.

A quantize node's `meta["clipping"]` is a `ClippingWatch`, and any tensor's `meta["level"]` a
`LevelWatch`. The graph's `meta["sample_size"]` names the size that counts its samples, which
can be run apart if `meta["is_separable"]`. `meta["recomputation"]` has its inputs, with the limits
beyond which even recomputing goes wrong.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from octavo.graph import nodes, ops
from octavo.graph.sharing import Module, copy_sharing_constants

LEVEL_RUNS, LEVEL_RUN = 32, 32
"""A long sample's level is taken from that many runs of that many values, at even steps."""
FEWEST_FOR_VARIANCE = 16
_MOST_CHANNELS = 8
_MOST_CORRECTION = 0.05  # Of the bias itself.


class ClippingWatch(NamedTuple):
    """A sample of so many `values` may lose `allowance` to clipping, in the tensor's own units."""

    allowance: float
    values: int


class LevelWatch(NamedTuple):
    """The limits of a sample's level, with an entry for each channel."""

    lowest: tuple[float, ...]
    highest: tuple[float, ...]
    may_be_flat: tuple[bool, ...]


class AtZero(NamedTuple):
    """A layer's `meta["at_zero"]`: what it reads, and should give, where the float one reads 0."""

    input: Tensor
    output: Tensor


def by_sample(x: Tensor, axis: int | None) -> Tensor:
    return x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1)


def levels(node: Node, x: Tensor, batch_size: str | None) -> Tensor:
    """[samples, channels]: the variance of that node's values `x`, or of a few their mean square.

    The channels of an image or a sound are taken apart, since each has an offset of its own.
    """
    dims = node.meta.get("dims", ())
    axis = nodes.axis_of(dims, batch_size)
    has_channels = axis == 0 and len(dims) > 2 and dims[1] in range(2, _MOST_CHANNELS + 1)
    channels = dims[1] if has_channels else 1
    if not x.numel():
        return torch.zeros(0, channels, dtype=torch.float64)
    rows = by_sample(x, axis).unflatten(1, (channels, -1))
    length = rows.shape[2]
    places = torch.arange(min(length, LEVEL_RUNS * LEVEL_RUN))
    step = max(LEVEL_RUN, (length - LEVEL_RUN) // (LEVEL_RUNS - 1))
    x = rows[..., places // LEVEL_RUN * step + places % LEVEL_RUN]
    x = x.to(torch.promote_types(x.dtype, torch.float32)).double()
    if length >= FEWEST_FOR_VARIANCE:
        x = x - x[..., :1]  # So that a flat row gives exactly 0.
        x = x - x.mean(2, keepdim=True)
    return x.square().mean(2)


def with_float_activations(reference: Module) -> Module:
    """The same weights, with no activation rounded and nothing watched."""
    module = copy_sharing_constants(reference)
    for node in list(module.graph.nodes):
        if (quantize := _quantize_behind(node)) is not None:
            node.replace_all_uses_with(quantize.all_input_nodes[0])
        elif at_zero := node.meta.get("at_zero"):
            _restore_bias(module, node, at_zero)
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


def _restore_bias(module: GraphModule, layer: Node, at_zero: AtZero) -> None:
    """Where the fitted bias is far from the float model's, it would drown a faint input."""
    bias = at_zero.output
    if at_zero.input.any():
        bias = bias - _value(module, layer.args[1]) @ at_zero.input
    if (fitted := nodes.argument(layer, 2)) is not None:
        bias = bias.expand_as(fitted := _value(module, fitted))
        if torch.dist(fitted, bias) > _MOST_CORRECTION * at_zero.output.norm():
            layer.update_arg(2, nodes.add_constant(module, f"{layer.name}_bias", bias, layer))


def _value(module: GraphModule, node: Any) -> Any:
    """That of a constant, or of a weight that is dequantized from constants."""
    if node.op == "get_attr":
        return nodes.constant(module, node)
    return node.target(*map_arg(node.args, lambda each: _value(module, each)))
