"""Multiplying activations by activations: the kernel of a MatMul, and what attention shares.

A task is a band of rows of one matrix in the batch. A thread packs that matrix's right operand
into panels once, and then takes six rows at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.rows import Row, emit_row
from octavo.engines.cpu.strips import Chunk, Matrix, Strip, for_chunks, transposed, view_strip
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.tiles import Kind, Tile, tile_rows
from octavo.program import expr
from octavo.program.dims import Dim, Shape, ceil_divide, product, typical
from octavo.program.expr import Expr
from octavo.program.steps import MatMul
from octavo.program.views import View

_SMALLEST_TASK = 100_000  # Multiply-adds.
TOTAL = expr.total("float32")


class Panels:
    """A [depth, columns] matrix of 4-byte lanes packed in scratch memory, and six rows of sums."""

    def __init__(self, k: Kernel, shape: Shape, kind: Kind = "floats") -> None:
        *_, depth, columns = shape
        self.k, self.depth, self.columns = k, depth, columns
        self.tile = Tile.covering(k.isa, kind, typical(columns))
        width = self.tile.columns
        self.padded = padded = ceil_divide(columns, width) * width
        self.panel_stride = k.size(4 * width * depth)
        self.packed = k.scratch(4 * padded * depth)
        self.sums = Matrix(k.scratch(ROWS * (4 * padded + LINE)), k.size(4 * padded + LINE))

    def pack(self, start: Value, strides: Shape, counts: Strip | None = None) -> None:
        """Where `counts` is false, that row of the matrix may hold anything and is packed as 0."""
        k, width = self.k, self.tile.columns
        down, across = k.sizes(strides[-2:])

        def copied(chunk: Chunk, row: Value) -> Value:
            line = chunk.load(Strip(start + 4 * row * down, "float32", across))
            if counts is None:
                return line
            return k.select(k.load(counts.start + row * counts.stride, "bool"), line, 0)

        if counts is not None or strides[-2] != 1 or self.depth % 8 != 0 or width % 8:
            self.fill(copied)
            return
        last = k.size(self.columns - 1)
        with k.loop(0, k.size(self.padded), 8) as first:
            target = self.packed + first // width * self.panel_stride + first % width * 4
            columns = [start + 4 * k.minimum(first + i, last) * across for i in range(8)]
            with k.loop(0, k.size(self.depth), 8) as top:
                square = [k.load(column + 4 * top, "float32", 8) for column in columns]
                for row, line in enumerate(transposed(square)):
                    k.store(target + (top + row) * (4 * width), line)

    def fill(self, line: Callable[[Chunk, Value], Value]) -> None:
        """`line(chunk, row)` gives a panel's lanes in one row of the matrix."""
        k, width = self.k, self.tile.columns

        def fill_panel(chunk: Chunk) -> None:
            panel = self.packed + chunk.first // width * self.panel_stride
            with k.loop(0, k.size(self.depth)) as row:
                k.store(panel + row * (4 * width), line(chunk, row))

        for_chunks(k, k.size(self.columns), fill_panel, [width])

    def multiply(
        self, rows: Value, left: Matrix, depth: Index, width: Index, notes: Value | None = None
    ) -> None:
        """Fill `sums` from the first `depth` rows and `width` columns of the matrix."""
        weights = Matrix(self.packed, self.panel_stride)
        self.tile.multiply(self.k, (rows, 4 * depth, width), left, weights, self.sums, notes=notes)
        self.k.charge(Phase.GEMM)

    def row(self, line: Value, dtype: str = "float32") -> Strip:
        return Strip(self.sums.row(line), dtype, roomy=True)

    def write(
        self, output: View, point: list[Value], value: Expr, sources: dict[Expr, Strip]
    ) -> None:
        k, target = self.k, view_strip(self.k, output, point, -1)
        row = Row(k.size(self.columns), sources, [target])
        emit_row(k, [value], len(point), row)


def rows_of(k: Kernel, view: View, point: list[Value]) -> Matrix:
    return Matrix(k.element(view, point), k.size(4 * view.strides[-2]))


@contextmanager
def matrix_tiles(
    k: Kernel,
    output: View,
    pack: Callable[[list[Value]], None],
    work_per_row: Dim,
    live: View | None = None,
) -> Iterator[tuple[list[Value], Value, Value]]:
    """Split the step into tasks, and visit this task's tiles as (matrix, first row, rows)."""
    *batch, height, _ = output.shape
    bands = (k.size(height) + k.span - 1) // k.span
    *matrix, band = k.unravel(k.task, [*k.sizes(tuple(batch)), bands])
    with k.when(k.starts_group(bands)):
        pack(matrix)
    k.charge(Phase.PACK)
    stop = k.minimum((band + 1) * k.span, k.size(height))
    start, end = k.variable(band * k.span), k.variable(stop)
    if live is not None:  # Padding is at either end, so trimming the band finds it.

        def is_dead(row: Value) -> Value:
            flag = k.load(
                k.element(live, [*matrix, k.maximum(0, k.minimum(row, stop - 1))]), "bool"
            )
            return (start.get() < end.get()) & ~flag

        with k.repeat_while(lambda: is_dead(start.get())):
            start.set(start.get() + 1)
        with k.repeat_while(lambda: is_dead(end.get() - 1)):
            end.set(end.get() - 1)
    with tile_rows(k, end.get() - start.get()) as (_, first, rows):
        yield matrix, start.get() + first, rows
        k.charge(Phase.EPILOGUE)

    matrices = product(batch)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        rows, wanted = size(height), -(-8 * threads // size(matrices)) if threads > 1 else 1
        span = round_up(max(-(-rows // wanted), _SMALLEST_TASK // size(work_per_row)), ROWS)
        shared = size(matrices) * rows * size(work_per_row) >= _SMALLEST_TASK
        return Split(size(matrices) * -(-rows // span), span, shared)

    k.schedule = schedule


def matmul_kernel(step: MatMul, shop: Workshop, index: int) -> Kernel:
    k = Kernel("matmul", shop, index)
    right = Panels(k, step.right.shape)

    def pack(matrix: list[Value]) -> None:
        right.pack(k.element(step.right, matrix), step.right.strides)

    with matrix_tiles(k, step.output, pack, right.depth * right.columns) as (matrix, first, rows):
        left = rows_of(k, step.left, [*matrix, first])
        right.multiply(rows, left, k.size(right.depth), k.size(right.columns))
        with k.loop(0, rows) as line:
            right.write(step.output, [*matrix, first + line], TOTAL, {TOTAL: right.row(line)})
    return k
