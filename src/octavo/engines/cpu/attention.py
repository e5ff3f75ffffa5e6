"""The kernel of an Attention step. It needs memory for six rows of scores only."""

from collections.abc import Iterator
from contextlib import contextmanager

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Workshop
from octavo.engines.cpu.matmuls import TOTAL, Panels, matrix_tiles, rows_of
from octavo.engines.cpu.rows import Row, Rows, emit_row, emit_rows, strips
from octavo.engines.cpu.strips import CHUNK, Chunk, Matrix, Strip, for_chunks, view_strip
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.word_panels import WordPanels, Words
from octavo.program import expr
from octavo.program.attention import (
    LARGEST_VALUE,
    dither_for,
    float_weights,
    integer_weights,
    largest_word,
    weights_as_words,
)
from octavo.program.dims import ceil_divide, fixed
from octavo.program.expr import Expr
from octavo.program.functions import INF
from octavo.program.steps import Attention, padding_mask
from octavo.program.views import View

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
        self.k, self.seen = k, padding_mask(step)
        length, depth = step.key.shape[-2], fixed(step.key.shape[-1])
        self.steps, self.keys = depth // 2, WordPanels(k, (depth // 2, length))
        self.key = Words(k, step.key, length, largest_word(depth))
        self.query = Words(k, step.query, ROWS, largest_word(depth))
        self.offsets = Strip(k.scratch(4 * (length + CHUNK)), "float32", roomy=True)
        self.query_scale = _number_for_each_row(len(step.key.shape))
        self.key_scale, self.offset = expr.total("float32"), expr.total("float32")
        self.mask = None if step.mask is None or self.seen else expr.load(step.mask)
        dots = self.keys.products
        scaled = expr.fma(dots, self.key_scale, self.offset) if self.seen else dots * self.key_scale
        self.weights, self.factor = integer_weights(scaled, self.query_scale, step.scale, self.mask)

    def pack(self, matrix: list[Value]) -> None:
        k, length = self.k, self.k.size(self.keys.columns)
        self.key.round(matrix, 0, length)
        self.keys.pack(self.key.words.start, (1, self.steps))
        self.keys.note_terms()
        if self.seen:
            flags, scales = view_strip(k, self.seen, matrix, -1), self.key.scales

            def hide_padding(chunk: Chunk) -> None:
                counts = chunk.load(flags)
                chunk.store(scales, k.select(counts, chunk.load(scales), 0))
                chunk.store(self.offsets, k.select(counts, k.value(-0.0, "float32"), -INF))

            for_chunks(k, length, hide_padding)

    def multiply(self, point: list[Value], rows: Value, count: Index) -> None:
        self.query.round(point[:-1], point[-1], rows)
        self.k.charge(Phase.PACK)
        self.keys.multiply_words(rows, self.query.words, self.steps, count)

    def sources(self, line: Value) -> dict[Expr, Strip]:
        return self.keys.sources(line, self.steps) | {
            self.query_scale: Strip(self.query.scales.start + 4 * line, "float32", 0),
            self.key_scale: self.key.scales,
            self.offset: self.offsets,
        }


class _FloatValues:
    """Its left operand is `weights`, in `rows`. The result is `products` times a row's `factor`."""

    def __init__(self, k: Kernel, step: Attention, scores: _FloatScores | _IntegerScores) -> None:
        self.k, self.step, self.panels = k, step, Panels(k, step.value.shape)
        self.weights, self.factor, self.products = scores.weights, scores.factor, TOTAL
        self.rows = scores.keys.sums
        self.sources: dict[Expr, Strip] = {}

    def pack(self, matrix: list[Value], counts: Strip | None) -> None:
        self.panels.pack(self.k.element(self.step.value, matrix), self.step.value.strides, counts)

    def multiply(self, rows: Value, count: Index) -> None:
        self.panels.multiply(rows, self.rows, count, self.k.size(self.panels.columns))

    def sums(self, line: Value, count: Index) -> dict[Expr, Strip]:
        return {TOTAL: self.panels.row(line)}


class _IntegerValues:
    """The same in int16. A lane holds two keys, and a row of zeros makes up an odd length."""

    def __init__(self, k: Kernel, step: Attention, scores: _FloatScores | _IntegerScores) -> None:
        *_, length, width = step.value.shape
        self.k, self.length = k, k.size(length)
        self.value = Words(k, step.value, length + 1, LARGEST_VALUE)
        self.panels = WordPanels(k, (ceil_divide(length, 2), width))
        scale, dither = expr.total("float32"), expr.total("float32")
        self.dithers = Strip(k.scratch(4 * (length + CHUNK)), "float32", roomy=True)
        self.weights, self.factor = weights_as_words(scores.weights, scores.factor, scale, dither)
        self.products = self.panels.products
        self.sources = {scale: self.value.scales, dither: self.dithers}
        pitch = (ceil_divide(length, 2 * CHUNK) + 1) * LINE
        self.rows = Matrix(k.scratch(ROWS * pitch), k.size(pitch))

    def pack(self, matrix: list[Value], counts: Strip | None) -> None:
        k, words, scales = self.k, self.value.words, self.value.scales

        def hide_padding(chunk: Chunk) -> None:
            assert counts is not None
            chunk.store(scales, k.select(chunk.load(counts), chunk.load(scales), 0))

        def two_keys(chunk: Chunk, step: Value) -> Value:
            a, b = (chunk.load(Strip(words.row(2 * step + x), "int16")) for x in range(2))
            both = a.shuffle([at + side for at in range(a.lanes) for side in (0, a.lanes)], b)
            return k.minimum(both, LARGEST_VALUE)  # A NaN gave more, which pairing would wrap.

        key = expr.total("int64")
        keys = Row(self.length, {key: Strip(k.value(0), "int64")}, [self.dithers])
        emit_row(k, [dither_for(key)], 0, keys)
        self.value.round(matrix, 0, self.length)
        with k.loop(0, words.stride, 2 * CHUNK) as offset:
            k.store(words.row(self.length) + offset, k.value(0, "int16", CHUNK))
        if counts is not None:
            for_chunks(k, self.length, hide_padding)
        self.panels.fill(two_keys)
        self.panels.note_terms()

    def multiply(self, rows: Value, count: Index) -> None:
        with self.k.loop(0, rows) as line:
            self.k.store(self.rows.row(line) + 2 * count, self.k.value(0, "int16"))
        self.panels.multiply_words(rows, self.rows, (count + 1) // 2, self.value.width)

    def sums(self, line: Value, count: Index) -> dict[Expr, Strip]:
        return self.panels.sources(line, (count + 1) // 2)


def attention_kernel(step: Attention, shop: Workshop, index: int) -> Kernel:
    name = "attention" + "_int16_scores" * step.integer
    k = Kernel("attention_int16" if step.integer_values else name, shop, index)
    scores = _IntegerScores(k, step) if step.integer else _FloatScores(k, step)
    values = (_IntegerValues if step.integer_values else _FloatValues)(k, step, scores)
    seen, last, (length, width) = padding_mask(step), len(step.key.shape) - 1, step.value.shape[-2:]
    factors, factor = k.scratch(4 * ROWS), _number_for_each_row(last + 1)

    def pack(matrix: list[Value]) -> None:
        scores.pack(matrix)
        values.pack(matrix, view_strip(k, seen, matrix, -1) if seen else None)

    work = length * (step.key.shape[-1] + width)
    with matrix_tiles(k, step.output, pack, work, step.live) as (matrix, first, rows):
        count = _keys_in_use(k, step, matrix, first, rows)
        scores.multiply([*matrix, first], rows, count)
        masks = [] if scores.mask is None else [scores.mask]

        @contextmanager
        def visit() -> Iterator[Row]:
            with k.loop(0, rows) as line:
                sources = strips(k, masks, [*matrix, first + line], last) | scores.sources(line)
                weights = Strip(values.rows.row(line), values.weights.dtype, roomy=True)
                targets = weights, Strip(factors + 4 * line, "float32")
                yield Row(count, sources | values.sources, targets, slot=line)

        emit_rows(k, (values.weights, values.factor), last, Rows(visit, ROWS, length), once=[1])
        k.charge(Phase.EPILOGUE)
        values.multiply(rows, count)
        with k.loop(0, rows) as line:
            sources = values.sums(line, count) | {factor: Strip(factors + 4 * line, "float32", 0)}
            values.panels.write(
                step.output, [*matrix, first + line], values.products * factor, sources
            )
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
