"""Rewriting GELU's tanh form as `aten.gelu`, where a model has spelled it out, as GPT-2 does."""

import math
import operator
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial
from torch.fx import Graph, Node

from octavo.graph.nodes import aten, is_float, only_user

_ARITHMETIC = {aten.add.Tensor: operator.add, aten.mul.Tensor: operator.mul}
_X = Polynomial([0, 1])
_INNER = math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)
_DEEPEST = 5


def join_gelu(graph: Graph) -> None:
    """`0.5 * x * (1 + tanh(inner))`, with its factors in any order."""
    for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
        x, inner = _polynomial(node.args[0])
        end = only_user(node)
        if not (x and end and _equal(inner, _INNER) and is_float(x)):
            continue
        if (end.target, end.args, end.kwargs) != (aten.add.Tensor, (node, 1), {}):
            continue
        factor = Polynomial([1])
        while (product := only_user(end)) and product.target is aten.mul.Tensor:
            leaf, other = _polynomial(product.args[product.args[0] is end])
            if leaf not in (x, None):
                break
            end, factor = product, factor * other
            if _equal(factor, _X / 2):
                end.target, end.args, end.kwargs = aten.gelu.default, (x,), {"approximate": "tanh"}
                break


def _polynomial(value: Any, depth: int = _DEEPEST) -> tuple[Node | None, Polynomial]:
    """`value` as a polynomial in one node, which may be itself, or in none if it is a number."""
    if not isinstance(value, Node):
        return None, Polynomial([value * 1.0])  # NumPy takes no bool as a coefficient.
    if depth and value.target is aten.pow.Tensor_Scalar and value.args[1] == 3:
        leaf, base = _polynomial(value.args[0], depth - 1)
        return leaf, base**3
    if depth and value.target in _ARITHMETIC and not value.kwargs:
        (first, left), (second, right) = (_polynomial(x, depth - 1) for x in value.args)
        if second in (first, None):
            return first, _ARITHMETIC[value.target](left, right)
    return value, _X


def _equal(a: Polynomial, b: Polynomial) -> bool:
    return len(a) == len(b) and np.allclose(a.coef, b.coef, rtol=1e-7, atol=0)
