"""Rows of elements in memory, and walking them in chunks of 16 on every instruction set."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.program.views import ITEM_SIZES, View

CHUNK = 16

# The ways in which x86 interleaves two vectors of eight lanes: their lower parts, and their upper.
BY_32_BITS = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
BY_64_BITS = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
BY_HALVES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)


class Strip(NamedTuple):
    """Elements from `start`, `stride` elements apart. A range's start is its first number.

    A `roomy` strip lies in scratch memory that goes on to the end of its last chunk. A strip
    that is *held* in registers has the vector itself for a start.
    """

    start: Value
    dtype: str
    stride: Index = 1
    roomy: bool = False


class Matrix(NamedTuple):
    """Rows, or panels, that are `stride` bytes apart."""

    start: Value
    stride: Index

    def row(self, index: Index) -> Value:
        return self.start + index * self.stride

    def from_row(self, index: Index) -> "Matrix":
        return Matrix(self.row(index), self.stride)


def view_strip(k: Kernel, view: View, point: Sequence[Index], axis: int) -> Strip:
    """The row of `view` that starts at `point` and runs along `axis`."""
    return Strip(k.element(view, point), view.dtype, k.size(view.strides[axis]))


class Chunk:
    """Sixteen elements from `first`, or in a tail the first `count` of them, which `mask` marks."""

    def __init__(self, k: Kernel, first: Index, lanes: int, count: "Index | None" = None) -> None:
        self.k, self.first, self.lanes, self._count = k, first, lanes, count
        self.mask = None if count is None else self._lanes_below(count)
        # A tail of known length is a shorter vector: masked moves are slow, above all on AMD.
        self.short = count if isinstance(count, int) else None

    def _lanes_below(self, count: Index) -> Value:
        return self.k.vector(range(self.lanes), "int32") < self.k.value(count).to("int32")

    def address(self, strip: Strip) -> Value:
        """One address if the elements are adjacent, or else one a lane."""
        unit = ITEM_SIZES[strip.dtype] if strip.start.dtype == "ptr" else 1
        start = strip.start + self.first * strip.stride * unit
        if isinstance(strip.stride, int) and strip.stride == 1 and start.dtype == "ptr":
            return start
        return start + self.k.vector(range(self.lanes), "int64") * (strip.stride * unit)

    def load(self, strip: Strip) -> Value:
        if strip.start.lanes > 1:
            assert isinstance(self.first, int)
            zeros = self.k.value(0, strip.dtype, strip.start.lanes)
            return strip.start.shuffle(range(self.first, self.first + self.lanes), zeros)
        address = self.address(strip)
        if address.dtype != "ptr":
            return address
        if strip.roomy:
            return self.k.load(address, strip.dtype, self.lanes)
        return self.load_at(address, strip.dtype)

    def load_at(self, address: Value, dtype: str) -> Value:
        if self.short is None or address.lanes > 1:
            return self.k.load(address, dtype, self.lanes, self.mask)
        part = self.k.load(address, dtype, self.short).spread(max(2, self.short))
        padding = [part.lanes] * (self.lanes - self.short)
        return part.shuffle([*range(self.short), *padding], self.k.value(0, dtype, part.lanes))

    def store(self, strip: Strip, value: Value) -> None:
        address, value = self.address(strip), value.spread(self.lanes)
        if strip.roomy or self._count is None or address.lanes > 1:
            self.k.store(address, value, None if strip.roomy else self.mask)
        elif self.short is not None:
            self.k.store(address, value.shuffle(range(self.short)))
        elif ITEM_SIZES[strip.dtype] < 4:
            # Where LLVM can tell that one lane is left, AVX-512 stores it without narrowing it.
            hidden = f'call i64 asm "", "=r,0"({self._count}) nounwind memory(none)'
            self.k.store(address, value, self._lanes_below(self.k.emit(hidden, "int64")))
        else:
            self.k.store(address, value, self.mask)


def joined(parts: Sequence[Value]) -> Value:
    """Vectors of one length as one. Their number is made a power of two by repeating the last."""
    while len(parts) > 1:
        halves = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in halves]
    return parts[0]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of eight rows of eight lanes."""
    for distance, parts in ((1, BY_32_BITS), (2, BY_64_BITS)):
        firsts = [first for first in range(8) if not first & distance]
        rows = [rows[i].shuffle(part, rows[i + distance]) for i in firsts for part in parts]
    return [rows[i].shuffle(half, rows[i + 4]) for half in BY_HALVES for i in range(4)]


def sums_across(vectors: Sequence[Value], add: Callable[[Value, Value], Value]) -> Value:
    """A vector that starts with the sum of the eight 32-bit lanes of each of up to eight."""
    for parts in (BY_32_BITS, BY_64_BITS, BY_HALVES):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [add(*(a.shuffle(part, b) for part in parts)) for a, b in pairs]
    return vectors[0]


def for_chunks(
    k: Kernel,
    count: Index,
    body: Callable[[Chunk], None],
    widths: Sequence[int] = (CHUNK,),
    multiple: int = 1,
) -> None:
    """Cover `count` elements, a known `multiple`, with chunks of each of `widths` and a tail."""
    done: Index = 0
    for lanes in widths:
        is_whole = (count if isinstance(count, int) else multiple) % lanes == 0
        stop = count if is_whole else count - count % lanes
        if isinstance(stop, int) and isinstance(done, int) and stop - done <= lanes:
            for start in range(done, stop, lanes):
                body(Chunk(k, start, lanes))
        else:
            with k.loop(done, stop, lanes) as first:
                body(Chunk(k, first, lanes))
        if is_whole:
            return
        done = stop
    with k.when(k.value(count - done) > 0):
        body(Chunk(k, done, widths[-1], count - done))


def copy_row(k: Kernel, source: Strip, target: Strip, count: Index) -> None:
    for_chunks(k, count, lambda chunk: chunk.store(target, chunk.load(source)))
