"""A Product's weights as panels, with the tiles that may multiply them and their seeds."""

from dataclasses import replace

import numpy as np

from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.short_sums import Groups, measure_groups
from octavo.engines.cpu.tiles import BLOCK, Kind, Tile
from octavo.program.steps import Product

_KINDS: dict[tuple[str, str], Kind] = {
    ("uint8", "int8"): "bytes",
    ("int16", "int8"): "words",
    ("float32", "int8"): "floats_by_bytes",
    ("float32", "float32"): "floats",
}
_UNBOUNDED = (
    "Its weights break the pair bound of AVX2's byte kernels, so it runs in int16. "
    'Leave its scales to back end "cpu".'
)


class PackedWeights:
    """`panels` and the seeds are indexed by panel, group after group.

    `dtype` is what the tile takes its activations as. `short_tile` may be used for rows whose
    groups have squared norms up to `short_limit`. `note` says why the tile is not the fastest.
    """

    def __init__(self, step: Product, weight: np.ndarray, isa: Isa, pitch: int) -> None:
        self.columns = len(weight) // step.groups
        self._matrix = weight.reshape(step.groups, self.columns, -1)
        self.dtype = step.input.dtype
        kind = _KINDS[self.dtype, weight.dtype.name]
        self.note = ""
        zero_point = step.zero_point - (isa.byte_offset if kind == "bytes" else 0)
        self._pack(replace(Tile.covering(isa, kind, self.columns, pitch), seeded=zero_point != 0))
        self.seeds = self._starts(0, zero_point)
        self.short_tile: Tile | None = None
        if kind == "bytes" and isa.short_sums:
            groups = measure_groups(self.panels)
            if not groups.pairs_fit:
                self.dtype, self.note = "int16", _UNBOUNDED
                self._pack(replace(self.tile, kind="words"))
            elif self.depth >= BLOCK:
                self._offer_short_sums(groups, step.zero_point)

    def _pack(self, tile: Tile) -> None:
        panels = tile.pack(self._matrix.astype(np.int16) if tile.kind == "words" else self._matrix)
        self.tile, self.panels = tile, np.ascontiguousarray(panels).reshape(-1, *panels.shape[-2:])
        self.depth = 4 * self.panels.shape[1]

    def _starts(self, first: int, zero_point: int) -> np.ndarray:
        """What takes the zero point out of the products from `first` on: [panels, 1, columns]."""
        starts = np.zeros((len(self.panels), 1, self.tile.columns), np.int32)
        if zero_point:
            sums = self._matrix[..., first:].sum(axis=-1, dtype=np.int32)
            starts.reshape(len(sums), -1)[:, : self.columns] = -zero_point * sums
        return starts

    def _offer_short_sums(self, groups: Groups, zero_point: int) -> None:
        self.short_tile, self.short_limit = (
            replace(self.tile, kind="short_sums"),
            groups.activation_limit,
        )
        lanes = (groups.sums * np.int16(-zero_point)).view(np.int32)[..., 0]
        self.short_seeds = np.hstack([lanes, self._starts(self.depth // BLOCK * BLOCK, zero_point)])
