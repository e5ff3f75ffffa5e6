"""The left operand of a Product as dense rows: one for each output position, tap after tap.

A Linear or a 1x1 convolution is read in place. Other rows are gathered, a cache-sized band at a
time, into the thread's scratch memory.
"""

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, round_up
from octavo.engines.cpu.windows import filler, output_rows, positions
from octavo.program.dims import product
from octavo.program.steps import Product
from octavo.program.views import ITEM_SIZES, View


class Patches:
    """Rows of `depth` bytes, `stride` apart. Past the last tap they hold the zero point."""

    def __init__(self, k: Kernel, step: Product, depth: int, most_rows: int) -> None:
        self.k, self.step, self.depth = k, step, depth
        self.item = ITEM_SIZES[step.input.dtype]
        self.channels = int(step.input.shape[-1]) // step.groups  # type: ignore[arg-type]
        self.pixel = self.channels * self.item
        self.used = int(product(step.window.kernel)) * self.pixel  # type: ignore[arg-type]
        self.in_place = self._as_matrix() if self.used == depth else None
        if self.in_place is None:
            self.stride: Index = round_up(depth, LINE) | LINE  # Odd, to spread over cache sets.
            self.band = k.scratch(most_rows * self.stride)  # type: ignore[arg-type]
        else:
            self.stride = k.size(self.in_place.strides[0] * self.item)

    def _as_matrix(self) -> View | None:
        source, window = self.step.input, self.step.window
        if set(window.kernel + window.spread) - {1} or any(window.padding):
            return None
        if set(window.stride) - {1} or window.output != source.shape[1:-1]:
            return None
        return source.reshape((output_rows(self.step), source.shape[-1]))

    def start(self, first: Value, group: Value) -> Value:
        """Where the band that begins at row `first` is, once it has been gathered."""
        if self.in_place is None:
            return self.band
        return self.k.element(self.in_place, [first]) + group * self.pixel

    def gather(self, first: Value, count: Value, group: Value) -> None:
        if self.in_place is not None:
            return
        k, step, window = self.k, self.step, self.step.window
        blank = filler(k, step.input.dtype, step.zero_point, max(self.channels, LINE))
        with positions(k, step, first, count) as (index, position):
            row = self.band + index * self.stride
            if self.used < self.depth:  # A whole vector is quickest; the taps overwrite its start.
                k.copy(row + (self.depth - 32), blank, 32)

            def copy_tap(number: Index, address: Value, inside: Value) -> None:
                source = k.select(inside, address + group * self.pixel, blank)
                k.copy(row + number * self.pixel, source, self.pixel)

            if not self._lines_are_dense():
                position.for_taps(copy_tap)
                return
            line = int(window.kernel[-1]) * self.pixel  # type: ignore[arg-type]

            def copy_line(number: Index, address: Value, _: Value) -> None:
                k.copy(row + number * line, address, line)

            inside = position.is_inside()
            with k.when(inside):
                position.for_taps(copy_line, len(window.kernel) - 1, 12 if line <= LINE else 2)
            with k.when(~inside):
                position.for_taps(copy_tap)

    def _lines_are_dense(self) -> bool:
        """Whether the taps along the last axis are adjacent in memory, and make one copy."""
        window, view = self.step.window, self.step.input
        if not window.kernel or set(window.spread) != {1}:
            return False
        return view.strides[-2] * window.dilation[-1] == self.channels
