"""The state of one lowering, and the table of rules that lower each op."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import Node

from octavo.errors import OctavoError
from octavo.graph.capture.values import dtype_name
from octavo.graph.capture.widen import wide_dtype
from octavo.lowering.long_sums import with_long_sums
from octavo.lowering.values import Lazy, Weight, head
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import Condition, Dim, Formula, Shape, is_at_most_one, product
from octavo.program.expr import Expr, const, load
from octavo.program.interface import Input, Interface
from octavo.program.program import Program
from octavo.program.steps import Loop, Store
from octavo.program.views import ITEM_SIZES, View, dense, size_as_number, with_item

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}

_CHEAP_NODES = 7  # An expression this small is computed again sooner than stored.


class Unsupported(OctavoError):
    """The engines have no step for `node`."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{node.meta.get('path') or 'The model'} cannot run natively: {reason}.")
        self.node, self.reason = node, reason


def lowers(*targets: Any) -> Callable[[Rule], Rule]:
    """Register `rule(context, *args, **kwargs)`. A name stands for all overloads of an ATen op."""

    def register(rule: Rule) -> Rule:
        for target in targets:
            for name in target.split() if isinstance(target, str) else ():
                RULES[getattr(torch.ops.aten, name)] = rule
            if not isinstance(target, str):
                RULES[target] = rule
        return rule

    return register


def _meets_float64(node: Node) -> bool:
    """Arithmetic on sizes has the precision of the tensors that it is for."""
    node = node.meta.get("original", node)
    if node.op == "call_function" and not ("dtype" in node.meta or hasattr(node.target, "tags")):
        return any(map(_meets_float64, node.users))
    return any(x.meta.get("dtype") is torch.float64 for x in (node, *node.all_input_nodes))


class Context(ProgramBuilder):
    node: Node

    def __init__(self, inputs: Sequence[Input]) -> None:
        super().__init__(inputs)
        self.totals: set[str | None] = set()  # Buffers of raw sums, meant to be fused away.

    @property
    def name(self) -> str:
        return str(self.node.meta.get("path", ""))

    @property
    def float_dtype(self) -> str:
        """That in which the op takes Python's floats, and computes a function of integers."""
        return "float64" if _meets_float64(self.node) else "float32"

    def finish(self, outputs: Sequence[View], interface: Interface | None = None) -> Program:
        self.steps = [*map(with_long_sums, self.steps)]
        return super().finish(outputs, interface)

    def unsupported(self, reason: str) -> Unsupported:
        return Unsupported(self.node, reason)

    def dtype(self, dtype: torch.dtype) -> str:
        name = dtype_name(wide_dtype(dtype))
        if name not in ITEM_SIZES:
            raise self.unsupported(f"the engines have no {name} tensors")
        return name

    def require(self, left: Dim, relation: Any, right: Dim) -> None:
        condition = Condition(left, relation, right, self.name)
        if condition.always_holds():
            return
        if isinstance(left - right, int):
            raise self.unsupported(f"it needs {left} {relation} {right}")
        if not any(replace(other, source=self.name) == condition for other in self.conditions):
            self.conditions.append(condition)

    def agree(self, *sizes: Dim) -> Dim:
        """Require that the sizes are equal, and give the simplest of them."""
        simplest = min(sizes, key=lambda size: (not isinstance(size, int), len(repr(size))))
        for size in sizes:
            self.require(size, "==", simplest)
        return simplest

    def lazy(self, x: Any) -> Lazy:
        """Any operand as an expression: a tensor, a constant, a size or a Python number."""
        if isinstance(x, Lazy):
            return x
        if isinstance(x, Formula):
            return Lazy.of(size_as_number(x))
        if isinstance(x, Weight):
            integers, scales = self.lazy(x.integers), self.spread(x.scales, x.shape)
            zero_points = self.spread(x.zero_points.astype(np.int32), x.shape)
            centred = integers.expr.to("int32")
            centred = centred - zero_points.expr if x.zero_points.any() else centred
            return Lazy(x.shape, centred.to("float32") * scales.expr)
        array = np.asarray(x)
        is_other_float = array.dtype.kind == "f" and array.dtype != np.float32
        dtype = self.float_dtype if is_other_float else array.dtype.name
        if dtype not in ITEM_SIZES:
            raise self.unsupported(f"the engines have no {dtype} tensors")
        if array.size <= 1:
            return Lazy(array.shape, const(array.item() if array.size else 0, dtype))
        return Lazy.of(self.constant(array.astype(dtype, copy=False)))

    def spread(self, array: np.ndarray | np.generic, shape: Shape) -> Lazy:
        """A parameter as an operand, never a literal, so that equal layers share a kernel."""
        return Lazy.of(self.constant(array).expand(shape))

    def is_cheap(self, x: Lazy) -> bool:
        """Whether computing `x` more than once beats storing it."""
        if x.stored is not None:
            return True
        plain = not x.is_by_rows and all(node.op != "gather" for node in x.nodes)
        return plain and len(x.nodes) <= _CHEAP_NODES and not self.reads_totals(x)

    def reads_totals(self, x: Lazy) -> bool:
        return any(view.buffer in self.totals for view in x.views)

    def write(self, *pairs: tuple[View, Lazy]) -> None:
        """Emit one loop over the first value's shape that stores each value in its view."""
        shape = pairs[0][1].shape
        if not shape:
            pairs = tuple((view.expand((1,)), self.expand(x, (1,))) for view, x in pairs)
        stores = tuple(Store(view, x.expr) for view, x in pairs)
        self.steps.append(Loop(self.name, shape or (1,), stores))

    def store(self, x: Any, order: Sequence[int] = ()) -> View:
        """Put `x` in memory unless it is there. Axes along which it repeats are not written."""
        x = self.lazy(x)
        if x.stored is not None:
            return x.stored
        heads, compact = [head(view, x.rank) for view in x.views], x
        for axis in range(x.rank - x.is_by_rows):
            if all(view.strides[axis] == 0 for view in heads):
                compact = self.narrow(compact, axis, 0, 1)
        return self.copy(compact, order or x.memory_order()).expand(x.shape)

    def copy(self, x: Lazy, order: Sequence[int] = ()) -> View:
        """`x` in a new dense buffer, which is row-major unless `order` is given."""
        view = self.temporary(x.dtype, x.shape, order)
        self.write((view, x))
        return view

    def settled(self, x: Any) -> Lazy:
        return Lazy.of(self.store(x))

    def dense_along(self, x: Any, axis: int) -> View:
        """`x` in memory, with neighbours along `axis` adjacent."""
        x = self.lazy(x)
        axis %= x.rank
        order = [*(other for other in range(x.rank) if other != axis), axis]
        view = self.store(x, x.memory_order() if x.memory_order()[-1] == axis else order)
        adjacent = view.strides[axis] == 1 or view.shape[axis] == 1
        return view if adjacent else self.copy(Lazy.of(view), order)

    def rearrange(self, x: Any, change: Callable[[View], View]) -> Lazy:
        x = self.lazy(x)
        moved = x.rearranged(change)
        assert moved is not None
        return moved

    def movable(self, x: Any) -> Lazy:
        """`x` in a form whose last axis may change."""
        x = self.lazy(x)
        return self.settled(x) if x.is_by_rows else x

    def permute(self, x: Any, order: Sequence[int]) -> Lazy:
        return self.rearrange(self.movable(x), lambda view: view.permute(order))

    def narrow(self, x: Any, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Lazy:
        x = self.lazy(x)
        x = self.movable(x) if axis % x.rank == x.rank - 1 else x
        return self.rearrange(x, lambda view: view.narrow(axis, start, length, step))

    def resize_axis(self, x: Any, axis: int, size: Dim) -> Lazy:
        """Require that `axis` has this size, and from now on call it so."""
        x = self.lazy(x)
        if x.shape[axis] == size:
            return x
        self.require(x.shape[axis], "==", size)
        return self.rearrange(
            x, lambda view: replace(view, shape=with_item(view.shape, axis, size))
        )

    def expand(self, x: Any, shape: Shape) -> Lazy:
        x = self.lazy(x)
        for axis in range(-x.rank, 0):
            if x.shape[axis] not in (1, shape[axis]):
                x = self.resize_axis(x, axis, 1 if is_at_most_one(x.shape[axis]) else shape[axis])
        if x.shape == shape:
            return x
        if x.shape and product(x.shape) != product(shape) and not self.is_cheap(x):
            x = self.settled(x)
        return self.rearrange(self.movable(x), lambda view: view.expand(shape))

    def broadcast_shape(self, *shapes: Shape) -> Shape:
        def common(axis: int) -> Dim:
            sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
            longer = [size for size in sizes if not is_at_most_one(size)]
            return self.agree(*(longer or sizes or [1]))

        return tuple(map(common, range(-max(map(len, shapes)), 0)))

    def require_elements(self, *shapes: Shape) -> None:
        """Steps that sum need something to sum. For free sizes the verifier sees to that."""
        if any(0 in shape for shape in shapes):
            raise self.unsupported("there is no step that reduces an empty tensor")

    def reshape(self, x: Any, shape: Shape) -> Lazy:
        x = self.lazy(x)
        if x.shape == shape:
            return x
        x = x if x.shape[-1:] == shape[-1:] else self.movable(x)
        self.require(product(x.shape), "==", product(shape))
        if (moved := x.rearranged(lambda view: view.reshape(shape))) and moved.shape == shape:
            return moved
        view = x.stored if x.stored is not None and x.stored.is_contiguous() else self.copy(x)
        return Lazy.of(replace(dense(view.buffer, view.dtype, shape), offset=view.offset))

    def combine(self, function: Callable[..., Expr], *operands: Any) -> Lazy:
        """Apply `function` to the broadcast operands' expressions."""
        values = [self.lazy(x) for x in operands]
        shape = self.broadcast_shape(*(x.shape for x in values))
        order = next((x.order for x in values if x.order and x.shape == shape), ())
        return Lazy(shape, function(*(self.expand(x, shape).expr for x in values)), order=order)

    def number(self, size: Dim, shape: Shape, dtype: str = "float32") -> Expr:
        if isinstance(size, int):
            return const(size, dtype)
        return load(size_as_number(size, shape)).to(dtype)
