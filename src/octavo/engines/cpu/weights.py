"""A Product's weights as panels, with the tiles that may multiply them and their seeds."""

from dataclasses import replace

import numpy as np

from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.paired import Paired, suits_pairing
from octavo.engines.cpu.short_sums import ShortSums
from octavo.engines.cpu.tile_code import BLOCK
from octavo.engines.cpu.tiles import Kind, Tile
from octavo.program.steps import Product

_KINDS: dict[tuple[str, str], Kind] = {
    ("uint8", "int8"): "bytes",
    ("int16", "int8"): "words",
    ("float32", "int8"): "floats_by_bytes",
    ("float32", "float32"): "floats",
}
_FEWEST_COLUMNS = 24  # Fewer do not repay examining the rows.
_FEWEST_PAIRED_COLUMNS, _SHORTEST_PAIRED_ROW = 80, 2 * BLOCK
_SHORTEST_PAIRED_WINDOW = 5 * BLOCK  # Shorter ones do better in `thin.py`.
_UNBOUNDED = (
    "Its weights break the pair bound of AVX2's byte kernels, so it runs in int16. "
    'Leave its scales to back end "cpu".'
)


class PackedWeights:
    """`panels` are indexed by panel, group after group.

    `dtype` is what the tile takes its activations as. `fast_tile` may be used in its place for
    rows that pass the examination of `shortcut`. `note` says why the tile is not the fastest.
    """

    def __init__(self, step: Product, weight: np.ndarray, isa: Isa, pitch: int) -> None:
        self.columns, self.dtype, self.note = len(weight) // step.groups, step.input.dtype, ""
        matrix = weight.reshape(step.groups, self.columns, -1)
        kind = _KINDS[self.dtype, weight.dtype.name]
        # A Linear often has few rows and waits for its weights, so they stay bytes until used.
        words: Kind = "words" if step.window.kernel else "words_by_bytes"
        kind = words if kind == "words" else kind
        zero_point = step.zero_point - (isa.byte_offset if kind == "bytes" else 0)
        shortest = _SHORTEST_PAIRED_WINDOW if step.window.kernel else _SHORTEST_PAIRED_ROW
        is_large = self.columns >= _FEWEST_PAIRED_COLUMNS and matrix.shape[-1] >= shortest
        is_paired = kind == "bytes" and isa.paired and is_large and suits_pairing(weight)
        self.tile = Tile.covering(isa, kind, self.columns, pitch)
        self.tile = replace(self.tile, seeded=zero_point != 0 or is_paired)
        self.panels = self._pack(matrix)
        self.shortcut: ShortSums | Paired | None = None
        if is_paired:
            self.shortcut = Paired(self.panels, zero_point)
        if kind == "bytes" and isa.short_sums:
            short_sums = ShortSums(self.panels, zero_point)
            if not short_sums.pairs_fit:
                self.dtype, self.note = "int16", _UNBOUNDED
                self.tile = replace(self.tile, kind=words)
                self.panels = self._pack(matrix)
            elif matrix.shape[-1] >= BLOCK and self.columns >= _FEWEST_COLUMNS:
                self.shortcut = short_sums
        self.depth = 4 * self.panels.shape[1]
        if self.depth < 2 * BLOCK:
            self.tile = replace(self.tile, depth=self.depth)
        self.fast_tile = self.tile
        if self.shortcut:
            self.fast_tile = replace(self.tile, kind="paired" if is_paired else "short_sums")

        def plain_from(first: int) -> np.ndarray:
            """What takes the zero point out of the products from `first` on."""
            seeds = np.zeros((len(self.panels), 1, self.tile.columns), np.int32)
            if not zero_point:
                return seeds
            if first == 0 and isinstance(self.shortcut, ShortSums):  # It has added most already.
                return -zero_point * self.shortcut.column_sums()[:, None]
            sums = matrix[..., first:].sum(axis=-1, dtype=np.int32)
            seeds.reshape(len(sums), -1)[:, : self.columns] = -zero_point * sums
            return seeds

        if self.tile.seeded:
            more = [self.shortcut.seeds(plain_from)] if self.shortcut else []
            parts = self.panels, plain_from(0), *more
            self.panels = np.hstack([x.reshape(len(x), -1).view(np.uint8) for x in parts])

    def _pack(self, matrix: np.ndarray) -> np.ndarray:
        panels = self.tile.pack(matrix.astype(np.int16) if self.tile.kind == "words" else matrix)
        return np.ascontiguousarray(panels).reshape(-1, *panels.shape[-2:])
