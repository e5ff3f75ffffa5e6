"""Rows of elements in memory, and walking them in chunks of 16 on every instruction set."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.program.views import ITEM_SIZES, View

CHUNK = 16


class Strip(NamedTuple):
    """Elements from `start`, `stride` elements apart. A range's start is its first number."""

    start: Value
    dtype: str
    stride: Index = 1


def view_strip(k: Kernel, view: View, point: Sequence[Index], axis: int) -> Strip:
    """The row of `view` that starts at `point` and runs along `axis`."""
    return Strip(k.element(view, point), view.dtype, k.size(view.strides[axis]))


class Chunk:
    """Sixteen elements from `first`, or in a tail the first `count` of them, which `mask` marks."""

    def __init__(self, k: Kernel, first: Index, lanes: int, count: "Index | None" = None) -> None:
        self.k, self.first, self.lanes = k, first, lanes
        self.mask = (
            None if count is None else k.vector(range(lanes), "int32") < k.value(count).to("int32")
        )
        # A tail of known length is a shorter vector: masked moves are slow, above all on AMD.
        self.short = count if isinstance(count, int) else None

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
        if self.short is None or address.lanes > 1:
            return self.k.load(address, strip.dtype, self.lanes, self.mask)
        part = self.k.load(address, strip.dtype, self.short).spread(max(2, self.short))
        padding = [part.lanes] * (self.lanes - self.short)
        return part.shuffle(
            [*range(self.short), *padding], self.k.value(0, strip.dtype, part.lanes)
        )

    def store(self, strip: Strip, value: Value) -> None:
        address, value = self.address(strip), value.spread(self.lanes)
        if self.short is None or address.lanes > 1:
            self.k.store(address, value, self.mask)
        else:
            self.k.store(address, value.shuffle(range(self.short)))


def for_chunks(
    k: Kernel, count: Index, whole: bool, body: Callable[[Chunk], None], lanes: int = CHUNK
) -> None:
    full = count if whole else count - count % lanes
    if not (isinstance(full, int) and full == 0):
        with k.loop(0, full, lanes) as first:
            body(Chunk(k, first, lanes))
    if not (whole or (isinstance(count, int) and count == full)):
        with k.when(k.value(count - full) > 0):
            body(Chunk(k, full, lanes, count - full))


def copy_row(k: Kernel, source: Strip, target: Strip, count: Index) -> None:
    for_chunks(k, count, False, lambda chunk: chunk.store(target, chunk.load(source)))
