"""Counting the multiply-adds of a node: its products with weights, and those of two activations."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from octavo.graph.nodes import argument, aten, is_transposed, op_names, source
from octavo.program import dims
from octavo.program.dims import Sizes

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_CELLS = {f"{name}_cell" for name in _RECURRENT}
_PRODUCTS = {"matmul": 0, "mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1}


def mean_multiply_adds(node: Node, calls: Sequence[Sizes]) -> int:
    """For calls of these sizes, or with none given for the example."""
    if not calls or not multiply_adds(node):
        return multiply_adds(node)
    return round(sum(multiply_adds(node, sizes) for sizes in calls) / len(calls))


def multiply_adds(node: Node, sizes: Sizes | None = None) -> int:
    def shape(x: Any) -> tuple[int, ...]:
        meta = source(x).meta
        formulas = meta.get("dims")
        if sizes and formulas and all(dims.symbols(size) <= sizes.keys() for size in formulas):
            return tuple(dims.evaluate(size, sizes) for size in formulas)
        return meta["shape"]

    name, args = next(iter(op_names(node)), ""), list[Any](node.args)
    if node.target in (aten.linear.default, aten.convolution.default):
        # Each of these values meets one slice along the weight's first axis.
        values, weight = args[0] if is_transposed(node) else node, shape(args[1])
        return math.prod(shape(values)) * math.prod(weight[1:] or weight)
    if name == "addbmm":
        return math.prod(shape(args[1])) * shape(args[2])[-1]
    if node.target is aten._trilinear.default:  # nn.Bilinear, on rows.
        return shape(node)[0] * math.prod(shape(args[1]))
    if name in _PRODUCTS:
        return math.prod(shape(node)) * shape(args[_PRODUCTS[name]])[-1]
    if name == "scaled_dot_product_attention":
        *rows, width = shape(node)
        return math.prod(rows) * math.prod(shape(args[1])[-2:-1]) * (shape(args[0])[-1] + width)
    if name in _RECURRENT | _CELLS:
        is_packed = isinstance(argument(node, 3), list | tuple)
        weights = args[2:4] if name in _CELLS else args[2 + is_packed]
        per_step = sum(math.prod(each) for each in map(shape, weights) if len(each) == 2)
        return math.prod(shape(args[0])[:-1]) * per_step
    return 0
