"""What a tensor of the graph is while it is being lowered.

Most are `Lazy`: an expression over views, which costs nothing until a step needs it in memory.
Pointwise ops grow the expression and layout ops change its views, so both fuse by themselves.
Subclasses add what integer kernels need to know. An op that ignores that is still right.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from octavo.program.dims import Shape, typical
from octavo.program.expr import ROW_OPS, Expr, load, nodes, rewrite
from octavo.program.views import View


@dataclass(frozen=True, eq=False)
class Lazy:
    """`order` is the memory order to use if it is stored, where its views do not tell."""

    shape: Shape
    expr: Expr
    order: tuple[int, ...] = field(default=(), kw_only=True)

    @staticmethod
    def of(view: View) -> "Lazy":
        return Lazy(view.shape, load(view))

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def nodes(self) -> list[Expr]:
        return nodes([self.expr])

    @property
    def views(self) -> list[View]:
        return [node.view for node in self.nodes if node.view is not None]

    @property
    def stored(self) -> View | None:
        """The view that holds it, if it is in memory as it stands."""
        view = self.expr.view if self.expr.op == "load" else None
        return view if view is not None and view.buffer is not None else None

    @property
    def is_by_rows(self) -> bool:
        """Whether its expression reduces along the last axis, which must then stay last."""
        return any(node.op in ROW_OPS for node in self.nodes)

    def memory_order(self) -> tuple[int, ...]:
        """That of its largest operand, so that a channels-last tensor stays channels-last."""
        if self.order:
            return self.order
        heads = [head(view, self.rank) for view in self.views if view.buffer is not None]
        spanning = [view for view in heads if _reach(view) == math.prod(map(typical, self.shape))]
        return (
            spanning[0].axis_order() if spanning and not self.is_by_rows else (*range(self.rank),)
        )

    def map(self, function: Callable[[Expr], Expr]) -> "Lazy":
        return Lazy(self.shape, function(self.expr), order=self.order)

    def rearranged(self, change: Callable[[View], View | None]) -> "Lazy | None":
        """Apply a change of layout to each view, or give None if one cannot take it."""
        template = change(View(None, "int64", self.shape, (0,) * self.rank))
        moved = {view: change(head(view, self.rank)) for view in self.views}
        if template is None or None in moved.values():
            return None

        def move(node: Expr) -> Expr:
            if node.view is None or (new := moved[node.view]) is None:
                return node
            shape, strides = node.view.shape[self.rank :], node.view.strides[self.rank :]
            view = replace(new, shape=new.shape + shape, strides=new.strides + strides)
            return replace(node, view=view)

        return Lazy(template.shape, *rewrite([self.expr], move))


@dataclass(frozen=True, eq=False)
class Quantized(Lazy):
    """Integers within `limits`, held in `storage` plus `shift`: kernels read int8 as uint8."""

    storage: Lazy
    shift: int
    limits: tuple[int, int]


class Term(NamedTuple):
    """`(integers - zero_point) * scale`, where `scale` broadcasts."""

    integers: Lazy
    zero_point: int
    scale: np.ndarray


@dataclass(frozen=True, eq=False)
class Scaled(Lazy):
    """Floats that are a sum of terms, clamped. Quantizing them needs no float in between."""

    terms: tuple[Term, ...]
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True, eq=False)
class Dequantized(Scaled):
    """The floats that `source` stands for, with one scale and zero point."""

    source: Quantized = field(kw_only=True)

    @property
    def scale(self) -> float:
        return float(self.terms[0].scale)

    @property
    def zero_point(self) -> int:
        """That of the storage."""
        return self.terms[0].zero_point


@dataclass(frozen=True, eq=False)
class DequantizedRows(Lazy):
    source: Quantized
    scales: Lazy


class Weight(NamedTuple):
    """A dequantized constant. `scales` and `zero_points` broadcast against `integers`."""

    integers: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape

    def floats(self) -> np.ndarray:
        return (self.integers.astype(np.int64) - self.zero_points).astype(np.float32) * self.scales


def head(view: View, rank: int) -> View:
    """The view without the axes that a gather indexes."""
    return replace(view, shape=view.shape[:rank], strides=view.strides[:rank])


def _reach(view: View) -> int:
    return math.prod(typical(n) for n, s in zip(view.shape, view.strides, strict=True) if s != 0)
