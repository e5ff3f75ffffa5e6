"""The left operand of a Product as dense rows: one for each output position, tap after tap.

A Linear or a 1x1 convolution is read in place. Other rows are gathered into the thread's scratch
memory, a cache-sized band at a time, and so are the live rows of a Linear that has dead ones.
"""

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, round_up
from octavo.engines.cpu.strips import Chunk, Matrix, Strip, for_chunks
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.windows import Position, filler, output_rows, positions
from octavo.program.dims import fixed, product
from octavo.program.steps import Product
from octavo.program.views import ITEM_SIZES, View

FEWEST_ROWS = 8 * ROWS  # Fewer do not pay for reading the weights.
_MOST_ROWS = 32 * ROWS
_BAND_BYTES = 160 << 10


def most_rows(depth: int) -> int:
    return min(max(_BAND_BYTES // depth // ROWS * ROWS, FEWEST_ROWS), _MOST_ROWS)


class Band:
    """Band number `index`: `count` rows of `depth` bytes in `dtype`, in `matrix` after `gather`."""

    def __init__(
        self, k: Kernel, step: Product, dtype: str, depth: int, index: Value, group: Value
    ) -> None:
        self.k, self.step, self.dtype, self.depth = k, step, dtype, depth
        self.channels = fixed(step.input.shape[-1]) // step.groups
        self.skip = group * (self.channels * ITEM_SIZES[step.input.dtype])
        self.pixel = self.channels * ITEM_SIZES[dtype]
        self.used = fixed(product(step.window.kernel)) * self.pixel
        self.first, self.count = self._extent(index)
        self.in_place = (
            self._as_matrix() if (dtype, depth) == (step.input.dtype, self.used) else None
        )
        if self.in_place is None:
            stride = round_up(depth, LINE) | LINE  # Odd, to spread over cache sets.
            stride = depth if depth < LINE else stride
            self.matrix = Matrix(k.scratch(most_rows(depth) * stride), stride)
        else:
            start = k.element(self.in_place, [self.first]) + self.skip
            self.matrix = Matrix(start, k.size(self.in_place.strides[0] * ITEM_SIZES[dtype]))

    def _extent(self, index: Value) -> tuple[Value, Value]:
        k, first = self.k, index * self.k.span
        return first, k.minimum(k.span, k.size(output_rows(self.step)) - first)

    def _as_matrix(self) -> View | None:
        source, window = self.step.input, self.step.window
        if set(window.kernel + window.spread + window.stride) - {1} or any(window.padding):
            return None
        same = window.output == source.shape[1:-1]
        return source.reshape((output_rows(self.step), source.shape[-1])) if same else None

    def output_row(self, row: Value) -> Value:
        return self.first + row

    def gather(self) -> None:
        if self.in_place is not None:
            return
        k, step, window = self.k, self.step, self.step.window
        blank = filler(k, step.input.dtype, step.zero_point, self.channels)
        sizes, done = k.sizes((step.input.shape[0], *window.output)), k.variable(0)

        def copy_taps(index: Value, position: Position) -> None:
            row = self._start_row(index)

            def copy_tap(number: Index, address: Value, inside: Value) -> None:
                source = k.select(inside, address + self.skip, blank)
                self._copy(row + number * self.pixel, source, self.channels)

            position.for_taps(copy_tap)

        if not self._lines_are_dense():
            with positions(k, step, self.first, self.count) as (index, position):
                copy_taps(index, position)
            return
        with k.repeat_while(lambda: done.get() < self.count):
            index = done.get()
            position = Position(k, step, k.unravel(self.first + index, sizes))
            inside = position.is_inside()
            run = k.select(inside, k.minimum(position.inner_run(), self.count - index), 1)
            with k.when(inside):
                self._copy_lines(index, run, position)
            with k.when(~inside):
                copy_taps(index, position)
            done.set(index + run)

    def _copy_lines(self, first: Value, count: Value, position: Position) -> None:
        """For `count` neighbours that lie inside the input."""
        k, window, view = self.k, self.step.window, self.step.input
        taps = fixed(window.kernel[-1])
        slide = k.size(view.strides[-2] * window.stride[-1] * ITEM_SIZES[view.dtype])
        with k.loop(0, count) as index:
            row = self._start_row(first + index)

            def copy_line(number: Index, address: Value, _: Value) -> None:
                source = address + (self.skip + index * slide)
                self._copy(row + number * (taps * self.pixel), source, taps * self.channels)

            position.for_taps(
                copy_line, len(window.kernel) - 1, 12 if taps * self.pixel <= LINE else 2
            )

    def _start_row(self, index: Value) -> Value:
        """The row's address. What the taps leave of its last step is filled with the zero point."""
        row, lanes = self.matrix.row(index), 4 // ITEM_SIZES[self.dtype]
        if self.used < self.depth:
            self.k.store(
                row + (self.depth - 4), self.k.value(self.step.zero_point, self.dtype, lanes)
            )
        return row

    def _copy(self, target: Value, source: Value, count: int) -> None:
        held = self.step.input.dtype
        if held == self.dtype:
            self.k.copy(target, source, count * ITEM_SIZES[held])
            return

        def widen(chunk: Chunk) -> None:
            chunk.store(Strip(target, self.dtype), chunk.load(Strip(source, held)).to(self.dtype))

        for_chunks(self.k, count, widen)

    def _lines_are_dense(self) -> bool:
        """Whether the taps along the last axis are adjacent in memory, and make one copy."""
        window, view = self.step.window, self.step.input
        if not window.kernel or set(window.spread) != {1}:
            return False
        return view.strides[-2] * window.dilation[-1] == self.channels


class LiveBand(Band):
    """A share of the live rows. Whatever the counts hold, each row taken is one of the input's."""

    def _extent(self, index: Value) -> tuple[Value, Value]:
        k = self.k
        self.last = k.value(k.size(output_rows(self.step) - 1))
        self.rows = k.scratch(8 * _MOST_ROWS)
        total, bands = self._live_through(self.last), self.last // k.span + 1
        share = (total + bands - 1) // bands
        span = k.minimum(k.span, k.maximum(share, FEWEST_ROWS))
        return index * span, k.minimum(span, total - index * span)

    def _as_matrix(self) -> None:
        return None

    def _live_through(self, row: Value) -> Value:
        assert self.step.live is not None
        return self.k.load(self.k.element(self.step.live, [row]), "int32").to("int64")

    def output_row(self, row: Value) -> Value:
        return self.k.load(self.rows + 8 * row, "int64")

    def gather(self) -> None:
        k = self.k
        low, high = k.variable(0), k.variable(self.last)
        with k.repeat_while(lambda: low.get() < high.get()):
            middle = (low.get() + high.get()) // 2
            later = self._live_through(middle) <= self.first
            low.set(k.select(later, middle + 1, low.get()))
            high.set(k.select(later, high.get(), middle))
        with k.loop(0, self.count) as index:

            def is_behind() -> Value:
                return (self._live_through(low.get()) <= self.first + index) & (
                    low.get() < self.last
                )

            with k.repeat_while(is_behind):
                low.set(low.get() + 1)
            k.store(self.rows + 8 * index, low.get())
            source = k.element(self.step.input, [low.get()]) + self.skip
            self._copy(self._start_row(index), source, self.channels)
