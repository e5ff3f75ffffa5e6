"""When AVX2 may add products in 16 bits, and still be exact.

`vpmaddubsw` adds the products of a *pair* of neighbours and saturates; no uint8 input can make it
do so if `|w0 + w1| <= 128`. Over a block, one 16-bit lane adds a *group* of eight pairs. `vpaddw`
wraps, so only the lane's final value matters. Seeded with `-zero_point * sum(w)`, it gains
`sum((a - zero_point) * w)`, which by Cauchy-Schwarz is at most the product of the two norms.
A *run* of blocks is added before it is widened, for as long as those products total under 2^15.

The weights are measured at load, and the activations as they are read. A tile in which a single
block is too large takes the 32-bit kernel, which gives the same sums. Weights that break the pair
bound are widened to int16, and so are their activations.
"""

from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.strips import BY_32_BITS, BY_64_BITS, BY_HALVES
from octavo.engines.cpu.tiles import BLOCK, ROWS

_INT16_MAX = 32767
_GROUP = 16
_ROUNDING_ROOM = 1 + 2.0**-20


class ShortSums:
    """`panels` are packed int8 weights: [panels, steps, columns] lanes of four bytes."""

    def __init__(self, panels: np.ndarray, zero_point: int) -> None:
        count, steps, columns = panels.shape
        self.zero_point, self.blocks = zero_point, 4 * steps // BLOCK
        self.note_bytes = 4 * self.blocks
        self._sums = np.zeros((count, self.blocks + 1, 2 * columns), np.int16)
        widest, largest = 0, np.zeros(self.blocks, np.int32)
        at_once = 1 + (1 << 15) // (steps * columns)  # Pieces that stay in cache.
        for start in range(0, count, at_once):
            pairs = panels[start : start + at_once].view(np.int16)
            low, high = (pairs << 8) >> 8, pairs >> 8
            both, squares = low + high, (low * low + high * high).view(np.uint16)
            widest = max(widest, both.max(), -both.min())
            in_groups = len(pairs), self.blocks, BLOCK // 4, 2 * columns
            both, squares = (
                x[:, : self.blocks * BLOCK // 4].reshape(in_groups) for x in (both, squares)
            )
            if zero_point:
                both.sum(axis=2, dtype=np.int16, out=self._sums[start : start + at_once, 1:])
            np.maximum(largest, squares.sum(axis=2, dtype=np.int32).max(axis=(0, 2)), out=largest)
        self.pairs_fit = widest <= 128
        self.norms = (np.sqrt(largest) * _ROUNDING_ROOM).astype(np.float32)

    def seeds(self, plain_from: Callable[[int], np.ndarray]) -> np.ndarray:
        totals = np.cumsum(self._sums, axis=1, dtype=np.int16) * np.int16(-self.zero_point)
        del self._sums
        return np.hstack([plain_from(self.blocks * BLOCK), totals.view(np.int32)])

    def examine(self, k: Kernel, key: tuple, rows: Sequence[Value], notes: Value) -> Value:
        """Note where each run ends, and say whether every block fits."""
        norms = k.data((*key, "norms"), lambda: self.norms)
        note, spent, done = k.variable(notes), k.variable(0), k.variable(0)
        with k.repeat_until(lambda: done.get().equals(self.blocks) | (spent.get() > _INT16_MAX)):
            block = done.get()
            norm = self._largest_norm(k, [row + block * BLOCK for row in rows])
            bound = norm * k.load(norms + 4 * block, "float32")
            cost = k.emit(f"fptosi {bound} to i64", "int64")  # The sum is whole, so round down.
            is_full = (spent.get() + cost > _INT16_MAX) & (block > 0)
            note.set(note.get() + 4 * is_full.to("int64"))
            spent.set(k.select(is_full, cost, spent.get() + cost))
            done.set(block + 1)
            k.store(note.get(), ((block + 1) * BLOCK).to("int32"))
        return spent.get() <= _INT16_MAX

    def _largest_norm(self, k: Kernel, blocks: Sequence[Value]) -> Value:
        """At least that of any group in the six blocks. Squares are added in saturating uint16.

        Distances from any zero point but 128 are halved and rounded up first. That leaves 128 at
        most, whose square `vpmaddubsw` takes as negative: as uint16, too large and so still safe.
        """
        squares, is_halved = [], self.zero_point != 128
        for block in blocks:
            x = k.load(block, "uint8", BLOCK)
            if is_halved:
                distance = k.maximum(x, self.zero_point) - k.minimum(x, self.zero_point)
                zeros = k.value(0, "uint8", BLOCK)
                distance = k.call("llvm.x86.avx2.pavg.b", [distance, zeros], "uint8")
            else:
                distance = k.call("llvm.abs.v32i8", [x ^ 128, k.value(False, "bool")], "uint8")
            squares.append(dots.avx2_pair_sums(distance, distance))
        a, b, c = (_add_across(squares[i], squares[i + 1], BY_32_BITS) for i in range(0, ROWS, 2))
        totals = _add_across(
            _add_across(a, b, BY_64_BITS), _add_across(c, c, BY_64_BITS), BY_HALVES
        )
        peak = k.call("llvm.vector.reduce.umax.v16i16", [totals], "int16", 1).to("int32") & 0xFFFF
        square = k.select(peak.equals(0xFFFF), _GROUP * 128**2, peak) * (4 if is_halved else 1)
        return square.to("float32").intrinsic("sqrt")


def _add_across(a: Value, b: Value, lanes: Sequence[Sequence[int]]) -> Value:
    """Halve the partial sums of two vectors, and leave the results in one."""
    low, high = (a.bits_as("int32").shuffle(x, b.bits_as("int32")).bits_as("int16") for x in lanes)
    return low.intrinsic("uadd.sat", high)
