"""Which channels of which tensors must be scaled together for the model to stay the same.

Every output channel of a layer gets a number. Numbers pass through ops that commute with a
positive scale, an add makes its operands' numbers one, and any other reader locks them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.products import Product
from octavo.accuracy.sites import channel_axis
from octavo.graph.nodes import argument, aten, constant, is_observer, op_names

_POINTWISE = {"relu", "leaky_relu", "prelu"}
_WITH_CONSTANT = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
_SPATIAL = ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_")


class Channels(NamedTuple):
    axis: int
    numbers: Tensor


class ChannelMap:
    """`of[node]` are the channels of a tensor, and `locked` tells those that cannot be scaled.

    `products` are the layers whose weights may change. `offsets` are the nodes that add a
    constant, as a frozen batch norm does: it must be scaled with their channels.
    """

    def __init__(self, module: GraphModule, products: Mapping[Node, Product]) -> None:
        self.of: dict[Node, Channels] = {}
        self.locked = torch.zeros(0, dtype=torch.bool)
        self.offsets: list[Node] = []
        self._module = module
        self._products, self._same = products, torch.zeros(0, dtype=torch.int64)
        for node in module.graph.nodes:
            if node.target is not aten.sym_size.int:
                self._follow(node)
        self.locked[self._same[self.locked]] = True
        self.of = {node: x._replace(numbers=self._same[x.numbers]) for node, x in self.of.items()}

    def _follow(self, node: Node) -> None:
        operands = [each for each in node.all_input_nodes if each in self.of]
        if product := self._products.get(node):
            axis, x = channel_axis(node), node.all_input_nodes[0]
            operands = [each for each in operands if each is not x or self.of[x].axis != axis]
            # The groups of a transposed convolution share their weight scales.
            shares_scales = product.layer.channel_axis and product.groups > 1
            locked = bool(shares_scales) or not product.takes_bias
            self.of[node] = Channels(axis, self._new(product.sensitivity.numel(), locked))
        elif operands and (channels := self._passed(node, self.of[operands[0]].axis)):
            self.of[node], operands = channels, []
        for operand in operands:
            self.locked[self.of[operand].numbers] = True

    def _passed(self, node: Node, axis: int) -> Channels | None:
        """The channels of the result, if the op takes all its operands' scales with it."""
        x: Any = argument(node, 0)
        if node.target is aten.cat.default:
            return self._joined(x, axis, (argument(node, 1) or 0) % len(node.meta["shape"]))
        if node.target in _WITH_CONSTANT and self._is_per_channel(node, axis):
            self.offsets += [node] * (node.target is not aten.mul.Tensor)
            return self.of[x]
        if node.target is aten.add.Tensor:
            return self._merged(list(node.args[:2]), node)
        is_alone = isinstance(x, Node) and [*filter(self.of.get, node.all_input_nodes)] == [x]
        return self.of[x] if is_alone and _keeps_channels(node, x, axis) else None

    def _is_per_channel(self, node: Node, axis: int) -> bool:
        """Whether its second operand is a constant that varies along the channels alone."""
        values, shape = constant(self._module, node.args[1]), node.meta["shape"]
        if values is None or node.args[0] not in self.of or is_observer(node.all_input_nodes[1]):
            return False
        sizes = [1] * (len(shape) - values.dim()) + list(values.shape)
        return node.all_input_nodes[0].meta["shape"] == shape and sizes[axis] == values.numel()

    def _joined(self, parts: list[Node], axis: int, along: int) -> Channels | None:
        if along != axis or any(self.of[x].axis != axis for x in parts if x in self.of):
            return None
        sizes = [part.meta["dims"][axis] for part in parts]
        if not all(isinstance(size, int) for size in sizes):
            return None
        numbers = [
            self.of[part].numbers if part in self.of else self._new(size, locked=True)
            for part, size in zip(parts, sizes, strict=True)
        ]
        return Channels(axis, torch.cat(numbers))

    def _merged(self, operands: list[Any], node: Node) -> Channels | None:
        if not all(isinstance(x, Node) and x in self.of for x in operands):
            return None
        first, second = (self.of[x] for x in operands)
        ranks = {len(x.meta["shape"]) for x in (*operands, node)}
        if len(ranks) > 1 or (first.axis, len(first.numbers)) != (second.axis, len(second.numbers)):
            return None
        while not torch.equal(a := self._same[first.numbers], b := self._same[second.numbers]):
            renamed = torch.arange(len(self._same))
            renamed.scatter_reduce_(0, torch.maximum(a, b), torch.minimum(a, b), "amin")
            self._same = renamed[self._same]
        return first

    def _new(self, count: int, locked: bool) -> Tensor:
        numbers = torch.arange(count) + len(self._same)
        self._same = torch.cat([self._same, numbers])
        self.locked = torch.cat([self.locked, torch.full((count,), locked)])
        return numbers


def _keeps_channels(node: Node, x: Node, axis: int) -> bool:
    if is_observer(node) or not _POINTWISE.isdisjoint(names := op_names(node)):
        return True
    before, after = x.meta.get("dims"), node.meta.get("dims")
    if not (before and after) or tuple(before[: axis + 1]) != tuple(after[: axis + 1]):
        return False
    if node.target is aten.reshape.default:
        return True
    if node.target is aten.mean.dim:
        return all(each % len(before) > axis for each in argument(node, 1) or [0])
    if node.target in (aten.pad.default, aten.constant_pad_nd.default):
        fill = argument(node, 3 if node.target is aten.pad.default else 2)
        return not fill and len(argument(node, 1)) // 2 < len(before) - axis
    # A pool over a tensor with no batch axis would take its channels for rows.
    rank = next((int(c) for c in str(node.target) if c.isdigit()), 0)
    return any(name.startswith(_SPATIAL) for name in names) and axis < len(before) - rank
