"""Expressions: what a step computes for each element, built from a few exact primitives.

Engines implement the primitives of `OPS` and nothing else. Everything above them, from `exp` to
LayerNorm, is spelled out in `functions.py` and stored spelled out, so that a saved model keeps its
bits. `docs/arithmetic.md` defines each primitive.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from octavo.program.views import FLOATS, ITEM_SIZES, View

Operand: TypeAlias = "Expr | float"

_SINGLE = ("float32",)
_INTEGER = ("uint8", "int8", "int16", "int32", "int64")
_NUMBER = (*_INTEGER, *FLOATS)
_WIDE = ("int32", "int64", *FLOATS)
_ANY = tuple(ITEM_SIZES)


class Rule(NamedTuple):
    """A primitive takes `conditions` bools, then `arity` values of one of `dtypes`."""

    arity: int
    dtypes: tuple[str, ...]
    result: str | None = None  # None: the values' dtype. "any": the node says.
    conditions: int = 0


REDUCTIONS = {
    "sum": Rule(1, _WIDE),
    "product": Rule(1, _WIDE),
    "peak": Rule(1, _WIDE),
    "peak_group": Rule(1, _SINGLE),
    "long_sum": Rule(1, _SINGLE),
}
SCANS = {"running_sum": Rule(1, _WIDE), "long_running_sum": Rule(1, _SINGLE)}
ROW_OPS = {**REDUCTIONS, **SCANS, "hadamard": Rule(1, _SINGLE)}
LONG_SUMS = ("long_sum", "long_running_sum")  # They add float32 values in a wider total.
HADAMARD_BLOCK = 16
CHECKS = {"check_number": Rule(1, _ANY, conditions=1), "check_divisor": Rule(1, _ANY, conditions=1)}
OPS = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), Rule(2, _NUMBER)),
    **dict.fromkeys(("neg", "abs", "sqrt", "floor", "round"), Rule(1, FLOATS)),
    **dict.fromkeys(("and", "or", "xor"), Rule(2, ("bool", *_INTEGER))),
    **dict.fromkeys(("shl", "shr", "floordiv"), Rule(2, ("int32", "int64"))),
    **dict.fromkeys(("lt", "le", "eq"), Rule(2, _NUMBER, "bool")),
    "nearest": Rule(1, _SINGLE, "int32"),
    **dict.fromkeys(("div", "fmod"), Rule(2, FLOATS)),
    "fma": Rule(3, _SINGLE),
    **dict.fromkeys(("select", "rarely"), Rule(2, _ANY, conditions=1)),
    "cast": Rule(1, _ANY, "any"),
    "bitcast": Rule(1, _WIDE, "any"),
    **ROW_OPS,
    **CHECKS,
}


def _operator(op: str, swap: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A node of a DAG. Besides `OPS` there are four kinds:

    const   `number`.
    load    the element of `view`, which has the step's shape.
    gather  the element of `view`, which has one more axis for each argument, its checked index.
    total   the sum or maximum that the step has just formed, the `number`th of several.

    `source` names the module that a gather or a check came from, for its error message.
    """

    op: str
    dtype: str
    args: tuple["Expr", ...] = ()
    view: View | None = None
    number: float = 0
    source: str = ""

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __floordiv__ = _operator("floordiv")
    equals = _operator("eq")

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def __neg__(self) -> "Expr":
        return apply("neg", self) if self.is_float else 0 - self

    def __abs__(self) -> "Expr":
        return apply("abs", self) if self.is_float else maximum(self, -self)

    def __invert__(self) -> "Expr":
        return self ^ (1 if self.dtype == "bool" else -1)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value yet; use select")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"

    def to(self, dtype: str) -> "Expr":
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def bits_as(self, dtype: str) -> "Expr":
        return Expr("bitcast", dtype, (self,))


def const(number: float, dtype: str = "float32") -> Expr:
    with np.errstate(all="ignore"):
        return Expr("const", dtype, number=np.array(number).astype(dtype).item())


def load(view: View) -> Expr:
    return Expr("load", view.dtype, view=view)


def gather(view: View, indices: Sequence[Expr], source: str = "") -> Expr:
    return Expr("gather", view.dtype, tuple(i.to("int64") for i in indices), view, source=source)


def total(dtype: str, number: int = 0) -> Expr:
    return Expr("total", dtype, number=number)


def apply(op: str, *operands: Operand, source: str = "") -> Expr:
    """Make a primitive's node. Python numbers take the dtype of the expressions beside them."""
    rule = OPS[op]
    dtypes = [x.dtype for x in operands[rule.conditions :] if isinstance(x, Expr)]
    dtype = dtypes[0] if dtypes else "float32"
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    return Expr(op, rule.result or dtype, args, source=source)


def maximum(a: Operand, b: Operand) -> Expr:
    """`a if a > b else b`, so a NaN passes through `b` only."""
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """`a if a < b else b`, so a NaN passes through `b` only."""
    return apply("min", a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """`a * b + c`. Only float32 rounds it once."""
    fused = apply("fma", a, b, c)
    return fused if fused.dtype == "float32" else fused.args[0] * fused.args[1] + fused.args[2]


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    return apply("select", condition, a, b)


def rarely(condition: Expr, rare: Operand, usual: Operand) -> Expr:
    """A `select` whose first arm is costly, and which an engine may skip where none takes it."""
    return apply("rarely", condition, rare, usual)


def nodes(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node once, arguments first. The walk does not look behind nodes that `stop` accepts."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []
    unvisited = [iter(roots)]  # The roots, then the arguments of each node on the path.
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                if node.args and (stop is None or not stop(node)):
                    path.append(node)
                    unvisited.append(iter(node.args))
                    break
                order.append(node)
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild from the leaves up, passing each node through `change`. Sharing is kept."""
    new: dict[Expr, Expr] = {}
    for node in nodes(roots):
        args = tuple(new[arg] for arg in node.args)
        same = all(a is b for a, b in zip(args, node.args, strict=True))
        copy = node if same else Expr(node.op, node.dtype, args, node.view, 0, node.source)
        new[node] = change(copy)
    return [new[root] for root in roots]


def varying(roots: Iterable[Expr], axis: int) -> set[Expr]:
    """The nodes that can change along `axis`, which reductions take to be theirs."""
    found: set[Expr] = set()
    for node in nodes(roots):
        moves = node.view is not None and node.view.strides[axis] != 0
        inherits = node.op not in REDUCTIONS and any(arg in found for arg in node.args)
        if moves or inherits or node.op in ("total", "hadamard", *SCANS):
            found.add(node)
    return found
