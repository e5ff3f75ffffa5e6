"""The one tiled matrix product, which Linear, convolution, matmul and attention share.

A *turn* of its loop takes one quad of words from each row, and the matching quads from each run of
four columns. A thread keeps its sums in registers. Its rows and runs are interleaved with those of
its neighbours, so that together they read and write adjacent memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from octavo.engines.vulkan.access import validity
from octavo.engines.vulkan.shader import RUN, Kernel
from octavo.engines.vulkan.tuning import Tile
from octavo.program.dims import Dim, ceil_divide


class Operands(ABC):
    """`batches` products, each of `rows` by `columns`. A run of columns has `quads` for a turn."""

    batches: Dim
    rows: Dim
    columns: Dim
    turns: Dim
    quads: int
    is_float: bool
    batch: Dim  # The workgroup's own.

    def __init__(self, k: Kernel) -> None:
        self.k = k

    @abstractmethod
    def origin(self, row: Dim) -> Any:
        """Computes what `left` needs of a row in every turn."""

    @abstractmethod
    def left(self, origin: Any, turn: Dim) -> str: ...

    @abstractmethod
    def right(self, run: Dim, turn: Dim) -> list[str]: ...

    @abstractmethod
    def finish(
        self, row: Dim, column: Dim, totals: Sequence[str], valid: Sequence[str]
    ) -> None: ...

    def accumulate(self, sums: str, left: str, right: Sequence[str]) -> None:
        for i, weights in enumerate(self.floats(right)):
            self.k.emit(f"{sums} = fma(vec4(as_float({left}[{i}])), {weights}, {sums});")

    def floats(self, right: Sequence[str]) -> list[str]:
        return [self.k.let(f"bitcast<vec4<f32>>({quad})") for quad in right]

    def start_run(self, run: Dim) -> str | None:
        """Loads what `finish` needs of a run in every row. Gives what its sums still lack."""
        return None


def multiply(k: Kernel, operands: Operands, tile: Tile) -> None:
    tile = tile.fitted(operands.columns, k.shop.tuning.lanes)
    k.name += f"_{tile.height}x{tile.width}"
    k.threads = tile.across * tile.down
    bands, slabs = (
        ceil_divide(operands.rows, tile.height),
        ceil_divide(operands.columns, tile.width),
    )
    k.groups = operands.batches * bands * slabs
    # Sizes of 1 are divided by too, so that a layer shares its code with wider ones.
    slab_count = k.size(slabs)
    rest = k.index(f"i32(u32(group) / u32({slab_count}))")
    first_run = k.index(f"(group - {k.render(rest)} * {slab_count}) * {tile.width // RUN}")
    operands.batch = 0 if operands.batches == 1 else k.divide(rest, bands, shared=True)
    first_row = k.pin((rest - operands.batch * bands) * tile.height)
    down, across = (k.index(f"i32(local {op} {tile.across}u)") for op in "/%")

    zero = "vec4<f32>()" if operands.is_float else "vec4<i32>()"
    sums = [[k.var(zero) for _ in range(tile.rows)] for _ in range(tile.quads)]
    if tile.stage:
        _sum_in_stages(k, operands, tile, sums, (first_row, first_run), (down, across))
    else:
        _sum_directly(k, operands, tile, sums, first_row + down, first_run + across)
    _finish(k, operands, tile, sums, first_row + down, first_run + across)


def _sum_directly(
    k: Kernel, operands: Operands, tile: Tile, sums: list[list[str]], row: Dim, run: Dim
) -> None:
    origins = [operands.origin(k.pin(row + i * tile.down)) for i in range(tile.rows)]
    runs = [k.pin(run + j * tile.across) for j in range(tile.quads)]
    with k.loop(operands.turns) as turn:
        lefts = [operands.left(origin, turn) for origin in origins]
        for own, column in zip(runs, sums, strict=True):
            right = operands.right(own, turn)
            for left, total in zip(lefts, column, strict=True):
                operands.accumulate(total, left, right)


def _sum_in_stages(
    k: Kernel,
    operands: Operands,
    tile: Tile,
    sums: list[list[str]],
    corner: tuple[Dim, Dim],
    place: tuple[Dim, Dim],
) -> None:
    """The workgroup fetches each stage together, while it multiplies the one before.

    Neighbouring threads fetch neighbouring turns. Workgroup memory holds them apart by an odd
    number of quads, which puts them in different banks.
    """
    height, runs, fetchers = tile.height, tile.width // RUN, k.threads // tile.stage
    left_pitch, right_pitch = height + 1, operands.quads * runs + 1
    k.share("lefts", "vec4<i32>", tile.stage * left_pitch)
    k.share("rights", "vec4<i32>", tile.stage * right_pitch)
    fetcher, slot = (k.index(f"i32(local {op} {tile.stage}u)") for op in "/%")
    own_rows, own_runs = (  # Threads to spare repeat a fetch, which the cache answers.
        [k.index(f"({k.render(fetcher)} + {i}) & {count - 1}") for i in range(0, count, fetchers)]
        for count in (height, runs)
    )
    origins = [operands.origin(k.pin(corner[0] + row)) for row in own_rows]
    down, across, turn_in_stage = (k.render(x) for x in (*place, slot))

    stages = ceil_divide(operands.turns, tile.stage)
    with k.loop(stages + 1) as stage:
        turn = k.pin(stage * tile.stage + slot)
        lefts = [operands.left(origin, turn) for origin in origins]
        rights = [operands.right(corner[1] + run, turn) for run in own_runs]
        with k.when(f"{k.render(stage)} > 0"):
            for step in range(tile.stage):
                cells = (step * left_pitch + i * tile.down for i in range(tile.rows))
                staged = [k.read(f"lefts[{down} + {cell}]") for cell in cells]
                for j, column in enumerate(sums):
                    first = step * right_pitch + j * tile.across
                    cells = (first + quad * runs for quad in range(operands.quads))
                    right = [k.read(f"rights[{across} + {cell}]") for cell in cells]
                    for left, total in zip(staged, column, strict=True):
                        operands.accumulate(total, left, right)
        k.barrier()
        with k.when(k.below(fetcher, height) if height < fetchers else "true"):
            for row, left in zip(map(k.render, own_rows), lefts, strict=True):
                k.emit(f"lefts[{turn_in_stage} * {left_pitch} + {row}] = {left};")
        with k.when(k.below(fetcher, runs) if runs < fetchers else "true"):
            for run, right in zip(map(k.render, own_runs), rights, strict=True):
                cell = k.let(f"{turn_in_stage} * {right_pitch} + {run}")
                for i, quad in enumerate(right):
                    k.emit(f"rights[{cell} + {i * runs}] = {quad};")
        k.barrier()


def _finish(
    k: Kernel, operands: Operands, tile: Tile, sums: list[list[str]], row: Dim, run: Dim
) -> None:
    """One copy of the epilogue serves the whole tile."""
    with k.loop(tile.quads) as j:
        own_run = k.pin(run + j * tile.across)
        column = [k.choose(choices, j) for choices in zip(*sums, strict=True)]
        lacking = operands.start_run(own_run)
        with k.loop(tile.rows) as i:
            own_row, total = k.pin(row + i * tile.down), k.choose(column, i)
            bits = k.let(f"bitcast<vec4<i32>>({total}{f' + {lacking}' if lacking else ''})")
            valid = validity(k, RUN * own_run, operands.columns, k.below(own_row, operands.rows))
            totals = [k.let(f"{bits}[{lane}]") for lane in range(RUN)]
            operands.finish(own_row, RUN * own_run, totals, valid)
