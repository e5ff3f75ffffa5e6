"""When AVX2 may add a block of products in 16 bits, and still be exact.

`vpmaddubsw` adds the products of a *pair* of neighbours and saturates; no uint8 input can make it
do so if `|w0 + w1| <= 128`. Over a block, one 16-bit lane adds a *group* of eight pairs. `vpaddw`
wraps, so only the lane's final value matters. Seeded with `-zero_point * sum(w)`, it ends as
`sum((a - zero_point) * w)`, which by Cauchy-Schwarz is at most the product of the two norms.

The weights are measured at load, and the activations as they are read. A tile whose norms are
too large takes the 32-bit kernel, which gives the same sums. Weights that break the pair bound
are widened to int16, and so are their activations.
"""

import operator
from typing import NamedTuple

import numpy as np

from octavo.engines.cpu import dots
from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.tiles import BLOCK, Matrix

_INT16_MAX = 32767


class Groups(NamedTuple):
    """`sums` is each group's sum of weights, as [panels, blocks, columns, 2]."""

    pairs_fit: bool
    largest_square_norm: int
    sums: np.ndarray

    @property
    def activation_limit(self) -> int:
        """The largest squared norm that a group of activations may have."""
        return _INT16_MAX**2 // max(1, self.largest_square_norm)


def measure_groups(panels: np.ndarray) -> Groups:
    """`panels` are packed int8 weights: [panels, steps, columns] lanes of four bytes."""
    count, steps, columns = panels.shape
    blocks = 4 * steps // BLOCK
    sums = np.empty((count, blocks, 2 * columns), np.int16)
    widest = largest = 0
    at_once = 1 + (1 << 15) // (steps * columns)  # Pieces that stay in cache.
    for start in range(0, count, at_once):
        pairs = panels[start : start + at_once].view(np.int16)
        low, high = (pairs << 8) >> 8, pairs >> 8
        both, squares = low + high, (low * low + high * high).view(np.uint16)
        widest = max(widest, both.max(), -both.min())
        in_groups = len(pairs), blocks, BLOCK // 4, 2 * columns
        both, squares = (x[:, : blocks * BLOCK // 4].reshape(in_groups) for x in (both, squares))
        both.sum(axis=2, dtype=np.int16, out=sums[start : start + at_once])
        largest = max(largest, squares.sum(axis=2, dtype=np.int32).max(initial=0))
    return Groups(widest <= 128, int(largest), sums.reshape(count, blocks, columns, 2))


def largest_square_norm(k: Kernel, left: Matrix, rows: Index, depth: int, zero_point: int) -> Value:
    """The largest squared norm among the groups of `rows` rows of activations."""
    peak = k.variable(k.value(0, "int32", 4))
    with k.loop(0, rows) as row, k.loop(0, depth - depth % BLOCK, BLOCK) as offset:
        start = left.row(row) + offset
        halves = [
            k.load(start + 16 * half, "uint8", 16).to("int16") - zero_point for half in (0, 1)
        ]
        first, second = (dots.avx2_word_sums(half, half) for half in halves)
        quad = (first + second).fold(operator.add, 4)
        peak.set(k.maximum(quad + quad.shuffle([2, 3, 0, 1]), peak.get()))
    return peak.get().fold(k.maximum).to("int64")
