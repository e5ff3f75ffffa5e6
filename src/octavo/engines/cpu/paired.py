"""Two products for one multiplication, on CPUs with pipes that add but cannot multiply.

`(a0 + w1) * (a1 + w0)` is `a0 * w0 + a1 * w1`, plus `a0 * a1`, which belongs to the row, and
`w0 * w1`, which belongs to the column. Those two are worked out once, and start the sums.

It is exact while each `a + w` fits a byte, as it does for seven bits on both sides. The weights
are checked at load, and the activations as they are read. A tile with larger ones takes the usual
kernel, which gives the same sums.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.cpu.builder import Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.tile_code import BLOCK, PAIRED_STEPS, ROWS

_CENTRE, _REACH = 128, 64
_FIRSTS, _SECONDS = (list(steps) for steps in zip(*PAIRED_STEPS, strict=True))


def suits_pairing(weight: np.ndarray, zero_point: int) -> bool:
    is_narrow = weight.min() >= -_REACH and weight.max() < _REACH
    return bool(zero_point == _CENTRE and weight[0].size >= BLOCK and is_narrow)


class Paired:
    """`panels` are packed int8 weights: [panels, steps, columns] lanes of four bytes."""

    def __init__(self, panels: np.ndarray) -> None:
        count, steps, columns = panels.shape
        self.blocks = 4 * steps // BLOCK
        self.note_bytes = ROWS * (BLOCK * self.blocks + 4)
        self._own = np.empty((count, 1, columns), np.int32)
        for panel, own in zip(panels[:, : self.blocks * BLOCK // 4], self._own, strict=True):
            weights = panel.view(np.int8).reshape(self.blocks, BLOCK // 4, 4 * columns)
            # The second steps meet signed activations, so their plain seed is given back.
            first, second = (weights[:, steps].astype(np.int16) for steps in (_FIRSTS, _SECONDS))
            terms = (first * second - _CENTRE * second).sum((0, 1), dtype=np.int32)
            own[:] = terms.reshape(columns, 4).sum(1)

    def seeds(self, plain_from: Callable[[int], np.ndarray]) -> np.ndarray:
        return plain_from(0) - self._own

    def examine(self, k: Kernel, key: tuple, rows: Sequence[Value], notes: Value) -> Value:
        """Note the rows, with their second steps signed, and each one's own term.

        Says whether all the activations have seven bits.
        """
        signs = k.vector([_CENTRE * (at // 4 in _SECONDS) for at in range(BLOCK)], "uint8")
        beyond = k.variable(k.value(0, "uint8", BLOCK))
        for number, row in enumerate(rows):
            own = k.variable(k.value(0, "int32", k.isa.lanes))
            with k.loop(0, self.blocks * BLOCK, BLOCK) as offset:
                block = k.load(row + offset, "uint8", BLOCK)
                beyond.set(beyond.get() | block - (_CENTRE - _REACH))
                k.store(notes + (offset * ROWS + number * BLOCK), noted := block ^ signs)
                first, second = (
                    _steps(noted.bits_as("int32"), steps, k.isa.lanes)
                    for steps in (_FIRSTS, _SECONDS)
                )
                own.set(k.isa.bytes(own.get(), first, second))
            k.store(notes + (self.blocks * ROWS * BLOCK + 4 * number), own.get().fold(operator.add))
        return ~(beyond.get() >= 2 * _REACH).any()


def _steps(block: Value, steps: list[int], lanes: int) -> Value:
    zeros = block.k.value(0, "int32", block.lanes)
    return block.shuffle(steps + [block.lanes] * (lanes - len(steps)), zeros)
