"""Generates the evaluation of expressions along one row, for loops, epilogues and attention.

A row is walked in chunks of 16 elements on every instruction set, which fixes the order of sums.
Each level of reductions takes a pass, and the last pass stores. What does not change along the
row is computed once, as a scalar. What a later pass needs again is kept in scratch memory.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from octavo.engines.cpu.builder import IS_X86, Index, Value, Variable
from octavo.engines.cpu.kernel import Kernel, Phase
from octavo.program.dims import Dim
from octavo.program.expr import CHECKS, REDUCTIONS, Expr, nodes, varying
from octavo.program.views import ITEM_SIZES, View

CHUNK = 16


class Strip(NamedTuple):
    """Elements from `start`, `stride` elements apart. A range's start is its first number."""

    start: Value
    dtype: str
    stride: Index = 1


class Row(NamedTuple):
    """`length` elements along `axis` of the views. `longest` bounds the length.

    `whole` says that the length is a multiple of the chunk, so that no tail is needed.
    """

    axis: int
    length: Index
    longest: Dim
    whole: bool = False


class Target(NamedTuple):
    value: Expr
    strip: Strip
    once: bool = False  # One value for the row.


def emit_row(
    k: Kernel,
    row: Row,
    sources: Mapping[Expr, Strip],
    targets: Sequence[Target],
    phases: tuple[Phase, Phase] | None = None,
) -> None:
    """`sources` places each load, gather and total at the start of the row.

    `phases` are charged with the passes that reduce, and with the pass that stores.
    """
    _RowWriter(k, row, sources, targets).write(phases)


def view_strip(k: Kernel, view: View, point: Sequence[Index], axis: int) -> Strip:
    """The row of `view` that starts at `point` and runs along `axis`."""
    return Strip(k.element(view, point), view.dtype, k.size(view.strides[axis]))


def strips(
    k: Kernel, roots: Sequence[Expr], point: Sequence[Index], axis: int
) -> dict[Expr, Strip]:
    """The source of each load and gather."""
    return {node: view_strip(k, node.view, point, axis) for node in nodes(roots) if node.view}


class Chunk:
    """Sixteen elements from `first`. In a tail, `mask` says which of them exist."""

    def __init__(self, k: Kernel, first: Index, mask: Value | None, lanes: int = CHUNK) -> None:
        self.k, self.first, self.mask, self.lanes = k, first, mask, lanes

    def address(self, strip: Strip) -> Value:
        """One address if the elements are adjacent, or else one a lane."""
        unit = ITEM_SIZES[strip.dtype] if strip.start.dtype == "ptr" else 1
        start = strip.start + self.first * strip.stride * unit
        if isinstance(strip.stride, int) and strip.stride == 1 and start.dtype == "ptr":
            return start
        return start + self.k.vector(range(self.lanes), "int64") * (strip.stride * unit)

    def load(self, strip: Strip) -> Value:
        address = self.address(strip)
        if address.dtype != "ptr":
            return address
        return self.k.load(address, strip.dtype, self.lanes, self.mask)

    def store(self, strip: Strip, value: Value) -> None:
        self.k.store(self.address(strip), value.spread(self.lanes), self.mask)


def for_chunks(
    k: Kernel, count: Index, whole: bool, body: Callable[[Chunk], None], lanes: int = CHUNK
) -> None:
    full = count if whole else count - count % lanes
    if not (isinstance(full, int) and full == 0):
        with k.loop(0, full, lanes) as first:
            body(Chunk(k, first, None, lanes))
    if not (whole or (isinstance(count, int) and count == full)):
        left = k.value(count - full).to("int32")
        with k.when(left > 0):
            body(Chunk(k, full, k.vector(range(lanes), "int32") < left, lanes))


def copy_row(k: Kernel, source: Strip, target: Strip, count: Index) -> None:
    for_chunks(k, count, False, lambda chunk: chunk.store(target, chunk.load(source)))


class _RowWriter:
    def __init__(
        self, k: Kernel, row: Row, sources: Mapping[Expr, Strip], targets: Sequence[Target]
    ) -> None:
        self.k, self.row, self.sources, self.targets = k, row, sources, targets
        roots = [target.value for target in targets]
        self.numbers = {node: number for number, node in enumerate(nodes(roots))}
        self.varying = varying(roots, row.axis)
        self.levels: dict[Expr, int] = {}
        for node in self.numbers:
            behind = max((self.levels[arg] for arg in node.args), default=0)
            self.levels[node] = behind + (node.op in REDUCTIONS)
        self.scalars: dict[Expr, Value] = {}
        self.kept: dict[Expr, Strip] = {}
        self.carried = {
            node: k.variable(k.value(0, node.dtype))
            for node in self.numbers
            if node.op == "running_sum"
        }

    def write(self, phases: tuple[Phase, Phase] | None) -> None:
        last = max(self.levels.values())
        reductions = [
            [node for node in self.numbers if node.op in REDUCTIONS and self.levels[node] == level]
            for level in range(1, last + 2)
        ]
        stored = [target for target in self.targets if not target.once]
        roots = [[node.args[0] for node in group] for group in reductions]
        roots[-1] = [target.value for target in stored]
        passes = self.plan_passes(roots)
        for level, (work, group) in enumerate(zip(passes, reductions, strict=True)):
            for node in self.numbers:
                steady = node not in self.varying and node not in self.scalars
                if steady and self.levels[node] == level:
                    self.scalars[node] = self.compute(node, self.scalars, None)
            if roots[level]:
                self.write_pass(work, group, stored if level == last else [])
            if phases and level >= last - 1:
                self.k.charge(phases[level == last])
        for target in self.targets:
            if target.once:
                self.k.store(target.strip.start, self.scalars[target.value])

    def plan_passes(self, roots: list[list[Expr]]) -> list[list[tuple[Expr, bool]]]:
        """For each pass, the varying nodes that it needs, and whether an earlier pass made them."""
        made: set[Expr] = set()
        passes = []
        for group in roots:
            needed = nodes(group, lambda node: node in made or node not in self.varying)
            passes.append([(node, node in made) for node in needed if node in self.varying])
            for node, again in passes[-1]:
                if again and node not in self.kept:
                    room = self.k.scratch(self.row.longest * ITEM_SIZES[node.dtype])
                    self.kept[node] = Strip(room, node.dtype)
            made.update(node for node, _ in passes[-1] if node.args)
        return passes

    def write_pass(
        self, work: list[tuple[Expr, bool]], group: list[Expr], stored: list[Target]
    ) -> None:
        folds = {
            node: (_GroupPeak if node.op == "peak_group" else _Fold)(self.k, node) for node in group
        }

        def body(chunk: Chunk) -> None:
            values = dict(self.scalars)
            for node, again in work:
                if again:
                    values[node] = chunk.load(self.kept[node])
                    continue
                values[node] = self.compute(node, values, chunk)
                if node in self.kept:
                    chunk.store(self.kept[node], values[node])
            for node, fold in folds.items():
                fold.add(values[node.args[0]].spread(CHUNK), chunk)
            for target in stored:
                chunk.store(target.strip, values[target.value])

        for_chunks(self.k, self.row.length, self.row.whole, body)
        self.scalars.update({node: fold.result() for node, fold in folds.items()})

    def compute(self, node: Expr, values: Mapping[Expr, Value], chunk: Chunk | None) -> Value:
        k, args = self.k, [values[arg] for arg in node.args]
        if node.op == "const":
            return k.value(node.number, node.dtype)
        if node.op == "gather":
            return self.gather(node, args, chunk)
        if node.op in ("load", "total"):
            strip = self.sources[node]
            if chunk is not None:
                return chunk.load(strip)
            return k.load(strip.start, node.dtype) if strip.start.dtype == "ptr" else strip.start
        if node.op == "running_sum":
            return _running_sum(args[0].spread(CHUNK), self.carried[node])
        if node.op in CHECKS:
            self.check(node, args[0], chunk)
            return args[1] if chunk is None else args[1].spread(CHUNK)
        if node.op in ("cast", "bitcast"):
            return args[0].to(node.dtype) if node.op == "cast" else args[0].bits_as(node.dtype)
        return _PRIMITIVES[node.op](*args)

    def check(self, node: Expr, fine: Value, chunk: Chunk | None) -> None:
        mask = None if chunk is None else chunk.mask
        self.k.report(~fine if mask is None else ~fine & mask, self.numbers[node])

    def gather(self, node: Expr, indices: list[Value], chunk: Chunk | None) -> Value:
        """An index that is out of range is reported, and reads element 0."""
        k, view, strip = self.k, node.view, self.sources[node]
        assert view is not None
        offset, tail = k.value(0), slice(-len(indices), None)
        for index, size, stride in zip(indices, view.shape[tail], view.strides[tail], strict=True):
            inside = index.is_index_below(k.size(size))
            self.check(node, inside, chunk)
            offset = offset + k.select(inside, index, 0) * k.size(stride * ITEM_SIZES[node.dtype])
        if chunk is None:
            return k.load(strip.start + offset, node.dtype)
        if offset.lanes == 1:
            return chunk.load(strip._replace(start=strip.start + offset))
        lanes = k.vector(range(CHUNK), "int64") + chunk.first
        address = strip.start + (offset + lanes * strip.stride * ITEM_SIZES[node.dtype])
        return k.load(address, node.dtype, CHUNK, chunk.mask)


class _Fold:
    def __init__(self, k: Kernel, node: Expr) -> None:
        self.k, self.combine = k, operator.add if node.op == "sum" else k.maximum
        lowest = -math.inf if node.dtype == "float32" else np.iinfo(node.dtype).min
        self.neutral = 0 if node.op == "sum" else lowest
        self.lanes = k.variable(k.value(self.neutral, node.dtype, CHUNK))

    def add(self, value: Value, chunk: Chunk) -> None:
        if chunk.mask is not None:
            value = self.k.select(chunk.mask, value, self.neutral)
        self.lanes.set(self.combine(value, self.lanes.get()))

    def result(self) -> Value:
        return self.lanes.get().fold(self.combine)


class _GroupPeak:
    """An accumulator group spans two chunks, so each even chunk leaves its sums to the next."""

    def __init__(self, k: Kernel, node: Expr) -> None:
        self.k = k
        self.carried, self.peak = (k.variable(k.value(0, node.dtype, 4)) for _ in range(2))

    def add(self, value: Value, chunk: Chunk) -> None:
        k = self.k
        if chunk.mask is not None:
            value = k.select(chunk.mask, value, 0)
        quad = self.carried.get() + value.fold(operator.add, 4)
        self.carried.set(k.select((k.value(chunk.first) & CHUNK).equals(0).spread(4), quad, 0))
        self.peak.set(k.maximum(quad + quad.shuffle([1, 0, 3, 2]), self.peak.get()))

    def result(self) -> Value:
        return self.peak.get().fold(self.k.maximum)


def _running_sum(x: Value, carried: Variable) -> Value:
    zeros = x.k.value(0, x.dtype, CHUNK)
    for distance in (1, 2, 4, 8):
        x = x + zeros.shuffle(range(CHUNK - distance, 2 * CHUNK - distance), x)
    x = x + carried.get()
    carried.set(x.shuffle([CHUNK - 1]))
    return x


def _nearest(x: Value) -> Value:
    """Below the range of int32, x86's conversion gives the lowest value, as saturating does."""
    capped = x.k.minimum(x, 2.0**30)
    if x.lanes == 1 or not IS_X86:
        return capped.intrinsic("rint").to("int32")
    return x.k.call(f"llvm.lrint.v{x.lanes}i32.{x.suffix}", [capped], "int32")


def _floor_divide(a: Value, b: Value) -> Value:
    """As NumPy does it: by 0 gives 0, and by -1 wraps. The hardware would trap on both."""
    k = a.k
    a, b = k.unify(a, b)
    special = b.equals(0) | b.equals(-1)
    divisor = k.select(special, 1, b)
    quotient = k.emit(f"sdiv {a}, {divisor.name}", a.dtype, a.lanes)
    rounded_up = (quotient * divisor).differs(a) & ((a ^ divisor) < 0)
    return k.select(special, a * b, quotient - rounded_up.to(a.dtype))


def _shift(shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, count: shift(x, count & 8 * ITEM_SIZES[x.dtype] - 1)


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": _floor_divide,
    "fma": lambda a, b, c: a.intrinsic("fma", b, c),
    "min": lambda a, b: a.k.minimum(a, b),
    "max": lambda a, b: a.k.maximum(a, b),
    "neg": lambda x: x.k.emit(f"fneg {x}", x.dtype, x.lanes),
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("rint"),
    "nearest": _nearest,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "select": lambda condition, a, b: a.k.select(condition, a, b),
}
