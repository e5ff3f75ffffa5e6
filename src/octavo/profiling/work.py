"""How much a step computes and moves, read off the Program for given input sizes."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import assert_never

from octavo.program.analysis import gemm_sizes
from octavo.program.dims import Dim, Shape
from octavo.program.expr import OPS, REDUCTIONS, ROW_OPS, varying
from octavo.program.program import Buffer, Program
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Step,
    expressions,
    reads,
    writes,
)
from octavo.program.views import ITEM_SIZES, View

_PRECISIONS = {"uint8": "int8", "int16": "int16"}
_FREE_OPS = ("bitcast",)


@dataclass(frozen=True)
class Work:
    """A multiply-add is two `operations`. Bytes are counted once, however often they are read.

    `constants` has the bytes read from each constant, and `activation_bytes` all the others.
    """

    precision: str = "float"
    operations: int = 0
    m: int | None = None
    n: int | None = None
    k: int | None = None
    constants: tuple[tuple[str, int], ...] = ()
    activation_bytes: int = 0
    density: float = 1


class WorkCounter:
    def __init__(self, program: Program, size: Callable[[Dim], int]) -> None:
        self.constants, self.size = program.constants, size
        self.buffers: dict[str, Buffer] = program.buffers()

    def count(self, step: Step, packed_bytes: int) -> Work:
        """`packed_bytes` is the size of the step's weight in the form that its kernel reads."""
        if not self._elements(writes(step)[0].shape):  # The engine skips it.
            return Work()
        work, touched = self._arithmetic(step), self._touched(step)
        if isinstance(step, Product | Recurrence):
            touched[step.weight] = packed_bytes or self.constants[step.weight].nbytes
        constants = tuple(item for item in touched.items() if item[0] in self.constants)
        others = touched.total() - sum(size for _, size in constants)
        return replace(work, constants=constants, activation_bytes=others)

    def _elements(self, shape: Shape) -> int:
        return math.prod(map(self.size, shape))

    def _arithmetic(self, step: Step) -> Work:
        match step:
            case Product():
                floats = "float" if self.constants[step.weight].dtype.kind == "f" else "weight-int8"
                precision = _PRECISIONS.get(step.input.dtype, floats)
                return replace(self._matrices(step), precision=precision, density=step.density)
            case MatMul() | Attention() | Recurrence():
                return self._matrices(step)
            case Pool():
                taps = self._elements((*step.store.view.shape, *step.window.kernel))
                return Work(_PRECISIONS.get(step.input.dtype, "float"), taps)
            case Loop():
                return Work(operations=self._elements(step.shape) * _operations_per_element(step))
            case Scatter():  # Moving the values is what takes its time.
                return Work()
            case _:
                assert_never(step)

    def _matrices(self, step: Product | MatMul | Attention | Recurrence) -> Work:
        sizes = gemm_sizes(step, self.constants)
        m, n, k = self._elements(sizes.rows), self.size(sizes.n), self.size(sizes.k)
        return Work(operations=2 * m * n * k, m=m, n=n, k=k)

    def _touched(self, step: Step) -> Counter[str]:
        """Bytes of each buffer. A gather reads one element of its table for each result."""
        gathers = {x.view: len(x.args) for x in expressions(step) if x.op == "gather"}
        elements: Counter[str] = Counter()
        for view in {*reads(step), *writes(step)}:
            if view.buffer is not None:
                results = view.shape[: len(view.shape) - gathers.get(view, 0)]
                elements[view.buffer] += min(self._distinct(view), self._elements(results))
        if isinstance(step, Product):  # A stride may pass over some of the input.
            taps = step.store.view.shape[0], *step.window.kernel, step.input.shape[-1]
            elements[str(step.input.buffer)] -= max(
                0, self._distinct(step.input) - self._elements(taps)
            )
        buffers = ((name, count, self.buffers[name]) for name, count in elements.items())
        return Counter(
            {
                name: min(count, self.size(x.size)) * ITEM_SIZES[x.dtype]
                for name, count, x in buffers
            }
        )

    def _distinct(self, view: View) -> int:
        axes = zip(view.shape, view.strides, strict=True)
        return self._elements(tuple(size for size, stride in axes if stride != 0))


def _operations_per_element(loop: Loop) -> int:
    """What is worked out once a row, such as the scale of a norm, is left out."""
    found = [node for node in expressions(loop) if node.op in OPS and node.op not in _FREE_OPS]
    if any(node.op in ROW_OPS for node in found):
        moving = varying([store.value for store in loop.stores], len(loop.shape) - 1)
        found = [node for node in found if node in moving or node.op in REDUCTIONS]
    return sum({"fma": 2, "hadamard": 4}.get(node.op, 1) for node in found)
