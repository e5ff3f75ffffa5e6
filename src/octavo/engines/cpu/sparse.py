"""The kernel of a Product whose inputs are mostly 0, as they are late in a net of ReLUs.

Each input pixel's other values are listed once, with the places of their weights. A row then
takes its list four entries at a time, a *quad*, interleaves those four rows of weights, and adds
the products in 16 bits. That is exact if the quad's values total 256 at most, so a larger one is
halved and listed twice. Any input gives the right sums; a dense one takes longer than in `gemm.py`.

A task is a band of rows by a slab of 64 columns. It goes through the depth a *piece* at a time, so
that the piece's weights stay in L1.
"""

import functools
import math

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Index, Value, Variable
from octavo.engines.cpu.gemm import schedule_bands
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Workshop
from octavo.engines.cpu.windows import finish_row, output_rows, positions, slab_columns
from octavo.program.dims import fixed, product, typical
from octavo.program.steps import Product

_SLAB = 64
_QUAD, _LARGEST_TOTAL, _MOST_COPIES = 4, 256, 4
_BLOCK, _LONGEST_PIECE = 32, 512
_FEWEST_CHANNELS, _LONGEST_ROW = 128, 1 << 14
_BAND_ENTRIES, _MOST_ROWS = 1 << 18, 128
_MEMO_SLOTS = 512
# Listing a piece takes as long as its products with so many columns, had it so many more channels.
_LISTING_COLUMNS, _LISTING_START = 16, 128

# The column that each byte of a row of weights must hold, for the sums to come out in order.
_ORDER = np.arange(_SLAB).reshape(2, 2, 2, 2, 4).transpose(0, 3, 1, 4, 2).ravel()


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


def _pack(weight: np.ndarray) -> np.ndarray:
    """[N, ...] to [slabs, depth, 64]."""
    rows = np.pad(weight.reshape(len(weight), -1), [(0, -len(weight) % _SLAB), (0, 0)])
    return rows.reshape(-1, _SLAB, rows.shape[1])[:, _ORDER].swapaxes(1, 2)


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
        room = _MOST_COPIES * self.most * self.depth + _BLOCK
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
        weights = k.data((step.weight, "sparse"), lambda: _pack(weight))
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
        table = k.data(("set bits",), _set_bits)
        with k.loop(0, self.piece, _BLOCK) as block:
            flags = k.load(source + block, "uint8", _BLOCK).differs(0)
            bits = k.emit(f"bitcast {flags} to i32", "int32")
            for eighth in range(0, _BLOCK, 8):
                byte = (bits >> eighth & 255).to("int64")
                places = k.load(table + 8 * byte, "uint8", 8)
                pair = k.load(source + block + eighth, "uint8", 8), places
                both = [x.shuffle([*range(8)] * 2) for x in pair]
                values = k.call("llvm.x86.ssse3.pshuf.b.128", both, "uint8")
                k.store(self.values + used.get(), values.shuffle(range(8)))
                channels = places.to("int16") + (block + eighth).to("int16")
                k.store(self.offsets + 2 * used.get(), channels * _SLAB)
                used.set(used.get() + byte.intrinsic("ctpop"))
        k.store(self.values + used.get(), k.value(0, "uint8", _QUAD))
        k.store(self.offsets + 2 * used.get(), k.value(0, "int16", _QUAD))
        used.set(used.get() + _QUAD - 1 & -_QUAD)
        self.halve_large_quads(start, used)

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
        k, size = self.k, _SLAB * self.piece
        with k.loop(0, count * (4 * _SLAB), 4 * 8) as offset:
            k.store(self.sums + offset, k.value(0, "int32", 8))
        with k.loop(0, self.depth // self.piece) as piece:
            panel, fetched = weights + piece * size, k.variable(0)
            with k.loop(0, count) as row:
                start, stop = (
                    k.load(self.span(piece, row) + x, "int32").to("int64") for x in (0, 4)
                )
                places = [self.sums + row * (4 * _SLAB) + 32 * i for i in range(_SLAB // 8)]
                sums = [k.variable(k.load(place, "int32", 8)) for place in places]
                with k.loop(start, stop, _QUAD) as entry:
                    k.prefetch(panel + size + fetched.get())
                    fetched.set(fetched.get() + LINE)
                    self.add_quad(sums, panel, entry)
                for place, total in zip(places, sums, strict=True):
                    k.store(place, total.get())

    def add_quad(self, sums: list[Variable], panel: Value, entry: Value) -> None:
        k, totals = self.k, iter(sums)
        offsets = (k.load(self.offsets + 2 * (entry + i), "int16") for i in range(_QUAD))
        rows = [panel + offset.to("int64") for offset in offsets]
        pairs = [k.load(self.values + entry + i, "int16").spread(16) for i in range(0, _QUAD, 2)]
        for start in range(0, _SLAB, 32):
            weights = [k.load(row + start, "int8", 32) for row in rows]
            for half in (0, 8):
                mixed = [
                    at + half + i + side for at in (0, 16) for i in range(8) for side in (0, 32)
                ]
                first, second = (
                    dots.avx2_pair_sums(pair, weights[i].shuffle(mixed, weights[i + 1]))
                    for pair, i in zip(pairs, (0, 2), strict=True)
                )
                shorts = first + second
                even = dots.avx2_word_sums(shorts, k.value(1, "int32", 8))
                for part in (even, shorts.bits_as("int32") >> 16):
                    total = next(totals)
                    total.set(total.get() + part)
