"""Activations as int16: rounding their rows, and multiplying them, in pairs if that is faster."""

from collections.abc import Iterator
from contextlib import contextmanager

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.matmuls import Panels
from octavo.engines.cpu.paired import TERM_BYTES, note_word_terms
from octavo.engines.cpu.rows import Row, Rows, emit_rows, strips
from octavo.engines.cpu.strips import CHUNK, Matrix, Strip
from octavo.engines.cpu.tile_code import PAIRED_STEPS, STEPS
from octavo.engines.cpu.tiles import six_rows
from octavo.program import expr
from octavo.program.attention import as_words
from octavo.program.dims import Dim, Shape, fixed
from octavo.program.expr import Expr
from octavo.program.views import View

_ROUNDED_TOGETHER = 16


class Words:
    """Room for `most` rows of `view` as `words` of at most `largest`, with their `scales`."""

    def __init__(self, k: Kernel, view: View, most: Dim, largest: int) -> None:
        self.k, self.view, self.largest, self.width = k, view, largest, fixed(view.shape[-1])
        self.words = Matrix(k.scratch(2 * self.width * most), 2 * self.width)
        self.scales = Strip(k.scratch(4 * (most + CHUNK)), "float32", roomy=True)

    def round(self, matrix: list[Value], first: Index, count: Index) -> None:
        k, axis = self.k, len(matrix) + 1
        results = as_words(expr.load(self.view), self.largest)

        @contextmanager
        def visit() -> Iterator[Row]:
            with k.loop(0, k.minimum(_ROUNDED_TOGETHER, count - top)) as slot:
                line = top + slot
                sources = strips(k, results, [*matrix, first + line], axis)
                scale = Strip(self.scales.start + 4 * line, "float32")
                yield Row(
                    self.width, sources, (Strip(self.words.row(line), "int16"), scale), slot=slot
                )

        with k.loop(0, count, _ROUNDED_TOGETHER) as top:
            emit_rows(k, results, axis, Rows(visit, _ROUNDED_TOGETHER, self.width), once=[1])


class WordPanels(Panels):
    """Each lane holds two words, and no word plus one of the left operand may leave int16.

    `products` stands for the sums, given `sources`. Paired sums still hold the columns' own terms,
    of which `terms` has the running totals, block by block.
    """

    def __init__(self, k: Kernel, shape: Shape) -> None:
        super().__init__(k, shape, "paired_words" if k.isa.paired else "words")
        self._total, self._own = expr.total("int32"), expr.total("int32", 1)
        self.products = (self._total - self._own if k.isa.paired else self._total).to("float32")
        size = 4 * self.padded * (self.depth // STEPS + 1) if k.isa.paired else 0
        self.terms = Matrix(k.scratch(size), k.size(4 * self.padded))

    def note_terms(self) -> None:
        """Call this once the matrix is packed."""
        k, lanes, width = self.k, self.k.isa.lanes, self.tile.columns
        if not k.isa.paired:
            return
        with k.loop(0, k.size(self.padded), lanes) as column:
            start = self.packed + column // width * self.panel_stride + column % width * 4
            total = k.variable(k.value(0, "int32", lanes))
            k.store(self.terms.start + 4 * column, total.get())
            with k.loop(0, k.size(self.depth // STEPS)) as block:
                own = k.value(0, "int32", lanes)
                for pair in PAIRED_STEPS:
                    first, second = (start + (block * STEPS + x) * (4 * width) for x in pair)
                    own = k.isa.words(own, *(k.load(x, "int32", lanes) for x in (first, second)))
                total.set(total.get() + own)
                k.store(self.terms.row(block + 1) + 4 * column, total.get())

    def multiply_words(self, rows: Value, left: Matrix, depth: Index, width: Index) -> None:
        k, notes = self.k, self.k.scratch(TERM_BYTES)
        if k.isa.paired:
            note_word_terms(k, six_rows(left, k.value(0), rows), 4 * depth, notes)
        self.multiply(rows, left, depth, width, notes)

    def sources(self, line: Value, depth: Index) -> dict[Expr, Strip]:
        own = Strip(self.terms.row(depth // STEPS), "int32", roomy=True)
        return {self._total: self.row(line, "int32"), self._own: own}
