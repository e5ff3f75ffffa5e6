"""Rewriting `softmax(q @ k * scale + masks) @ v` as one node, where a model has spelled it out.

The engines then need memory for a few rows of scores only, and skip what a bool mask rules out.
"""

import math
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from octavo.graph import nodes
from octavo.graph.nodes import aten, only_user

_PRODUCTS = (aten.matmul.default, aten.bmm.default)
# A score that is replaced by the first or less has no weight, unless its whole row is. Adding the
# second does the same, since it drowns any score.
_LARGEST_FILL, _DROWNING = -1e9, -1e30


class _Scores(NamedTuple):
    """`product * scale + terms`, with `fill` wherever `hidden` is true."""

    product: Any
    scale: float = 1.0
    terms: tuple[Node, ...] = ()
    hidden: Node | None = None
    fill: float = -math.inf


def join_attention(module: GraphModule) -> None:
    softmax: Any
    for softmax in module.graph.find_nodes(op="call_function", target=aten.softmax.int):
        end: Any = only_user(softmax)
        if not (end and end.target in _PRODUCTS and end.args[0] is softmax is not end.args[1]):
            continue
        if not (scores := _read_scores(module, softmax.args[0])):
            continue
        (query, keys), values = scores.product.args, end.args[1]
        if scores.hidden and any(map(_is_quotient, (query, keys))):
            continue
        shape, *others = (x.meta.get("dims", ()) for x in (softmax, query, keys, values))
        is_batched = len(shape) > 2 and {x[:-2] for x in others} == {shape[:-2]}
        is_along_keys = softmax.args[1] in (-1, len(shape) - 1)
        if is_batched and is_along_keys and scores.product.meta["dims"] == shape:
            with module.graph.inserting_before(end):
                operands = query, _transposed(keys), values, _mask(module, scores, end)
            end.target, end.args = aten.scaled_dot_product_attention.default, operands
            end.kwargs = {"scale": scores.scale}


def _read_scores(module: GraphModule, node: Any, depth: int = 6) -> _Scores | None:
    """Scales must come before the terms, and a fill last."""
    if not (depth and isinstance(node, Node) and only_user(node) and nodes.is_float(node)):
        return None
    args: Any = node.args
    if node.target in _PRODUCTS:
        return _Scores(node)
    if node.target in (aten.mul.Tensor, aten.div.Tensor) and type(args[1]) in (int, float):
        inner = _read_scores(module, args[0], depth - 1)
        if inner and not (inner.terms or inner.hidden) and 2**-20 < args[1] < 2**20:
            factor = args[1] if node.target is aten.mul.Tensor else 1 / args[1]
            return inner._replace(scale=inner.scale * factor)
    if node.target is aten.add.Tensor and not node.kwargs:
        for first, term in (args, args[::-1]):
            inner = _read_scores(module, first, depth - 1)
            if inner and not inner.hidden and _is_matrix(term) and nodes.is_float(term):
                return inner._replace(terms=(*inner.terms, term))
    if node.target is aten.where.self and _is_matrix(args[0]):
        inner, fill = _read_scores(module, args[2], depth - 1), nodes.constant(module, args[1])
        if inner and not inner.hidden and fill is not None and fill.ndim == 0:
            is_zero_weight = fill == -math.inf or (fill <= _LARGEST_FILL and not inner.terms)
            return inner._replace(hidden=args[0], fill=float(fill)) if is_zero_weight else None
    return None


def _is_quotient(x: Any) -> bool:
    """Padding divided by its norm is NaN. A fill hides that, but the joined op's mask would not."""
    while nodes.is_layout(x) and x.all_input_nodes:
        x = x.all_input_nodes[0]
    return x.target is aten.div.Tensor and isinstance(x.args[1], Node) and nodes.is_float(x.args[1])


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Node) and len(value.meta.get("dims", ())) >= 2


def _transposed(x: Node) -> Node:
    rank = len(x.meta["shape"])
    order = [*range(rank - 2), rank - 1, rank - 2]
    result = nodes.tag(x.graph.call_function(aten.permute.default, (x, order)), x, torch.float32)
    result.meta |= {key: tuple(x.meta[key][axis] for axis in order) for key in ("shape", "dims")}
    return result


def _mask(module: GraphModule, scores: _Scores, end: Node) -> Node | None:
    def call(op: Any, *operands: Node, dtype: torch.dtype = torch.float32) -> Node:
        result = nodes.tag(module.graph.call_function(op, operands), end, dtype)
        for key in ("shape", "dims"):
            axes = zip_longest(*(x.meta[key][::-1] for x in operands), fillvalue=1)
            result.meta[key] = tuple(next((n for n in axis if n != 1), 1) for axis in axes)[::-1]
        return result

    def number(value: float) -> Node:
        return nodes.add_constant(module, "mask_value", torch.tensor(value).float(), end)

    total = None
    for term in scores.terms:
        total = call(aten.add.Tensor, total, term) if total else term
    if scores.hidden is None:
        return total
    if total is None and scores.fill == -math.inf:
        return call(aten.bitwise_not.default, scores.hidden, dtype=torch.bool)
    fill = number(min(scores.fill, _DROWNING))
    return call(aten.where.self, scores.hidden, fill, total or number(0))
