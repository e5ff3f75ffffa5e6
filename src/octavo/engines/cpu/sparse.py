"""The kernel of a Product whose inputs are mostly 0, as they are late in a net of ReLUs.

Each input pixel's other values are listed once, with the places of their weights. A row then
takes its list four entries at a time, a *quad*, and interleaves those four rows of weights. AVX2
adds their products in 16 bits, which is exact if the quad's values total 256 at most, so there a
larger one is halved and listed twice. Any input gives the right sums; a dense one takes longer than
in `gemm.py`.

A task is a band of rows by a slab of 64 columns. It goes through the depth a *piece* at a time, so
that the piece's weights stay in L1.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Index, Value, Variable
from octavo.engines.cpu.gemm import schedule_bands
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Workshop
from octavo.engines.cpu.windows import finish_row, output_rows, positions, slab_columns
from octavo.program.dims import fixed, product, typical
from octavo.program.steps import Product
from octavo.program.views import ITEM_SIZES

_SLAB = 64
_QUAD, _LARGEST_TOTAL, _MOST_COPIES = 4, 256, 4
_BLOCK, _LONGEST_PIECE = 32, 512
_FEWEST_CHANNELS, _LONGEST_ROW = 128, 1 << 14
_BAND_ENTRIES, _MOST_ROWS = 1 << 18, 128
_MEMO_SLOTS = 512
# Listing a piece takes as long as its products with so many columns, had it so many more channels.
_LISTING_COLUMNS, _LISTING_START = 16, 128


def sparse_time(step: Product, isa: Isa) -> float:
    """As a share of the dense kernel's."""
    channels, columns = fixed(step.input.shape[-1]), fixed(step.store.view.shape[1])
    taps, strides = (typical(product(x)) for x in (step.window.kernel, step.window.stride))
    plain = (step.input.dtype, step.zero_point, step.groups, step.live) == ("uint8", 0, 1, None)
    wide = channels % _BLOCK == 0 and min(channels, columns) >= _FEWEST_CHANNELS
    if not (plain and wide and taps * channels <= _LONGEST_ROW and isa.sparse_density):
        return math.inf
    listing = (
        _LISTING_COLUMNS
        * (1 + _LISTING_START / min(channels, _LONGEST_PIECE))
        / columns
        / max(1, taps / max(1, strides))
    )
    return (step.density + listing) / isa.sparse_density


def sparse_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    return _Sparse(step, shop, index).k


def _pack(weight: np.ndarray, isa: Isa) -> np.ndarray:
    """[N, ...] to [slabs, depth, 64], in the order of columns that interleaving undoes."""
    order = np.arange(_SLAB).reshape(-1, 4, isa.lanes // 4, 4).swapaxes(1, 2)
    if isa.short_sums:
        order = np.arange(_SLAB).reshape(2, 2, 2, 2, 4).transpose(0, 3, 1, 4, 2)
    rows = np.pad(weight.reshape(len(weight), -1), [(0, -len(weight) % _SLAB), (0, 0)])
    return rows.reshape(-1, _SLAB, rows.shape[1])[:, order.ravel()].swapaxes(1, 2)


def _interleaved(a: Value, b: Value, dtype: str) -> list[Value]:
    """The lower halves of each 128 bits, and the upper ones, as x86 does it."""
    a, b = a.bits_as(dtype), b.bits_as(dtype)
    places = np.arange(2 * a.lanes).reshape(2, -1, 2, 8 // ITEM_SIZES[dtype])
    return [a.shuffle(half.ravel().tolist(), b) for half in places.transpose(2, 1, 3, 0)]


def _set_bits() -> np.ndarray:
    """For each byte, the places of its set bits, and then of the others."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
    return np.argsort(1 - bits, axis=1, kind="stable").astype(np.uint8)


class _Sparse:
    """`spans` has the start and the end of a list for each piece and row."""

    def __init__(self, step: Product, shop: Workshop, index: int) -> None:
        self.k = k = Kernel("sparse", shop, index)
        self.step = step
        self.channels, columns = fixed(step.input.shape[-1]), fixed(step.store.view.shape[1])
        self.depth = fixed(product(step.window.kernel)) * self.channels
        lengths = range(_LONGEST_PIECE, 0, -_BLOCK)
        self.piece = next(length for length in lengths if self.channels % length == 0)
        self.most, slabs = min(_MOST_ROWS, _BAND_ENTRIES // self.depth), -(-columns // _SLAB)
        k.schedule = functools.partial(schedule_bands, step, self.depth, self.most, slabs)
        room = (_MOST_COPIES if k.isa.short_sums else 1) * self.most * self.depth + _BLOCK
        self.spans = k.scratch(8 * self.most * (self.depth // self.piece))
        self.sums, self.memo = k.scratch(4 * _SLAB * self.most), k.scratch(16 * _MEMO_SLOTS)
        self.values, self.offsets = k.scratch(room), k.scratch(2 * room)

        band, slab = k.unravel(k.task, [0, slabs])
        first = band * k.span
        count = k.minimum(k.span, k.size(output_rows(step)) - first)
        with k.when(k.starts_group(slabs)):
            self.list_band(first, count)
        k.charge(Phase.PACK)
        weight = shop.constants[step.weight]
        weights = k.data((step.weight, "sparse"), lambda: _pack(weight, k.isa))
        self.multiply(weights + slab * (_SLAB * self.depth), count)
        k.charge(Phase.GEMM)
        width = slab_columns(k, columns, _SLAB, slab * _SLAB)
        with k.loop(0, count) as row:
            sums = self.sums + row * (4 * _SLAB)
            finish_row(k, step, first + row, slab * _SLAB, width, sums, _SLAB)
        k.charge(Phase.EPILOGUE)

    def span(self, piece: Index, row: Value) -> Value:
        return self.spans + 8 * (piece * self.most + row)

    def list_band(self, first: Value, count: Value) -> None:
        """Windows overlap, so a table by address remembers the pieces that have been listed."""
        k, used = self.k, self.k.variable(0)
        with k.loop(0, _MEMO_SLOTS) as slot:
            k.store(self.memo + 16 * slot, k.value(0))
        with positions(k, self.step, first, count) as (row, position):

            def list_tap(tap: Index, pixel: Value, inside: Value) -> None:
                with k.loop(0, self.channels // self.piece) as part:
                    source = pixel + part * self.piece
                    key = source.as_integer()
                    entry = self.memo + 16 * (key // self.piece % _MEMO_SLOTS)
                    with k.when(inside & k.load(entry, "int64").differs(key)):
                        k.store(entry, key)
                        k.store(entry + 8, used.get().to("int32"))
                        self.list_piece(source, used)
                        k.store(entry + 12, used.get().to("int32"))
                    target = self.span(tap * (self.channels // self.piece) + part, row)
                    k.store(target, k.select(inside, k.load(entry + 8, "int64"), 0))

            position.for_taps(list_tap)

    def list_piece(self, source: Value, used: Variable) -> None:
        k, start = self.k, used.get()
        with k.loop(0, self.piece, _BLOCK) as block:
            for values, channels, count in self.squeezed(source, block):
                k.store(self.values + used.get(), values)
                k.store(self.offsets + 2 * used.get(), channels * _SLAB)
                used.set(used.get() + count)
        k.store(self.values + used.get(), k.value(0, "uint8", _QUAD))
        k.store(self.offsets + 2 * used.get(), k.value(0, "int16", _QUAD))
        used.set(used.get() + _QUAD - 1 & -_QUAD)
        if k.isa.short_sums:
            self.halve_large_quads(start, used)

    def squeezed(self, source: Value, block: Value) -> Iterator[tuple[Value, Value, Value]]:
        """For each part of a block: its values that are not 0, their channels, and their count."""
        k, whole = self.k, self.k.load(source + block, "uint8", _BLOCK)
        flags = whole.differs(0)
        bits = k.emit(f"bitcast {flags} to i32", "int32")
        if k.isa.permutes_bytes:
            values, channels = (
                k.call(f"llvm.experimental.vector.compress.{x.suffix}", [x, flags, x], x.dtype)
                for x in (whole, k.vector(range(_BLOCK), "int16") + block.to("int16"))
            )
            yield values, channels, bits.intrinsic("ctpop").to("int64")
            return
        table = k.data(("set bits",), _set_bits)
        for eighth in range(0, _BLOCK, 8):
            byte = (bits >> eighth & 255).to("int64")
            places = k.load(table + 8 * byte, "uint8", 8)
            pair = k.load(source + block + eighth, "uint8", 8), places
            both = [x.shuffle([*range(8)] * 2) for x in pair]
            values = k.call("llvm.x86.ssse3.pshuf.b.128", both, "uint8").shuffle(range(8))
            yield values, places.to("int16") + (block + eighth).to("int16"), byte.intrinsic("ctpop")

    def halve_large_quads(self, start: Value, used: Variable) -> None:
        """A half is at most 128 a value, and a quarter 64, so no quad gets over four copies."""
        k, entry = self.k, self.k.variable(start)
        with k.repeat_while(lambda: entry.get() < used.get()):
            values = self.values + entry.get()

            def is_large() -> Value:
                word = k.load(values, "int32")
                pairs = (word & 0x00FF00FF) + (word >> 8 & 0x00FF00FF)
                return (pairs & 0xFFFF) + (pairs >> 16) > _LARGEST_TOTAL

            with k.repeat_while(is_large):
                whole = k.load(values, "uint8", _QUAD)
                k.store(values, whole - (whole >> 1))
                k.store(self.values + used.get(), whole >> 1)
                offsets = k.load(self.offsets + 2 * entry.get(), "int64")
                k.store(self.offsets + 2 * used.get(), offsets)
                used.set(used.get() + _QUAD)
            entry.set(entry.get() + _QUAD)

    def multiply(self, weights: Value, count: Value) -> None:
        k, size, lanes = self.k, _SLAB * self.piece, self.k.isa.lanes
        with k.loop(0, count * (4 * _SLAB), 4 * lanes) as offset:
            k.store(self.sums + offset, k.value(0, "int32", lanes))
        with k.loop(0, self.depth // self.piece) as piece:
            panel, fetched = weights + piece * size, k.variable(0)
            with k.loop(0, count) as row:
                start, stop = (
                    k.load(self.span(piece, row) + x, "int32").to("int64") for x in (0, 4)
                )
                places = [self.sums + row * (4 * _SLAB) + 4 * i for i in range(0, _SLAB, lanes)]
                sums = [k.variable(k.load(place, "int32", lanes)) for place in places]
                with k.loop(start, stop, _QUAD) as entry:
                    k.prefetch(panel + size + fetched.get())
                    fetched.set(fetched.get() + LINE)
                    self.add_quad(sums, panel, entry)
                for place, total in zip(places, sums, strict=True):
                    k.store(place, total.get())

    def add_quad(self, sums: list[Variable], panel: Value, entry: Value) -> None:
        k, totals, lanes = self.k, iter(sums), self.k.isa.lanes
        offsets = (k.load(self.offsets + 2 * (entry + i), "int16") for i in range(_QUAD))
        rows = [panel + offset.to("int64") for offset in offsets]
        quad = k.load(self.values + entry, "int32").spread(lanes)
        pairs = [k.load(self.values + entry + i, "int16").spread(16) for i in range(0, _QUAD, 2)]
        for start in range(0, _SLAB, 4 * lanes):
            a, b, c, d = (k.load(row + start, "int8", 4 * lanes) for row in rows)
            for both in zip(_interleaved(a, b, "int8"), _interleaved(c, d, "int8"), strict=True):
                if k.isa.short_sums:
                    first, second = map(dots.avx2_pair_sums, pairs, both)
                    shorts = first + second
                    even = dots.avx2_word_sums(shorts, k.value(1, "int32", 8))
                    for part, total in zip(
                        (even, shorts.bits_as("int32") >> 16), totals, strict=False
                    ):
                        total.set(total.get() + part)
                else:
                    for w, total in zip(_interleaved(*both, "int16"), totals, strict=False):
                        total.set(k.isa.bytes(total.get(), quad, w.bits_as("int32")))
