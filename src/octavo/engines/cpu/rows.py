"""Generates the evaluation of expressions along rows, for loops, epilogues and attention.

Each level of reductions takes a pass along the row, and the last pass stores. What does not change
along the row is computed once, as a scalar, and what a later pass needs again is kept in scratch
memory. Several rows go through each pass together, so that one row's chain of horizontal sums,
roots and divisions overlaps the next row's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel, Phase
from octavo.engines.cpu.primitives import (
    PRIMITIVES,
    Fold,
    GroupPeak,
    cast,
    hadamard,
    nearest,
    running_dtype,
    running_sum,
)
from octavo.engines.cpu.rare_arms import rare_arms
from octavo.engines.cpu.strips import CHUNK, Chunk, Strip, for_chunks, view_strip
from octavo.engines.cpu.tallies import add_clipping
from octavo.program.analysis import reduction_levels
from octavo.program.dims import Dim, ceil_divide
from octavo.program.expr import CHECKS, REDUCTIONS, SCANS, Expr, nodes, varying
from octavo.program.steps import Store
from octavo.program.tallies import clamp_of
from octavo.program.views import ITEM_SIZES

_FEWEST_AT_ONCE = 6
_LONGEST_WIDE = 20  # Nodes. Longer expressions have no registers to spare.


class Row(NamedTuple):
    """`length` elements, and where they are.

    `sources` places each load, gather and total at the start of the row, and `targets` each result.
    The length is known to be a `multiple` of that many, which can spare a tail.
    `slot` tells the row from the others that go through the passes with it. `point` is where
    it starts in the step's shape, which only a tally needs.
    """

    length: Index
    sources: Mapping[Expr, Strip]
    targets: Sequence[Strip]
    multiple: int = 1
    slot: Index = 0
    point: Sequence[Index] = ()


class Rows(NamedTuple):
    """Each `with visit() as row` generates a loop over the same rows, `most` of them at most."""

    visit: Callable[[], AbstractContextManager[Row]]
    most: int
    longest: Dim
    tallied: Store | None = None


def emit_row(
    k: Kernel, values: Sequence[Expr], axis: int, row: Row, tallied: Store | None = None
) -> None:
    """Store `values`, which have no reductions, along one row."""

    @contextmanager
    def visit() -> Iterator[Row]:
        yield row

    emit_rows(k, values, axis, Rows(visit, 1, 0, tallied))


def emit_rows(
    k: Kernel,
    values: Sequence[Expr],
    axis: int,
    rows: Rows,
    once: Sequence[int] = (),
    reducing: Phase | None = None,
) -> None:
    """Store `values` along each row, but those numbered in `once` one time a row.

    When timing, the passes that reduce are charged to `reducing`.
    """
    _Writer(k, values, axis, rows, once).write(reducing)


def strips(
    k: Kernel, roots: Sequence[Expr], point: Sequence[Index], axis: int
) -> dict[Expr, Strip]:
    """The source of each load and gather."""
    return {node: view_strip(k, node.view, point, axis) for node in nodes(roots) if node.view}


class _Writer:
    row: Row  # The one that code is being generated for.

    def __init__(
        self, k: Kernel, values: Sequence[Expr], axis: int, rows: Rows, once: Sequence[int]
    ) -> None:
        self.k, self.values, self.rows, self.once = k, values, rows, once
        self.axis, self.clamp = axis, rows.tallied and clamp_of(rows.tallied.value)
        self.numbers = {node: number for number, node in enumerate(nodes(values))}
        self.varying = varying(values, axis)
        self.rare_arms = rare_arms(values, self.varying)
        self.put_off = {node for arm in self.rare_arms.values() for node in arm}
        self.levels = reduction_levels(self.numbers)
        self.room = ceil_divide(rows.longest, CHUNK) * CHUNK
        self.kept: dict[Expr, Value] = {}  # Scratch memory for a scalar or a row, in each slot.

    def write(self, reducing: Phase | None) -> None:
        last = max(self.levels.values())
        reductions = [
            [
                node
                for node in self.numbers
                if node.op in REDUCTIONS and self.levels[node] == level + 1
            ]
            for level in range(last)
        ]
        roots = [[node.args[0] for node in group] for group in reductions]
        # A value that a reduction needs is stored by the same pass.
        behind = [set(nodes(group)) & self.varying for group in roots]
        self.stored_in = {
            number: next(
                (level for level in range(last) if value in roots[level] or value in behind[level]),
                last,
            )
            if number not in self.once
            else last
            for number, value in enumerate(self.values)
        }
        roots.append([self.values[x] for x, level in self.stored_in.items() if level == last])
        roots[-1] += [self.clamp.unclamped] if self.clamp else []
        passes = self.plan_passes(roots)
        k, visited = self.k, self.k.scratch(CHUNK) if reductions else None
        for level, group in enumerate(reductions):
            assert visited is not None and self.rows.most <= CHUNK
            k.store(visited, k.value(False, "bool", CHUNK))
            with self.rows.visit() as self.row:
                k.store(visited + self.row.slot, k.value(True, "bool"))
                for node, result in self.write_pass(level, passes[level], group).items():
                    self.keep(node, result)
            later = (node for work in passes[level + 1 :] for node, _ in work)
            steady = [
                node
                for node in later
                if node not in self.varying and self.levels[node] == level + 1
            ]
            if steady := [node for node in dict.fromkeys(steady) if node not in self.kept]:
                self.write_steady(steady, visited)
        if reducing is not None:
            self.k.charge(reducing)
        with self.rows.visit() as self.row:
            self.write_pass(last, passes[-1], [])

    def write_steady(self, steady: list[Expr], visited: Value) -> None:
        """Work out what the last reductions settle, for all rows at once if no view is read."""
        k, needed = self.k, nodes(steady, self.kept.__contains__)
        if self.rows.most < _FEWEST_AT_ONCE or any(x.view and x not in self.kept for x in needed):
            with self.rows.visit() as self.row:
                scalars = self.scalars(steady)
                for node in steady:
                    self.keep(node, scalars[node])
            return
        slots, values = Chunk(k, 0, CHUNK), {}
        slots.mask = k.load(visited, "bool", CHUNK)
        for node in needed:
            if node in self.kept:
                kept = k.load(self.kept[node], node.dtype, CHUNK)
                values[node] = k.select(slots.mask, kept, 1)
            else:
                values[node] = self.compute(node, values, slots)
        for node in steady:
            self.kept[node] = k.scratch(CHUNK * ITEM_SIZES[node.dtype])
            k.store(self.kept[node], values[node].spread(CHUNK))

    def plan_passes(self, roots: list[list[Expr]]) -> list[list[tuple[Expr, bool]]]:
        """For each pass the nodes that it needs, and whether an earlier pass made them."""
        made: set[Expr] = set()
        passes = []
        for group in roots:
            needed = nodes(group, lambda node: node in made or node not in self.varying)
            passes.append([(node, node in made) for node in needed])
            for node in needed:
                if node in made and node not in self.kept:
                    self.kept[node] = self.k.scratch(
                        self.rows.most * self.room * ITEM_SIZES[node.dtype]
                    )
            made.update(node for node in needed if node.args and node in self.varying)
        return passes

    def slot(self, node: Expr) -> Strip:
        length = self.k.size(self.room) if node in self.varying else 1
        start = self.kept[node] + self.row.slot * length * ITEM_SIZES[node.dtype]
        return Strip(start, node.dtype, roomy=True)

    def keep(self, node: Expr, scalar: Value) -> None:
        self.kept[node] = self.k.scratch(CHUNK * ITEM_SIZES[node.dtype])
        self.k.store(self.slot(node).start, scalar)

    def scalars(self, wanted: Sequence[Expr]) -> dict[Expr, Value]:
        values: dict[Expr, Value] = {}
        for node in nodes(wanted, self.kept.__contains__):
            if node in self.kept:
                values[node] = self.k.load(self.slot(node).start, node.dtype)
            else:
                values[node] = self.compute(node, values, None)
        return values

    def write_pass(
        self, level: int, work: list[tuple[Expr, bool]], group: list[Expr]
    ) -> dict[Expr, Value]:
        """Store the values that are due, reduce `group`, and give the results."""
        k = self.k
        scalars = self.scalars([node for node, _ in work if node not in self.varying])
        folds = {node: (GroupPeak if node.op == "peak_group" else Fold)(k, node) for node in group}
        carried = {
            node: k.variable(k.value(0, running_dtype(node)))
            for node, _ in work
            if node.op in SCANS
        }
        pairs = enumerate(zip(self.values, self.row.targets, strict=True))
        stores = [(number, pair) for number, pair in pairs if self.stored_in[number] == level]

        def body(chunk: Chunk) -> None:
            values = dict(scalars)
            for node, again in work:
                if again:
                    values[node] = chunk.load(self.slot(node))
                elif node in self.varying and node not in self.put_off:
                    if node in carried:
                        values[node] = running_sum(node, values[node.args[0]], carried[node])
                    elif node in self.rare_arms:
                        values[node] = self.branch(node, values, chunk)
                    else:
                        values[node] = self.compute(node, values, chunk)
                    if node in self.kept:
                        chunk.store(self.slot(node), values[node])
            for node, fold in folds.items():
                fold.add(values[node.args[0]].spread(chunk.lanes), chunk)
            for number, (value, target) in stores:
                if number not in self.once:
                    chunk.store(target, values[value])
                    self.tally(values, chunk)

        # Double chunks overlap more chains of operations, and fill a register once narrowed.
        narrows = any(ITEM_SIZES[value.dtype] == 1 for _, (value, _) in stores)
        is_roomy = k.isa.lanes == CHUNK
        is_wide = not carried and len(work) <= _LONGEST_WIDE * (1 + (narrows or is_roomy))
        widths = [2 * CHUNK, CHUNK] if is_wide else [CHUNK]
        if any(strip.start.lanes > 1 for strip in self.row.sources.values()):
            widths = [4 * CHUNK, 2 * CHUNK, CHUNK]  # Registers cannot be looped over.
        elif is_wide and narrows and is_roomy and not group:
            widths.insert(0, 4 * CHUNK)
        for_chunks(k, self.row.length, body, widths, self.row.multiple)
        for number, (value, target) in stores:
            if number in self.once:
                k.store(target.start, scalars[value])
                self.tally(scalars, None)
        return {node: fold.result() for node, fold in folds.items()}

    def tally(self, values: Mapping[Expr, Value], chunk: Chunk | None) -> None:
        if self.rows.tallied:
            add_clipping(self.k, self.rows.tallied, values, self.row.point, self.axis, chunk)

    def branch(self, node: Expr, values: Mapping[Expr, Value], chunk: Chunk) -> Value:
        """A `rarely`, whose rare arm is computed only in chunks that need it."""
        condition, _, usual = node.args
        result, inside = self.k.variable(values[usual].spread(chunk.lanes)), dict(values)
        with self.k.when(values[condition].any()):
            for each in (*self.rare_arms[node], node):
                inside[each] = self.compute(each, inside, chunk)
            result.set(inside[node])
        return result.get()

    def compute(self, node: Expr, values: Mapping[Expr, Value], chunk: Chunk | None) -> Value:
        k, args = self.k, [values[arg] for arg in node.args]
        if node.op == "const":
            return k.value(node.number, node.dtype)
        if node.op == "gather":
            return self.gather(node, args, chunk)
        if node.op in ("load", "total"):
            strip = self.row.sources[node]
            if chunk is not None:
                return chunk.load(strip)
            return k.load(strip.start, node.dtype) if strip.start.dtype == "ptr" else strip.start
        if node.op in CHECKS:
            self.check(node, args[0], chunk)
            return args[1] if chunk is None else args[1].spread(chunk.lanes)
        if node.op == "cast":
            return cast(k, node, values)
        if node.op == "nearest":
            return nearest(k, node, args[0])
        if node.op == "hadamard" and chunk is not None:
            return hadamard(args[0].spread(chunk.lanes))
        if node.op == "bitcast":
            return args[0].bits_as(node.dtype)
        return PRIMITIVES[node.op](*args)

    def check(self, node: Expr, fine: Value, chunk: Chunk | None) -> None:
        mask = None if chunk is None else chunk.mask
        self.k.report(~fine if mask is None else ~fine & mask, self.numbers[node])

    def gather(self, node: Expr, indices: list[Value], chunk: Chunk | None) -> Value:
        """An index that is out of range is reported, and reads element 0."""
        k, view, strip = self.k, node.view, self.row.sources[node]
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
        lanes = k.vector(range(chunk.lanes), "int64") + chunk.first
        address = strip.start + (offset + lanes * strip.stride * ITEM_SIZES[node.dtype])
        return k.load(address, node.dtype, chunk.lanes, chunk.mask)
