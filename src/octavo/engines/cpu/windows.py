"""Walking a sliding window, and finishing a row of sums: shared by all Product and Pool kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel
from octavo.engines.cpu.rows import Row, emit_row, strips
from octavo.engines.cpu.strips import Strip, view_strip
from octavo.program.dims import Dim, fixed
from octavo.program.steps import Pool, Product, expressions
from octavo.program.views import ITEM_SIZES

_LONGEST_REPEATED = 32  # Nodes.


class Position:
    """The window at one output position."""

    def __init__(self, k: Kernel, step: Product | Pool, point: Sequence[Value]) -> None:
        self.k, self.view, self.window = k, step.input, step.window
        self.point, self.image = point, k.element(step.input, point[:1])
        slides = zip(point[1:], k.sizes(step.window.stride), step.window.padding, strict=True)
        self.corner = [place * stride - padding for place, stride, padding in slides]

    def corner_address(self) -> Value:
        """Where the first tap would be, if the input went on past its edges."""
        return self.k.element(self.view, [self.point[0], *self.corner])

    def is_inside(self) -> Value:
        """Whether every tap reads the input."""
        k, inside = self.k, self.k.value(set(self.window.spread) <= {1}, "bool")
        for axis, corner in enumerate(self.corner):
            reach = k.size((self.window.kernel[axis] - 1) * self.window.dilation[axis])
            size = k.size(self.view.shape[axis + 1])
            inside = inside & corner.is_index_below(size) & (corner + reach < size)
        return inside

    def inner_run(self) -> Value:
        """How many windows along the last axis, from this one, are inside. This one must be."""
        k, window = self.k, self.window
        reach = (window.kernel[-1] - 1) * window.dilation[-1]
        room = k.size(self.view.shape[-2] - 1 - reach) - self.corner[-1]
        outputs_left = k.size(window.output[-1]) - self.point[-1]
        return k.minimum(room // k.size(window.stride[-1]) + 1, outputs_left)

    def for_taps(
        self,
        body: Callable[[Index, Value, Value], None],
        axes: int | None = None,
        unroll_below: int = 2,
    ) -> None:
        """Call `body(number, address, inside)` for each tap of the first `axes` axes, in order."""
        k, window, item = self.k, self.window, ITEM_SIZES[self.view.dtype]

        def step_in(axis: int, tap: Index) -> tuple[Value, Value]:
            place = self.corner[axis] + tap * window.dilation[axis]
            whole, place = (place % window.spread[axis]).equals(0), place // window.spread[axis]
            inside = whole & place.is_index_below(k.size(self.view.shape[axis + 1]))
            return place * k.size(self.view.strides[axis + 1] * item), inside

        def walk(axis: int, number: Index, address: Value, inside: Value) -> None:
            if axis == len(self.corner):
                body(number, address, inside)
            elif axes is not None and axis >= axes:
                walk(axis + 1, number, address + step_in(axis, 0)[0], inside)
            else:
                taps = k.size(window.kernel[axis])

                def visit(tap: Index) -> None:
                    offset, fits = step_in(axis, tap)
                    walk(axis + 1, number * taps + tap, address + offset, inside & fits)

                k.repeat(taps, visit, unroll_below)

        walk(0, 0, self.image, k.value(True, "bool"))


@contextmanager
def positions(
    k: Kernel, step: Product | Pool, first: Index, count: Index
) -> Iterator[tuple[Value, Position]]:
    """Visit `count` output positions from row `first`."""
    with k.grid(k.sizes((step.input.shape[0], *step.window.output)), first, count) as (
        index,
        point,
    ):
        yield index, Position(k, step, point)


def filler(k: Kernel, dtype: str, value: float, count: int) -> Value:
    """The address of a pixel that stands in for those outside the input."""
    return k.data(("filler", dtype, value, count), lambda: np.full(count, value, dtype))


def finish_row(
    k: Kernel,
    step: Product | Pool,
    row: Index,
    column: Index,
    width: Index,
    sums: Value,
    slab: int = 1,
) -> None:
    """Run the epilogue on the sums for `width` columns of one output row.

    A width that is not a constant is `slab`, or what slabs leave over. `sums` is their address,
    or where `may_finish_held` a vector of up to four chunks.
    """
    view, value = step.store.view, step.store.value
    sources = strips(k, [value], [row, column], 1)
    sources |= {node: Strip(sums, node.dtype) for node in expressions(step) if node.op == "total"}
    groups = step.groups if isinstance(step, Product) else 1
    multiple = math.gcd(fixed(view.shape[1]) // groups, slab)
    own = Row(width, sources, [view_strip(k, view, [row, column], 1)], multiple, 0, (row, column))
    emit_row(k, [value], 1, own, step.store if step.store.tally else None)


def fetch_row(k: Kernel, step: Product | Pool, row: Index, column: Index, width: int) -> None:
    """Ask for the lines of whole tensors that `finish_row` will read and write."""
    loaded = (node.view for node in expressions(step) if node.op == "load" and node.view)
    for view in (step.store.view, *loaded):
        if view.buffer is not None and view.strides[0] != 0 and view.strides[1] == 1:
            start = k.element(view, [row, column])
            item = ITEM_SIZES[view.dtype]
            straddles = view.strides[0] * item % LINE != 0 and width * item >= LINE
            for offset in range(0, width * item + LINE * straddles, LINE):
                k.prefetch(start + offset)


def may_finish_held(step: Product | Pool) -> bool:
    """Whether the epilogue is short enough to be repeated for each vector of sums."""
    return len(expressions(step)) <= _LONGEST_REPEATED


def slab_columns(k: Kernel, columns: int, slab: int, first: Value) -> Index:
    """The width of the slab that starts at column `first`, as a constant where it is one."""
    even = columns <= slab or columns % slab == 0
    return min(columns, slab) if even else k.minimum(slab, columns - first)


def output_rows(step: Product | Pool) -> Dim:
    return step.store.view.shape[0]
