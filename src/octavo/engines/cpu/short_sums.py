"""When AVX2 may add products in 16 bits, and still be exact.

`vpmaddubsw` adds the products of a *pair* of neighbours and saturates; no uint8 input can make it
do so if `|w0 + w1| <= 128`. Over a block, one 16-bit lane adds a *group* of eight pairs. `vpaddw`
wraps, so only the lane's final value matters. Seeded with `-zero_point * sum(w)`, it ends as
`sum((a - zero_point) * w)`, which by Cauchy-Schwarz is at most the product of the two norms.
A lane goes on through a *run* of blocks, for as long as that product stays under 2^15.

The weights are measured at load, and the activations as they are read. A block that is too large by
itself is *loud*, and is added in 32 bits, which gives the same sums. So is its whole tile if most
blocks are loud, or if there are seeds. Weights that break the pair bound are widened to int16, and
so are their activations.
"""

from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Builder, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.runtime import address, native
from octavo.engines.cpu.strips import sums_across
from octavo.engines.cpu.tile_code import BLOCK, ROWS

_INT16_MAX = 32767
_MEASURED_RUN = 4  # Blocks. For each further one, its own largest norm is added.


class ShortSums:
    """`panels` are contiguous packed int8 weights: [panels, steps, columns] lanes of four bytes."""

    def __init__(self, panels: np.ndarray, zero_point: int) -> None:
        count, steps, columns = panels.shape
        self.zero_point, self.blocks = zero_point, 4 * steps // BLOCK
        self.note_bytes = (ROWS * BLOCK + 8) * self.blocks + 8
        self._sums = np.zeros((count, self.blocks + 2, 2 * columns), np.int16)
        largest = np.zeros((self.blocks + 1, _MEASURED_RUN, 16), np.int32)
        job = np.array([*map(address, (panels, self._sums, largest)), count, steps, columns])
        widest = np.zeros(1, np.int16)
        measure_groups()(address(job), address(widest))
        self.pairs_fit, self.square_norms = widest[0] <= 128, largest[:-1].max(2)

    def column_sums(self) -> np.ndarray:
        """[panels, columns]."""
        lanes = self._sums.sum(axis=1, dtype=np.int32)
        return lanes[:, ::2] + lanes[:, 1::2]

    def seeds(self, plain_from: Callable[[int], np.ndarray]) -> np.ndarray:
        totals = np.cumsum(self._sums[:, :-1], axis=1, dtype=np.int16) * np.int16(-self.zero_point)
        return np.hstack([plain_from(self.blocks * BLOCK), totals.view(np.int32)])

    def examine(self, k: Kernel, key: tuple, rows: Sequence[Value], notes: Value) -> Value:
        """Make the notes that the tile needs, and say whether it is to be used."""
        table, is_halved = (
            k.data((*key, "norms"), lambda: self.square_norms),
            self.zero_point != 128,
        )

        def fit(squares: Value, of_weights: Value) -> Value:
            peak = k.call("llvm.vector.reduce.umax.v16i16", [squares], "int16", 1)
            bound = (peak.to("int64") & 0xFFFF) * of_weights * (4 if is_halved else 1)
            return peak.differs(0xFFFF) & (bound <= _INT16_MAX**2)

        note, done = k.variable(notes + self.blocks * ROWS * BLOCK), k.variable(0)
        of_rows, of_weights = k.variable(k.value(0, "int16", 16)), k.variable(0)
        length, loud, passed = k.variable(0), k.variable(0), k.variable(k.value(True, "bool"))
        with k.repeat_until(lambda: done.get().equals(self.blocks) | ~passed.get()):
            block, so_far = done.get(), length.get()
            blocks = [k.load(row + block * BLOCK, "uint8", BLOCK) for row in rows]
            for number, x in enumerate(blocks):
                k.store(notes + (block * ROWS + number) * BLOCK, x)
            alone, measured = (
                k.load(table + 4 * (block * _MEASURED_RUN + before), "int32").to("int64")
                for before in (0, k.minimum(so_far, _MEASURED_RUN - 1))
            )
            own = self._square_norms(k, blocks, is_halved), alone, k.value(1)
            run = (
                of_rows.get().intrinsic("uadd.sat", own[0]),
                k.select(so_far < _MEASURED_RUN, measured, of_weights.get() + alone),
                so_far + 1,
            )
            fits = fit(*own[:2])
            goes_on = (fit(*run[:2]) & fits & so_far.differs(0)) | block.equals(0)
            for each, longer, anew in zip((of_rows, of_weights, length), run, own, strict=True):
                each.set(k.select(goes_on.spread(anew.lanes), longer, anew))
            note.set(note.get() + k.select(goes_on, 0, 8))
            stop = notes + (block + 1) * (ROWS * BLOCK)
            k.store(note.get(), k.select(fits, stop.as_integer(), 0))
            length.set(k.select(fits, length.get(), 0))
            loud.set(loud.get() + (~fits).to("int64"))
            done.set(block + 1)
            passed.set(
                fits if self.zero_point else 2 * loud.get() <= k.minimum(block + 2, self.blocks)
            )
        return passed.get()

    def _square_norms(self, k: Kernel, blocks: Sequence[Value], is_halved: bool) -> Value:
        """At least those of the groups in six blocks, as uint16 that saturate.

        A distance from the zero point must be 128 at most, or else be halved, rounding up.
        `vpmaddubsw` takes the square of 128 as negative: as uint16 too large, and so still safe.
        """
        squares = []
        for x in blocks:
            if is_halved:
                distance = k.maximum(x, self.zero_point) - k.minimum(x, self.zero_point)
                zeros = k.value(0, "uint8", BLOCK)
                distance = k.call("llvm.x86.avx2.pavg.b", [distance, zeros], "uint8")
            else:
                distance = k.call("llvm.abs.v32i8", [x ^ 128, k.value(False, "bool")], "uint8")
            squares.append(dots.avx2_pair_sums(distance, distance).bits_as("int32"))
        return sums_across(squares, _add_saturating).bits_as("int16")


@native
def measure_groups() -> Builder:
    """Finds each group's sum, the largest squared norms, and the largest sum of a pair.

    The norms are those of the runs that end in each block, by their length. A panel's sums start
    with a row of zeros. The steps after its last block count as one more.
    """
    k = Builder("measure_groups", "ptr", "ptr")
    job, result = k.parameters
    panels, sums, largest = (k.load(job + 8 * i, "ptr") for i in range(3))
    count, steps, columns = (k.load(job + 8 * i, "int64") for i in range(3, 6))
    widest, blocks = k.variable(k.value(0, "int16", 16)), steps // 8
    zeros = k.value(0, "int32", 16)
    with k.loop(0, count) as panel, k.loop(0, 4 * columns, 32) as offset:
        runs = [k.variable(zeros) for _ in range(_MEASURED_RUN)]
        with k.loop(0, blocks + 1) as block:
            total, square = k.variable(k.value(0, "int16", 16)), k.variable(zeros)
            with k.loop(8 * block, k.minimum(8 * block + 8, steps)) as step:
                pairs = k.load(panels + (panel * steps + step) * 4 * columns + offset, "int16", 16)
                low, high = pairs << 8 >> 8, pairs >> 8
                widest.set(k.maximum(widest.get(), k.maximum(low + high, 0 - low - high)))
                total.set(total.get() + low + high)
                square.set(square.get() + ((low * low + high * high).to("int32") & 0xFFFF))
            k.store(sums + (panel * (blocks + 2) + block + 1) * 4 * columns + offset, total.get())
            earlier = [zeros, *(run.get() for run in runs[:-1])]
            for length, (run, before) in enumerate(zip(runs, earlier, strict=True)):
                run.set(before + square.get())
                peak = largest + 64 * (block * _MEASURED_RUN + length)
                k.store(peak, k.maximum(k.load(peak, "int32", 16), run.get()))
    k.store(result, widest.get().fold(k.maximum))
    return k


def _add_saturating(a: Value, b: Value) -> Value:
    return a.bits_as("int16").intrinsic("uadd.sat", b.bits_as("int16")).bits_as("int32")
