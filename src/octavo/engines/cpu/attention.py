"""The kernel of an Attention step. It needs memory for six rows of scores only."""

from collections.abc import Iterator
from contextlib import contextmanager

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Workshop
from octavo.engines.cpu.matmuls import TOTAL, Panels, matrix_tiles, rows_of
from octavo.engines.cpu.rows import Row, Rows, emit_rows, strips
from octavo.engines.cpu.strips import CHUNK, Chunk, Matrix, Strip, for_chunks, view_strip
from octavo.engines.cpu.tile_code import ROWS
from octavo.program import expr
from octavo.program.attention import as_words, float_weights, integer_weights
from octavo.program.dims import fixed
from octavo.program.expr import Expr
from octavo.program.functions import INF
from octavo.program.steps import Attention, padding_mask
from octavo.program.views import View

_ROUNDED_TOGETHER = 16
_MOST_FETCHED = 8 * LINE


def _number_for_each_row(rank: int) -> Expr:
    """A stand-in, for which a row's `sources` give the place."""
    return expr.load(View("", "float32", (1,) * rank, (0,) * rank))


class _FloatScores:
    """`weights` and `factor` are those of the softmax, once `multiply` has filled `keys.sums`."""

    def __init__(self, k: Kernel, step: Attention) -> None:
        self.k, self.step = k, step
        self.keys = Panels(k, step.key.shape[:-3:-1])
        self.mask = None if step.mask is None else expr.load(step.mask)
        self.weights, self.factor = float_weights(TOTAL, step.scale, self.mask)

    def pack(self, matrix: list[Value]) -> None:
        self.keys.pack(self.k.element(self.step.key, matrix), self.step.key.strides[:-3:-1])

    def multiply(self, point: list[Value], rows: Value, count: Index) -> None:
        queries = rows_of(self.k, self.step.query, point)
        self.keys.multiply(rows, queries, self.k.size(self.keys.depth), count)

    def sources(self, line: Value) -> dict[Expr, Strip]:
        return {TOTAL: self.keys.row(line)}


class _IntegerScores:
    """The same from int16 products. A padding mask becomes an offset for each key."""

    def __init__(self, k: Kernel, step: Attention) -> None:
        self.k, self.step, self.seen = k, step, padding_mask(step)
        length, self.depth = step.key.shape[-2], fixed(step.key.shape[-1])
        self.keys = Panels(k, (self.depth // 2, length), "words")
        self.key_words, self.query_words = (
            Matrix(k.scratch(2 * self.depth * rows), 2 * self.depth) for rows in (length, ROWS)
        )
        self.key_scales, self.offsets, self.query_scales = (
            Strip(k.scratch(4 * (count + CHUNK)), "float32", roomy=True)
            for count in (length, length, ROWS)
        )
        self.dots, self.query_scale = expr.total("int32"), _number_for_each_row(len(step.key.shape))
        self.key_scale, self.offset = expr.total("float32"), expr.total("float32")
        self.mask = None if step.mask is None or self.seen else expr.load(step.mask)
        dots = self.dots.to("float32")
        scaled = expr.fma(dots, self.key_scale, self.offset) if self.seen else dots * self.key_scale
        self.weights, self.factor = integer_weights(scaled, self.query_scale, step.scale, self.mask)

    def pack(self, matrix: list[Value]) -> None:
        k, length = self.k, self.k.size(self.keys.columns)
        with k.loop(0, length, _ROUNDED_TOGETHER) as first:
            count = k.minimum(_ROUNDED_TOGETHER, length - first)
            targets = self.key_words.from_row(first), self.key_scales.start + 4 * first
            self._round(self.step.key, [*matrix, first], count, *targets)
        self.keys.pack(self.key_words.start, (1, self.depth // 2))
        if self.seen:
            flags = view_strip(k, self.seen, matrix, -1)

            def hide_padding(chunk: Chunk) -> None:
                counts = chunk.load(flags)
                chunk.store(self.key_scales, k.select(counts, chunk.load(self.key_scales), 0))
                chunk.store(self.offsets, k.select(counts, k.value(-0.0, "float32"), -INF))

            for_chunks(k, length, hide_padding)

    def multiply(self, point: list[Value], rows: Value, count: Index) -> None:
        self._round(self.step.query, point, rows, self.query_words, self.query_scales.start)
        self.k.charge(Phase.PACK)
        self.keys.multiply(rows, self.query_words, self.depth // 2, count)

    def sources(self, line: Value) -> dict[Expr, Strip]:
        return {
            self.dots: self.keys.row(line, "int32"),
            self.query_scale: Strip(self.query_scales.start + 4 * line, "float32", 0),
            self.key_scale: self.key_scales,
            self.offset: self.offsets,
        }

    def _round(
        self, view: View, point: list[Value], count: Value, words: Matrix, scales: Value
    ) -> None:
        k, axis, results = self.k, len(point), as_words(expr.load(view), self.depth)

        @contextmanager
        def visit() -> Iterator[Row]:
            with k.loop(0, count) as line:
                sources = strips(k, results, [*point[:-1], point[-1] + line], axis)
                targets = Strip(words.row(line), "int16"), Strip(scales + 4 * line, "float32")
                yield Row(self.depth, sources, targets, slot=line)

        emit_rows(k, results, axis, Rows(visit, _ROUNDED_TOGETHER, self.depth), once=[1])


def attention_kernel(step: Attention, shop: Workshop, index: int) -> Kernel:
    k = Kernel("attention_int16" if step.integer else "attention", shop, index)
    scores = (_IntegerScores if step.integer else _FloatScores)(k, step)
    values, seen, last = (
        Panels(k, step.value.shape),
        padding_mask(step),
        len(step.key.shape) - 1,
    )
    factors, factor = k.scratch(4 * ROWS), _number_for_each_row(last + 1)

    def pack(matrix: list[Value]) -> None:
        scores.pack(matrix)
        counts = view_strip(k, seen, matrix, -1) if seen else None
        values.pack(k.element(step.value, matrix), step.value.strides, counts)

    work = values.depth * (step.key.shape[-1] + values.columns)
    with matrix_tiles(k, step.output, pack, work, step.live) as (matrix, first, rows):
        count = _keys_in_use(k, step, matrix, first, rows)
        scores.multiply([*matrix, first], rows, count)

        @contextmanager
        def visit() -> Iterator[Row]:
            with k.loop(0, rows) as line:
                masks = strips(
                    k,
                    [scores.mask] if scores.mask is not None else [],
                    [*matrix, first + line],
                    last,
                )
                targets = scores.keys.row(line), Strip(factors + 4 * line, "float32")
                yield Row(count, masks | scores.sources(line), targets, slot=line)

        results = scores.weights, scores.factor
        emit_rows(k, results, last, Rows(visit, ROWS, values.depth), once=[1])
        k.charge(Phase.EPILOGUE)
        values.multiply(rows, scores.keys.sums, count, k.size(values.columns))
        with k.loop(0, rows) as line:
            sources = {factor: Strip(factors + 4 * line, "float32", 0)}
            values.write(step.output, [*matrix, first + line], line, TOTAL * factor, sources)
            _fetch_next_head(k, step, matrix, first + line)
    return k


def _fetch_next_head(k: Kernel, step: Attention, matrix: list[Value], row: Value) -> None:
    """Other threads wrote much of it, and its rows lie too far apart for the CPU to foresee."""
    for view in (step.query, step.key, step.value) if matrix else ():
        if view.strides[-1] == 1 and isinstance(width := view.shape[-1], int):
            start = k.element(view, [*matrix[:-1], matrix[-1] + 1, row])
            for offset in range(0, min(4 * width, _MOST_FETCHED), LINE):
                k.prefetch(start + offset)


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
