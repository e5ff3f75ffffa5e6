"""Float products of two activations, and attention as two of them around a softmax."""

from collections.abc import Sequence
from dataclasses import replace

from octavo.engines.vulkan.access import address, load, store_run, validity
from octavo.engines.vulkan.gemm import Operands, multiply
from octavo.engines.vulkan.shader import ROUND, RUN, Kernel, Workshop
from octavo.engines.vulkan.tuning import Tile
from octavo.program import expr
from octavo.program.attention import float_weights
from octavo.program.dims import Dim, ceil_divide, maximum, minimum, product
from octavo.program.steps import Attention, Loop, MatMul, Step, Store
from octavo.program.views import View

_BAND = 128  # Queries: whole tiles.


def matmul_kernel(step: MatMul, shop: Workshop, tile: Tile) -> Kernel:
    k = Kernel("matmul", shop)
    multiply(k, _MatMul(k, step), tile)
    return k


def attention_steps(step: Attention, shop: Workshop) -> tuple[list[Step], Dim]:
    """The steps for one band of queries, and the number of bands. Memory is linear in length."""
    *batch, queries, _ = step.query.shape
    keys, rank = step.key.shape[-2], len(step.key.shape)
    band = _BAND * maximum(1, shop.tuning.most_scores // _BAND // (product(batch) * keys))
    rounds = ceil_divide(queries, band)
    start = 0 if rounds == 1 else ROUND * band
    count = minimum(band, queries - start)

    def in_band(view: View) -> View:
        return view.narrow(-2, start, count)

    room = (*batch, minimum(band, queries), keys)
    dots, shares = (shop.scratch("float32", room).narrow(-2, 0, count) for _ in range(2))
    mask = None if step.mask is None else expr.load(in_band(step.mask))
    weights, factor = float_weights(expr.load(dots), step.scale, mask)
    transposed = step.key.permute([*range(rank - 2), rank - 1, rank - 2])
    return [
        MatMul(step.name, in_band(step.query), transposed, dots),
        Loop(step.name, dots.shape, (Store(shares, weights * factor),)),
        MatMul(step.name, shares, step.value, in_band(step.output)),
    ], rounds


class _MatMul(Operands):
    """A turn takes four terms."""

    quads, is_float = 4, True

    def __init__(self, k: Kernel, step: MatMul) -> None:
        super().__init__(k)
        self.step, self.depth = step, step.left.shape[-1]
        *self.leading, self.rows, self.columns = step.output.shape
        self.batches, self.turns = product(self.leading), ceil_divide(self.depth, RUN)

    def _matrix(self, view: View) -> View:
        """The workgroup's own matrix of a batched view."""
        offset = self.k.pin(address(view, self.k.unravel(self.batch, self.leading)))
        return replace(view, shape=view.shape[-2:], strides=view.strides[-2:], offset=offset)

    def _quad(self, matrix: View, points: Sequence[tuple[Dim, Dim]], valid: Sequence[str]) -> str:
        words = [load(self.k, matrix, address(matrix, point)) for point in points]
        mask = f"vec4({', '.join(valid)})"
        return self.k.let(f"select(vec4<i32>(), vec4({', '.join(words)}), {mask})")

    def origin(self, row: Dim) -> tuple[View, Dim]:
        self._matrix(self.step.right)  # Placed once, ahead of the loop.
        return self._matrix(self.step.left), row

    def left(self, origin: tuple[View, Dim], turn: Dim) -> str:
        (matrix, row), first = origin, RUN * turn
        points = [(row, first + i) for i in range(RUN)]
        return self._quad(matrix, points, validity(self.k, first, self.depth))

    def right(self, run: Dim, turn: Dim) -> list[str]:
        matrix, first = self._matrix(self.step.right), RUN * turn
        return [
            self._quad(matrix, [(first + i, RUN * run + j) for j in range(RUN)], [valid])
            for i, valid in enumerate(validity(self.k, first, self.depth))
        ]

    def finish(self, row: Dim, column: Dim, totals: Sequence[str], valid: Sequence[str]) -> None:
        points = [(row, column + j) for j in range(RUN)]
        store_run(self.k, self._matrix(self.step.output), points, totals, valid)
