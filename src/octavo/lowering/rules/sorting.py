"""Sorting and top-k, from reductions. Equal values keep their order, and NaN is the largest."""

from typing import Any

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules import indexing, layout
from octavo.lowering.rules.reductions import reduce
from octavo.lowering.values import Lazy
from octavo.program.dims import Dim
from octavo.program.expr import Expr, load, select
from octavo.program.functions import is_nan, row_peak, row_sum
from octavo.program.views import positions

_MOST_PASSES = 16  # A few of the largest are found one by one, however long the row.
_LONGEST_COUNTED = 2048  # Ranking by counting is quadratic; PyTorch does better on longer rows.
_LAST = 2**32 - 1


def _ranks(c: Context, x: Lazy) -> Lazy:
    """How many of its row each value exceeds. 64 bits would leave a key no room for a position."""
    if not isinstance(length := x.shape[-1], int) or length > _LONGEST_COUNTED:
        raise c.unsupported(
            f"{x.dtype} is sorted only along a fixed axis of up to {_LONGEST_COUNTED}"
        )

    def exceeds(own: Expr, other: Expr) -> Expr:
        return ((own > other) | is_nan(own) & ~is_nan(other)).to("int32")

    pairs = c.combine(exceeds, layout.unsqueeze(c, x, -1), layout.unsqueeze(c, x, -2))
    return reduce(c, pairs, -1, False, lambda rows: [row_sum(rows.expr)])[0]


def _keys(c: Context, x: Lazy, descending: bool) -> Lazy:
    """Distinct int64 keys whose falling order is the wanted one: the value, then the position."""
    value = x.expr
    if x.dtype == "float32":
        bits = (value + 0.0).bits_as("int32")  # Adding 0 makes -0 equal to it.
        value = select(is_nan(value), 2**31 - 1, bits ^ (bits >> 31 & 2**31 - 1))
    elif x.dtype in ("int64", "float64"):
        value = _ranks(c, x).expr
    value = value.to("int64") if descending else ~value.to("int64")
    return c.settled(Lazy(x.shape, value << 32 | _LAST - load(positions(x.shape, -1))))


def _one_by_one(c: Context, keys: Lazy, count: int) -> Lazy:
    found: list[Lazy] = []
    for _ in range(count):
        rest = (
            c.combine(lambda k, bound: select(k < bound, k, -(2**63)), keys, found[-1])
            if found
            else keys
        )
        found += reduce(c, rest, -1, True, lambda rows: [row_peak(rows.expr)])
    return layout.cat(c, found, -1).map(lambda key: _LAST - (key & _LAST))


def _by_counting(c: Context, keys: Lazy, count: Dim) -> Lazy:
    def total(x: Lazy) -> Lazy:
        return reduce(c, x, -1, False, lambda rows: [row_sum(rows.expr)])[0]

    def ahead(own: Expr, other: Expr) -> Expr:
        return (other > own).to("int32")

    ranks = total(c.combine(ahead, layout.unsqueeze(c, keys, -1), layout.unsqueeze(c, keys, -2)))
    shape = (*keys.shape[:-1], count, keys.shape[-1])
    wanted, place = (load(positions(shape, axis)) for axis in (-2, -1))
    rank = c.expand(layout.unsqueeze(c, ranks, -2), shape).expr.to("int64")
    return total(Lazy(shape, select(rank.equals(wanted), place, 0)))


@lowers("topk")
def top(
    c: Context, x: Any, count: Dim, axis: int = -1, largest: bool = True, *_: Any
) -> list[Lazy]:
    layout.require_axes(c, x)
    x = layout.transpose(c, c.settled(x), axis, -1)
    length = x.shape[-1]
    c.require(length, ">=", count)
    if isinstance(count, int) and 0 < count <= _MOST_PASSES:
        places = _one_by_one(c, _keys(c, x, largest), count)
    elif isinstance(length, int) and 0 < length <= _LONGEST_COUNTED:
        places = _by_counting(c, _keys(c, x, largest), count)
    else:
        raise c.unsupported(
            f"only a fixed axis of up to {_LONGEST_COUNTED} elements is sorted natively"
        )
    places = c.settled(places)
    return [
        layout.transpose(c, y, axis, -1) for y in (indexing.gather_along(c, x, -1, places), places)
    ]


@lowers("sort")
def sort(
    c: Context, x: Any, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Lazy]:
    layout.require_axes(c, x)
    return top(c, x, x.shape[dim], dim, descending)
