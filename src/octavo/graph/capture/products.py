"""Rewrite each product with a constant matrix as `aten.linear`, however the model spelled it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from octavo.graph.capture.constants import Constants

aten = torch.ops.aten

_LINEAR = aten.linear.default
_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)


def make_linear(constants: Constants) -> None:
    graph = constants.graph
    for node in list(graph.nodes):
        if node.target in (*_PRODUCTS, _LINEAR, aten.addmm.default):
            with graph.inserting_before(node):
                replacement = _Rewriter(constants, node).rewrite()
            if replacement is not None:
                replacement.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(replacement)
    constants.drop_dead_code()
    for node in graph.find_nodes(op="call_function", target=_LINEAR):
        _skip_flattening(node)
        _absorb_bias(constants, node)
    constants.drop_dead_code()


class _Rewriter:
    def __init__(self, constants: Constants, node: Node) -> None:
        self.constants, self.node = constants, node
        self.meta = {key: value for key, value in node.meta.items() if key != "val"}

    def rewrite(self) -> Node | None:
        args: Any = self.node.args
        if not self.node.meta["val"].is_floating_point():
            return None
        if self.node.target is _LINEAR:
            return self._linear(*args)
        if self.node.target is aten.addmm.default:
            return self._addmm(*args, **self.node.kwargs)  # type: ignore[arg-type]
        return self._product(*args)

    def _linear(self, x: Node, weight: Node, bias: Node | None = None) -> Node | None:
        self.node.args = (x, weight, bias)
        if weight not in self.constants:
            return None
        matrix = self.constants[weight]
        if matrix.ndim == 1:
            return self._plus(self._product(x, weight), bias)
        if bias is None or (
            bias in self.constants and self.constants[bias].shape == (len(matrix),)
        ):
            return None
        return self._plus(self._call(_LINEAR, x, weight, None), bias)

    def _addmm(
        self, bias: Node, left: Node, right: Node, beta: float = 1, alpha: float = 1
    ) -> Node | None:
        if (product := self._product(left, right, alpha)) is None or beta == 0:
            return product
        if beta != 1 and bias in self.constants:
            bias = self.constants.add(bias.name, self.constants[bias] * beta, self.meta)
        elif beta != 1:
            bias = self._call(aten.mul.Tensor, bias, beta)
        product.meta["val"] = self.node.meta["val"]
        return self._plus(product, bias)

    def _product(self, left: Node, right: Node, gain: float = 1) -> Node | None:
        if found := self._matrix(right, left):
            name, matrix = found
            if matrix.ndim == 1:
                return self._call(
                    aten.squeeze.dims, self._apply(left, name, matrix[None], gain), [-1]
                )
            return self._apply(left, name, matrix.T, gain)
        if found := self._matrix(left, right):
            name, matrix = found
            if (rank := right.meta["val"].ndim) == 1:
                return self._apply(right, name, matrix, gain)
            swap = [*range(rank - 2), rank - 1, rank - 2]
            rows = self._call(aten.permute.default, right, swap)
            result = self._apply(rows, name, torch.atleast_2d(matrix), gain)
            if matrix.ndim == 1:
                return self._call(aten.squeeze.dims, result, [-1])
            return self._call(aten.permute.default, result, swap)
        return None

    def _matrix(self, operand: Any, other: Node) -> tuple[str, Tensor] | None:
        """The constant that `operand` repeats for each matrix of `other`, if there is one."""
        shape, other_shape = operand.meta["val"].shape, other.meta["val"].shape
        if len(shape) > 2 and not _same(self.node.meta["val"].shape[:-2], other_shape[:-2]):
            return None
        if operand.target is aten.expand.default:
            operand = operand.args[0]
        if operand not in self.constants or (len(shape) > 2 and len(other_shape) < 2):
            return None
        value = self.constants[operand]
        while value.ndim > 2 and (len(value) == 1 or value.stride(0) == 0):
            value = value[0]
        is_matrix = value.numel() > 0 and _same(value.shape, shape[-2:])
        return (operand.name, value) if is_matrix else None

    def _apply(self, x: Node, name: str, weight: Tensor, gain: float) -> Node:
        scaled = weight if gain == 1 else weight * gain
        return self._call(_LINEAR, x, self.constants.add(name, scaled, self.meta), None)

    def _plus(self, product: Node | None, bias: Node | None) -> Node | None:
        if product is None or bias is None:
            return product
        return self._call(aten.add.Tensor, product, bias)

    def _call(self, op: Any, *args: Any) -> Node:
        node = self.constants.graph.call_function(op, args)
        node.meta = dict(self.meta)
        return node


def _absorb_bias(constants: Constants, linear: Any) -> None:
    """`linear(x, w) + b` is a Linear with a bias, if `b` is one constant row."""
    x, weight, bias = linear.args
    add, *others = linear.users
    if bias is not None or others or weight not in constants or "val" not in linear.meta:
        return
    if add.target is not aten.add.Tensor or add.kwargs:
        return
    term = add.args[1] if add.args[0] is linear else add.args[0]
    if term not in constants or not _same(add.meta["val"].shape, linear.meta["val"].shape):
        return
    row, matrix = constants[term], constants[weight]
    if row.dtype == matrix.dtype and row.shape[:-1].numel() == 1:
        with constants.graph.inserting_before(linear):
            bias = constants.add(term.name, row.flatten().expand(len(matrix)), term.meta)
        linear.args = (x, weight, bias)
        add.replace_all_uses_with(linear)
        constants.graph.erase_node(add)
        _skip_flattening(linear)


def _skip_flattening(linear: Any) -> None:
    """A Linear needs no reshape to a matrix and back, which would part it from its neighbours."""
    before, (after, *others) = linear.args[0], linear.users
    if others or not before.target is after.target is aten.reshape.default:
        return
    if any("val" not in node.meta for node in (before, linear, after)):
        return
    whole, flat = before.args[0].meta["val"].shape, before.meta["val"].shape
    restored = (*whole[:-1], linear.meta["val"].shape[-1])
    if _same(whole[-1:], flat[-1:]) and _same(after.meta["val"].shape, restored):
        linear.update_arg(0, before.args[0])
        linear.meta["val"] = after.meta["val"]
        after.replace_all_uses_with(linear)
        linear.graph.erase_node(after)


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))
