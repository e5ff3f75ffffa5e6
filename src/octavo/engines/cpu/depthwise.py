"""The kernel of a depthwise convolution.

Neighbouring outputs are made together, so that a pixel is loaded and widened once for all of them.
In integers two taps share a 32-bit lane, and one dot-product step takes both. Where bytes can be
permuted freely, up to four do.
"""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.channelwise import Combine, Tap, slide
from octavo.engines.cpu.kernel import Kernel, Workshop
from octavo.engines.cpu.strips import CHUNK, Chunk, joined
from octavo.program.dims import fixed, product
from octavo.program.steps import Product

_TOGETHER = 4
_MOST_UNROLLED_TAPS = 49


def depthwise_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    k = Kernel("depthwise", shop, index)
    taps, weight = _Taps(step), shop.constants[step.weight].reshape(step.groups, -1)
    weight = np.pad(weight, [(0, -step.groups % CHUNK), (0, 0)])
    if step.input.dtype == "float32":
        widths = [max(8, k.isa.lanes)]  # Each tap's weights then take one register.
        return slide(k, step, 0, _weigh_floats(k, step, weight, taps), taps.together, widths)
    if step.input.dtype == "uint8" and k.isa.permutes_bytes and taps.unroll_below:
        k.name, combine = "depthwise_bytes", _weigh_bytes(k, step, weight, taps)
        return slide(k, step, step.zero_point, combine, taps.together, (2 * CHUNK, CHUNK))
    return slide(k, step, step.zero_point, _weigh_integers(k, step, weight, taps), taps.together)


class _Taps:
    """Where the taps of `together` neighbours lie in the widened window."""

    def __init__(self, step: Product) -> None:
        window = step.window
        self.count = fixed(product(window.kernel))
        self.unroll_below = _MOST_UNROLLED_TAPS + 1 if self.count <= _MOST_UNROLLED_TAPS else 0
        is_dense = window.dilation[-1:] == window.spread[-1:] == (1,)
        overlaps = is_dense and window.stride[-1] in range(1, fixed(window.kernel[-1]))
        self.together = _TOGETHER if overlaps and self.unroll_below else 1
        self.width, self.stride = (
            map(fixed, (window.kernel[-1], window.stride[-1])) if overlaps else (1, 0)
        )

    def place(self, tap: Index, neighbour: int) -> Index:
        if self.together == 1:
            return tap
        lines_before = tap // self.width * (self.together - 1)
        return tap + (lines_before + neighbour) * self.stride

    def pairs(self) -> list[tuple[int, int]]:
        """Taps above one another make a pair that the neighbours need too, as do a last line's.

        A lone tap is paired with the one before it again.
        """
        if self.together == 1:
            upper, rest = [], range(self.count)
        else:
            lines = np.arange(self.count).reshape(-1, self.width).tolist()
            stacked = zip(lines[::2], lines[1::2], strict=False)
            upper = [pair for both in stacked for pair in zip(*both, strict=True)]
            rest = range(2 * len(upper), self.count)
        lone = [(max(0, self.count - 2), self.count - 1)] * (len(rest) % 2)
        return [*upper, *zip(rest[::2], rest[1::2], strict=False), *lone]

    def quads(self) -> list[list[int]]:
        """Up to four taps above one another, which the neighbours need too, or else in a line."""
        columns = self.width if self.together > 1 and self.count >= 3 * self.width else 1
        lines = np.arange(self.count).reshape(-1, columns)
        parts = np.array_split(lines, -(-len(lines) // 4))
        return [quad for part in parts for quad in part.T.tolist()]


def _weigh_floats(k: Kernel, step: Product, weight: np.ndarray, taps: _Taps) -> Combine:
    channels = len(weight)
    table = k.data((step.weight, "depthwise floats"), lambda: weight.T.astype(np.float32))

    def combine(tap: Tap, chunk: Chunk) -> list[Value]:
        running = [k.variable(k.value(0, "float32", chunk.lanes)) for _ in range(taps.together)]
        pixel = functools.cache(tap) if taps.unroll_below else tap

        def add(number: Index) -> None:
            w = k.load(table + 4 * (number * channels + chunk.first), "float32", chunk.lanes)
            for neighbour, total in enumerate(running):
                total.set(pixel(taps.place(number, neighbour)).intrinsic("fma", w, total.get()))

        k.repeat(taps.count, add, taps.unroll_below)
        return [total.get() for total in running]

    return combine


def _weigh_bytes(k: Kernel, step: Product, weight: np.ndarray, taps: _Taps) -> Combine:
    quads = taps.quads()

    def pack() -> np.ndarray:
        rows = [np.pad(weight[:, quad], [(0, 0), (0, 4 - len(quad))]) for quad in quads]
        return _with_starts(np.hstack(rows), weight, step.zero_point)

    table = k.data((step.weight, "depthwise bytes", step.zero_point, taps.together), pack)

    def combine(tap: Tap, chunk: Chunk) -> Iterable[Value]:
        parts = range(0, chunk.lanes, CHUNK)
        starts = [table + 4 * (chunk.first + part) * (len(quads) + 1) for part in parts]
        *rows, seeds = (
            [k.load(start + 4 * row * CHUNK, "int32", CHUNK) for start in starts]
            for row in range(len(quads) + 1)
        )

        @functools.cache
        def interleaved(*places: Index) -> list[Value]:
            pixels, lines = joined([*map(tap, places)]), np.arange(4) % len(places) * chunk.lanes
            orders = (np.add.outer(np.arange(part, part + CHUNK), lines).ravel() for part in parts)
            return [pixels.shuffle(order.tolist()).bits_as("int32") for order in orders]

        def total(neighbour: int) -> Value:
            sums = seeds
            for quad, row in zip(quads, rows, strict=True):
                pixels = interleaved(*(taps.place(x, neighbour) for x in quad))
                sums = [*map(k.isa.bytes, sums, pixels, row)]
            return joined(sums)

        return map(total, range(taps.together))

    return combine


def _with_starts(lanes: np.ndarray, weight: np.ndarray, zero_point: int) -> np.ndarray:
    """For each chunk of channels, their 32-bit `lanes` and then the sums' starting values."""
    starts = -zero_point * weight.sum(1, np.int32, keepdims=True)
    rows = np.hstack([np.ascontiguousarray(lanes).view(np.int32), starts])
    return rows.reshape(-1, CHUNK, rows.shape[1]).swapaxes(1, 2)


def _weigh_integers(k: Kernel, step: Product, weight: np.ndarray, taps: _Taps) -> Combine:
    pairs, lanes = taps.pairs(), k.isa.lanes
    parts = range(0, CHUNK, lanes)

    def pack() -> np.ndarray:
        words = weight.astype(np.int16)[:, [*itertools.chain(*pairs)]]
        if taps.count % 2:
            words[:, -2] = 0
        return _with_starts(words, weight, step.zero_point)

    table = k.data((step.weight, "depthwise", step.zero_point, taps.together), pack)
    # x86 interleaves within 128 bits, so channels are loaded in the order that this undoes.
    order, widen = [*range(CHUNK)], lambda pixel: pixel.to("int16")
    if k.isa.is_avx2 and step.input.dtype == "uint8":
        order = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]
        # Read from memory, since LLVM would turn a shuffle that it can see into two.
        recipe = k.data(("widening",), lambda: np.array(order, np.uint16) | 0x8000)
        with k.at_entry():
            places = k.load(recipe, "uint8", 2 * CHUNK)

        def widen(pixel: Value) -> Value:
            twice = pixel.shuffle([*range(CHUNK)] * 2)
            return k.call("llvm.x86.avx2.pshuf.b", [twice, places], "uint8").bits_as("int16")

    def combine(tap: Tap, chunk: Chunk) -> Iterable[Value]:
        def entry(row: Index) -> list[Value]:
            start = table + 4 * (chunk.first * (len(pairs) + 1) + row * CHUNK)
            return [k.load(start + 4 * part, "int32", lanes) for part in parts]

        @functools.cache
        def words(place: Index) -> Value:
            return widen(tap(place))

        @functools.cache
        def interleaved(first: Index, second: Index) -> list[Value]:
            a, b = words(first), words(second)
            both = [order.index(c) + side for c in range(CHUNK) for side in (0, CHUNK)]
            return [a.shuffle(both[2 * x : 2 * (x + lanes)], b).bits_as("int32") for x in parts]

        def total(neighbour: int) -> Value:
            zeros = [k.value(0, "int32", lanes)] * len(parts)
            running = [*map(k.variable, entry(len(pairs)) if step.zero_point else zeros)]

            def add(row: Index, first: Index, second: Index) -> None:
                pixels = interleaved(*(taps.place(x, neighbour) for x in (first, second)))
                if not (step.zero_point or looped or row) and isinstance(k.isa.words, dots.TwoPart):
                    for part, a, w in zip(running, pixels, entry(row), strict=True):
                        part.set(k.isa.words.multiply(a, w))
                else:
                    dots.add_to_each(k.isa.words, running, pixels, entry(row))

            looped = 0 if taps.unroll_below else taps.count // 2
            k.repeat(looped, lambda row: add(row, 2 * row, 2 * row + 1))
            for row, pair in enumerate(pairs[looped:], looped):
                add(row, *pair)
            return joined([part.get() for part in running])

        return map(total, range(taps.together))  # Each is stored before the next is made.

    return combine
