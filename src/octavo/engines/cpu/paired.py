"""Two products for one multiplication, on CPUs with pipes that add but cannot multiply.

`(a0 + w1) * (a1 + w0)` is `a0 * w0 + a1 * w1`, plus `a0 * a1`, which belongs to the row, and
`w0 * w1`, which belongs to the column. Those *own terms* are found once, and start the sums.

It is exact while each `a + w` fits its dtype. For bytes that takes seven bits on both sides. The
weights are checked at load. The activations are clipped to 128 levels as they are read, and what
that takes from the few *outliers* is added afterwards. A tile with many takes the usual kernel.
"""

from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.strips import Matrix, sums_across
from octavo.engines.cpu.tile_code import BLOCK, PAIRED_STEPS, ROWS, STEPS
from octavo.engines.cpu.tiles import Tile

_REACH = 64
_FIRSTS, _SECONDS = (list(steps) for steps in zip(*PAIRED_STEPS, strict=True))
_OUTLIERS_PER_BLOCK, _MORE_OUTLIERS = 3, 8  # Five a block would undo the gain.
TERM_BYTES = 32  # The own terms of a tile's rows.


def suits_pairing(weight: np.ndarray) -> bool:
    return bool(weight.min() >= -_REACH and weight.max() < _REACH)


def column_terms(panels: np.ndarray, dtype: str, levels: tuple[int, int] = (0, 0)) -> np.ndarray:
    """[panels, 1, columns], of [panels, steps, columns] lanes that hold weights in `dtype`.

    The first and the second activation of a pair are taken as `levels` lower than they are.
    """
    count, steps, columns = panels.shape
    blocks, terms = steps // STEPS, np.empty((count, 1, columns), np.int32)
    wider = {"int8": np.int16, "int16": np.int32}[dtype]
    for panel, own in zip(panels[:, : blocks * STEPS], terms, strict=True):
        weights = panel.view(dtype).reshape(blocks, STEPS, -1)
        first, second = (weights[:, steps].astype(wider) for steps in (_FIRSTS, _SECONDS))
        products = first * (second - levels[0]) - levels[1] * second
        own[:] = products.sum((0, 1), dtype=np.int32).reshape(columns, -1).sum(1, dtype=np.int32)
    return terms


class RowTerms:
    """Adds up the own terms of six rows, block by block."""

    def __init__(self, k: Kernel, step: dots.Step) -> None:
        self.k, self.step = k, step
        self.totals = [k.variable(k.value(0, "int32", STEPS)) for _ in range(ROWS)]

    def add(self, blocks: Sequence[Value]) -> None:
        partners = [dict(PAIRED_STEPS).get(step, STEPS) for step in range(STEPS)]
        for total, block in zip(self.totals, (x.bits_as("int32") for x in blocks), strict=True):
            seconds = block.shuffle(partners, self.k.value(0, "int32", STEPS))
            total.set(self.step(total.get(), block, seconds))

    def store(self, target: Value) -> None:
        self.k.store(target, sums_across([total.get() for total in self.totals], Value.__add__))


def note_word_terms(k: Kernel, rows: Sequence[Value], depth: Index, notes: Value) -> None:
    """The notes of a tile of `paired_words`."""
    terms = RowTerms(k, k.isa.words)
    with k.loop(0, depth & -BLOCK, BLOCK) as offset:
        terms.add([k.load(row + offset, "int32", STEPS) for row in rows])
    terms.store(notes)


class Paired:
    """`panels` are packed int8 weights: [panels, steps, columns] lanes of four bytes.

    The notes hold the clipped rows, their own terms, and the count and the list of the steps that
    have outliers. Each of those is `64 * block + 8 * row + step`.
    """

    def __init__(self, panels: np.ndarray, zero_point: int) -> None:
        self.blocks = panels.shape[1] // STEPS
        self.low = min(max(zero_point - _REACH, 0), 2 * _REACH)
        self.high = self.low + 2 * _REACH - 1
        self._count_at = ROWS * BLOCK * self.blocks + TERM_BYTES
        most = _OUTLIERS_PER_BLOCK * self.blocks + _MORE_OUTLIERS + ROWS * STEPS
        self.note_bytes = self._count_at + 8 * (1 + most)
        self._levels = self.low - _REACH, self.low + _REACH  # To 64..191, and to -64..63.
        self._own = column_terms(panels, "int8", self._levels)

    def seeds(self, plain_from: Callable[[int], np.ndarray]) -> np.ndarray:
        return plain_from(0) - self._own

    def examine(self, k: Kernel, key: tuple, rows: Sequence[Value], notes: Value) -> Value:
        """Make the notes, and say whether the outliers are few enough."""

        def by_step(first: int, second: int, plain: int) -> Value:
            kinds = dict.fromkeys(_FIRSTS, first) | dict.fromkeys(_SECONDS, second)
            return k.vector([kinds.get(at // 4, plain) for at in range(BLOCK)], "uint8")

        low, high = by_step(self.low, self.low, 0), by_step(self.high, self.high, 255)
        terms, listed = RowTerms(k, k.isa.bytes), notes + self._count_at
        done, count = k.variable(0), k.variable(0)

        def are_many() -> Value:
            return count.get() > _OUTLIERS_PER_BLOCK * done.get() + _MORE_OUTLIERS

        with k.repeat_until(lambda: done.get().equals(self.blocks) | are_many()):
            block, found, noted = done.get(), k.value(0), []
            for number, row in enumerate(rows):
                whole = k.load(row + block * BLOCK, "uint8", BLOCK)
                clipped = k.minimum(k.maximum(whole, low), high)
                noted.append(clipped - by_step(*self._levels, 0))
                k.store(notes + (block * ROWS + number) * BLOCK, noted[-1])
                flags = clipped.bits_as("int32").differs(whole.bits_as("int32"))
                found = found | k.emit(f"bitcast {flags} to i8", "uint8").to("int64") << 8 * number
            terms.add(noted)
            left = k.variable(found)
            with k.repeat_while(lambda: left.get().differs(0)):
                place = k.call("llvm.cttz.i64", [left.get(), k.value(True, "bool")], "int64")
                count.set(count.get() + 1)
                k.store(listed + 8 * count.get(), 64 * block + place)
                left.set(left.get() & left.get() - 1)
            done.set(block + 1)
        terms.store(notes + ROWS * BLOCK * self.blocks)
        k.store(listed, count.get())
        return ~are_many()

    def add_outliers(
        self,
        k: Kernel,
        tile: Tile,
        size: tuple[Index, Index, Index],
        operands: tuple[Matrix, Matrix, Matrix],
        notes: Value,
    ) -> None:
        """Complete the sums that the tile has left."""
        (rows, _, columns), (left, weights, sums), lanes = size, operands, k.isa.lanes
        listed = notes + self._count_at
        with k.loop(0, k.load(listed, "int64")) as number:
            entry = k.load(listed + 8 * (number + 1), "int64")
            row, step = entry >> 3 & 7, (entry >> 6) * STEPS + (entry & 7)
            with k.when(row < rows):  # A short tile was examined with its last row repeated.
                whole = k.load(left.row(row) + 4 * step, "int32").spread(lanes).bits_as("uint8")
                above = whole.intrinsic("usub.sat", self.high).bits_as("int32")
                below = (k.value(self.low, "uint8").intrinsic("usub.sat", whole)).bits_as("int32")
                with k.loop(0, (columns + tile.columns - 1) // tile.columns) as panel:
                    for first in range(0, tile.columns, lanes):
                        source = weights.row(panel) + 4 * (step * tile.columns + first)
                        target = sums.row(row) + 4 * (panel * tile.columns + first)
                        w, total = (k.load(x, "int32", lanes) for x in (source, target))
                        if self.low:
                            total = total - k.isa.bytes(k.value(0, "int32", lanes), below, w)
                        k.store(target, k.isa.bytes(total, above, w))
