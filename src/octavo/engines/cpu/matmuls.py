"""Kernels that multiply activations by activations: MatMul and Attention.

A task is a band of rows of one matrix in the batch. A thread packs that matrix's right operand
into panels once, then takes six rows at a time, so that attention needs memory for six rows of
scores only.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.rows import Row, Rows, emit_row, emit_rows, strips
from octavo.engines.cpu.strips import CHUNK, Chunk, Strip, for_chunks, joined, transposed, view_strip
from octavo.engines.cpu.tiles import ROWS, Matrix, Tile, tile_rows
from octavo.program import expr
from octavo.program.dims import Dim, ceil_divide, product, typical
from octavo.program.expr import Expr
from octavo.program.functions import attention_weights
from octavo.program.steps import Attention, MatMul, padding_mask
from octavo.program.views import View

_SMALLEST_TASK = 100_000  # Multiply-adds.


class _Panels:
    """A float matrix [*batch, K, N] packed in scratch memory, and room for six rows of results.

    Where `counts` is false the matrix may hold anything, and is packed as 0.
    """

    def __init__(self, k: Kernel, view: View, counts: View | None = None) -> None:
        self.k, self.view, self.counts = k, view, counts
        self.depth, self.columns = view.shape[-2:]
        self.tile = Tile.covering(k.isa, "floats", typical(self.columns))
        width = self.tile.columns
        padded = ceil_divide(self.columns, width) * width
        self.panel_stride = k.size(4 * width * self.depth)
        self.packed = k.scratch(4 * padded * self.depth)
        self.sums_stride = k.size(4 * padded + LINE)
        self.sums = k.scratch(ROWS * (4 * padded + LINE))

    def pack(self, matrix: Sequence[Value]) -> None:
        k, width = self.k, self.tile.columns

        def pack_panel(chunk: Chunk) -> None:
            def keep(row: Index, line: Value) -> None:
                if self.counts is not None:
                    line = k.select(load_flags(row) if by_row else by_column, line, 0)
                k.store(panel + row * (4 * width), line)

            def load_flags(row: Index) -> Value:
                assert self.counts is not None
                flags = view_strip(k, self.counts, [*matrix, row], -1)
                return k.load(flags.start, "bool") if by_row else chunk.load(flags)

            panel = self.packed + chunk.first // width * self.panel_stride
            by_row = self.counts is not None and self.counts.strides[-1] == 0
            by_column = None if self.counts is None or by_row else load_flags(0)
            if self.view.strides[-2] == 1 and self.depth % 8 == 0 and width % 8 == 0:
                last = k.size(self.columns - 1)
                places = [k.minimum(chunk.first + column, last) for column in range(width)]
                starts = [k.element(self.view, [*matrix, 0, place]) for place in places]
                with k.loop(0, k.size(self.depth), 8) as first:
                    columns = [k.load(start + 4 * first, "float32", 8) for start in starts]
                    squares = [transposed(columns[at : at + 8]) for at in range(0, width, 8)]
                    for row, parts in enumerate(zip(*squares, strict=True)):
                        keep(first + row, joined(parts))
            else:
                with k.loop(0, k.size(self.depth)) as row:
                    keep(row, chunk.load(view_strip(k, self.view, [*matrix, row], -1)))

        for_chunks(k, k.size(self.columns), pack_panel, [width])

    def multiply(self, rows: Value, left: Value, stride: Index, depth: Index, width: Index) -> None:
        """Fill `sums` from the first `depth` rows and `width` columns of the matrix."""
        weights, sums = Matrix(self.packed, self.panel_stride), Matrix(self.sums, self.sums_stride)
        self.tile.multiply(self.k, (rows, 4 * depth, width), Matrix(left, stride), weights, sums)
        self.k.charge(Phase.GEMM)

    def row(self, line: Value) -> Strip:
        return Strip(self.sums + line * self.sums_stride, "float32", roomy=True)

    def write(
        self, output: View, point: list[Value], line: Value, value: Expr, sources: dict[Expr, Strip]
    ) -> None:
        k = self.k
        row = Row(
            k.size(self.columns),
            {_TOTAL: self.row(line), **sources},
            [view_strip(k, output, point, -1)],
        )
        emit_row(k, [value], len(point), row)


_TOTAL = expr.total("float32")


@contextmanager
def _tiles(
    k: Kernel, output: View, operands: Sequence[_Panels], live: View | None = None
) -> Iterator[tuple[list[Value], Value, Value]]:
    """Split the step into tasks, and visit this task's tiles as (matrix, first row, rows)."""
    *batch, height, _ = output.shape
    bands = (k.size(height) + k.span - 1) // k.span
    *matrix, band = k.unravel(k.task, [*k.sizes(tuple(batch)), bands])
    with k.when(k.starts_group(bands)):
        for operand in operands:
            operand.pack(matrix)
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
    work_per_row = sum(operand.depth * operand.columns for operand in operands)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        rows, wanted = size(height), -(-8 * threads // size(matrices)) if threads > 1 else 1
        span = round_up(max(-(-rows // wanted), _SMALLEST_TASK // size(work_per_row)), ROWS)
        shared = size(matrices) * rows * size(work_per_row) >= _SMALLEST_TASK
        return Split(size(matrices) * -(-rows // span), span, shared)

    k.schedule = schedule


def matmul_kernel(step: MatMul, shop: Workshop, index: int) -> Kernel:
    k = Kernel("matmul", shop, index)
    right = _Panels(k, step.right)
    with _tiles(k, step.output, [right]) as (matrix, first, rows):
        left, stride = k.element(step.left, [*matrix, first]), k.size(4 * step.left.strides[-2])
        right.multiply(rows, left, stride, k.size(right.depth), k.size(right.columns))
        with k.loop(0, rows) as line:
            right.write(step.output, [*matrix, first + line], line, _TOTAL, {})
    return k


def attention_kernel(step: Attention, shop: Workshop, index: int) -> Kernel:
    k = Kernel("attention", shop, index)
    last = len(step.key.shape) - 1
    swapped = [*range(last - 1), last, last - 1]
    key, seen = step.key.permute(swapped), padding_mask(step)
    if seen is None:
        keys, values = _Panels(k, key), _Panels(k, step.value)
    else:
        keys = _Panels(k, key, seen.expand(key.shape))
        values = _Panels(k, step.value, seen.permute(swapped).expand(step.value.shape))
    factors = k.scratch(4 * ROWS)
    mask = None if step.mask is None else expr.load(step.mask)
    weights, factor = attention_weights(_TOTAL, step.scale, mask)
    row_factor = expr.load(View("factors", "float32", (1,), (0,)).expand(step.output.shape))

    with _tiles(k, step.output, [keys, values], step.live) as (matrix, first, rows):
        count = _keys_in_use(k, step, matrix, first, rows)
        query, stride = k.element(step.query, [*matrix, first]), k.size(4 * step.query.strides[-2])
        keys.multiply(rows, query, stride, k.size(keys.depth), count)

        @contextmanager
        def visit() -> Iterator[Row]:
            with k.loop(0, rows) as line:
                sources = {
                    _TOTAL: keys.row(line),
                    **strips(k, [weights], [*matrix, first + line], last),
                }
                yield Row(
                    count,
                    sources,
                    [keys.row(line), Strip(factors + 4 * line, "float32")],
                    slot=line,
                )

        emit_rows(k, [weights, factor], last, Rows(visit, ROWS, keys.columns), once=[1])
        k.charge(Phase.EPILOGUE)
        values.multiply(rows, keys.sums, keys.sums_stride, count, k.size(values.columns))
        with k.loop(0, rows) as line:
            sources = {row_factor: Strip(factors + 4 * line, "float32", 0)}
            values.write(step.output, [*matrix, first + line], line, _TOTAL * row_factor, sources)
    return k


def _keys_in_use(
    k: Kernel, step: Attention, matrix: list[Value], first: Value, rows: Value
) -> Index:
    """How many keys these rows can see, rounded up to a chunk.

    Later keys have weight 0, so leaving them out changes no bit. That skips padding, and half of
    a causal mask.
    """
    length, mask = k.size(step.key.shape[-2]), step.mask
    if mask is None or mask.dtype != "bool" or mask.strides[-1] != 1:
        return length
    count = k.variable(length)

    def last_chunk_is_masked() -> Value:
        # The chunk that ends at `count` overlaps the one before, unless `count` is a multiple.
        start, seen = count.get() - CHUNK, k.variable(k.value(1, "uint8", CHUNK))
        with k.when(start > 0):
            seen.set(0)
            with k.loop(0, rows) as line:
                address = k.element(mask, [*matrix, first + line, start])
                seen.set(seen.get() | k.load(address, "uint8", CHUNK))
        return ~seen.get().differs(0).any()

    with k.repeat_while(last_chunk_is_masked):
        count.set((count.get() - 1) & -CHUNK)
    return count.get()
