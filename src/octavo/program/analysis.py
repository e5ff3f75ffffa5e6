"""Facts about steps that more than one engine, or an engine and the profiler, need."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, assert_never

import numpy as np

from octavo.program.dims import Dim, Shape
from octavo.program.expr import REDUCTIONS, Expr
from octavo.program.steps import (
    Attention,
    MatMul,
    Product,
    Recurrence,
    Step,
    has_tally,
    reads,
    writes,
)


class GemmSizes(NamedTuple):
    """M is the product of `rows`. Each of M x N outputs takes K multiply-adds."""

    rows: Shape
    n: Dim
    k: Dim


def gemm_sizes(
    step: Product | MatMul | Attention | Recurrence, constants: Mapping[str, np.ndarray]
) -> GemmSizes:
    """The one matrix product that has as many multiply-adds as the step."""
    rows = writes(step)[0].shape[:-1]
    match step:
        case Product() | Recurrence():
            weight = constants[step.weight]
            return GemmSizes(rows, len(weight), math.prod(weight.shape[1:]))
        case MatMul():
            return GemmSizes(rows, step.output.shape[-1], step.left.shape[-1])
        case Attention():  # The scores and the weighted sum together.
            keys, depth = step.key.shape[-2:]
            return GemmSizes(rows, keys, depth + step.value.shape[-1])
        case _:
            assert_never(step)


def is_depthwise(step: Product) -> bool:
    return 1 < step.groups == step.input.shape[-1] == step.store.view.shape[-1]


def reduction_levels(ordered: Iterable[Expr]) -> dict[Expr, int]:
    """How many passes along a row each node waits for. Arguments come first, or count as ready."""
    levels: dict[Expr, int] = {}
    for node in ordered:
        behind = max((levels.get(argument, 0) for argument in node.args), default=0)
        levels[node] = behind + (node.op in REDUCTIONS)
    return levels


def needed_steps(steps: Sequence[Step], outputs: Iterable[str | None]) -> list[int]:
    """The indices of the steps that a tally or one of these buffers depends on, in order."""
    needed, kept = set(outputs), []
    for index, step in reversed([*enumerate(steps)]):
        if has_tally(step) or any(view.buffer in needed for view in writes(step)):
            needed.update(view.buffer for view in reads(step))
            kept.append(index)
    return kept[::-1]
