"""Caps on what one call may cost, so that a file or an input cannot exhaust the machine.

No real step does much more than pair each number that it is given with every other. So by default
a call may take a fixed allowance, and beyond it a multiple of the square of the number of elements
in its inputs and the model's constants. That stops a small file from asking for an endless job.
"""

import functools
import math
import os
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import assert_never

from octavo.engines.resources import usable_memory
from octavo.errors import OctavoError
from octavo.program.analysis import gemm_sizes
from octavo.program.dims import Shape, Sizes, evaluate
from octavo.program.program import Program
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
    writes,
)

_FREE_OPERATIONS, _FREE_BYTES, _PER_PAIR = 2**32, 2**30, 64
_STRETCH = 2**35  # Operations: from a tenth of a second to a second or two.
_machine_memory = functools.cache(usable_memory)


class Budget:
    def __init__(self, program: Program) -> None:
        self._by_step = [_operations(step, program) for step in program.steps]
        self._in_all: Counter[Shape] = Counter()
        for terms in self._by_step:
            for shape, count in terms:
                self._in_all[shape] += count
        self._inputs = program.interface.inputs
        self._constants = sum(array.size for array in program.constants.values())
        self._most_operations = _setting("OCTAVO_MAX_OPERATIONS")
        self._most_bytes = _setting("OCTAVO_MAX_MEMORY")

    def operations(self, sizes: Sizes) -> int:
        return _total(self._in_all.items(), sizes)

    def check_operations(self, sizes: Sizes) -> None:
        usual = _FREE_OPERATIONS + self._pairs(sizes) * len(self._by_step)
        need, most = self.operations(sizes), self._most_operations or usual
        self._check(sizes, need, most, "operations", "OCTAVO_MAX_OPERATIONS")

    def check_memory(self, sizes: Sizes, need: int) -> None:
        most = self._most_bytes or min(_FREE_BYTES + self._pairs(sizes), _machine_memory())
        self._check(sizes, need, most, "bytes of memory", "OCTAVO_MAX_MEMORY")

    def stretches(self, sizes: Sizes) -> tuple[tuple[int, int], ...]:
        """Runs of steps, as (first, stop), after each of which Python should see to Ctrl-C."""
        starts, done = [0], 0
        if self.operations(sizes) > _STRETCH:
            for index, terms in enumerate(self._by_step):
                if done >= _STRETCH:
                    starts, done = [*starts, index], 0
                done += _total(terms, sizes)
        return tuple(pairwise([*starts, len(self._by_step)]))

    def _pairs(self, sizes: Sizes) -> int:
        given = self._constants + _total(((x.shape, 1) for x in self._inputs), sizes)
        return _PER_PAIR * given**2

    def _check(self, sizes: Sizes, need: int, most: float, unit: str, setting: str) -> None:
        if need > most:
            shapes = (
                f"{x.name} {tuple(evaluate(n, sizes) for n in x.shape)}" for x in self._inputs
            )
            raise OctavoError(
                f"With {', '.join(shapes) or 'no inputs'} the model needs {min(need, 10**99):.2g} "
                f"{unit}, and the limit is {most:.2g}. Use smaller inputs, or set {setting} "
                "higher before the model is loaded."
            )


def _operations(step: Step, program: Program) -> list[tuple[Shape, int]]:
    """Multiply-adds and expression nodes, as so many for each element of some shapes."""
    nodes = len(expressions(step))
    match step:
        case Loop():
            return [(step.shape, nodes)]
        case Product() | MatMul() | Attention() | Recurrence():
            rows, n, k = gemm_sizes(step, program.constants)
            return [((*rows, n, k), 1), (writes(step)[0].shape, nodes)]
        case Pool():
            shape = step.store.view.shape
            return [((*shape, *step.window.kernel), 1), (shape, nodes)]
        case Scatter():
            return [(step.index.shape, 1)]
        case _:
            assert_never(step)


def _total(terms: Iterable[tuple[Shape, int]], sizes: Sizes) -> int:
    """Sizes in a step that is skipped may be negative, and must not pay for other steps."""
    return sum(n * math.prod([max(0, evaluate(dim, sizes)) for dim in shape]) for shape, n in terms)


def _setting(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        number = float(text)
    except ValueError:
        number = 0
    if not number > 0:
        raise OctavoError(f"{name} is {text!r}. Use a positive number, such as 2e9, or inf.")
    return number
