"""Ops that write at computed positions. The matching read finds and checks them."""

from collections.abc import Sequence
from typing import Any

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules import indexing
from octavo.lowering.values import Lazy
from octavo.program.dims import product
from octavo.program.steps import Scatter
from octavo.program.views import dense


def _places(x: Any) -> Lazy:
    """Each element's row-major position."""
    return Lazy.of(dense(None, "int64", x.shape))


def _write(c: Context, x: Any, places: Lazy, values: Any, accumulate: bool) -> Lazy:
    x = c.lazy(x)
    if 0 in places.shape:
        return x
    if accumulate and x.dtype == "bool":
        raise c.unsupported("there is no step that accumulates bools")
    values = c.expand(values, places.shape).map(lambda e: e.to(x.dtype))
    index, source = (
        c.store(c.reshape(each, (product(places.shape),))) for each in (places, values)
    )
    result = c.copy(x)
    whole = dense(result.buffer, x.dtype, (product(x.shape),))
    c.steps.append(Scatter(c.name, index, source, whole, accumulate))
    return Lazy.of(result)


@lowers("index_put")
def index_put(
    c: Context, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> Lazy:
    places = indexing.index(c, _places(x), indices)
    values = c.reshape(values, values.shape[max(0, len(values.shape) - places.rank) :])
    return _write(c, x, places, values, accumulate)


def _scatter(c: Context, x: Any, axis: int, index: Any, values: Any, accumulate: bool) -> Lazy:
    for own, size in enumerate(index.shape if getattr(values, "shape", ()) else ()):
        c.require(values.shape[own], ">=", size)
        values = c.narrow(values, own, 0, size)
    return _write(c, x, indexing.gather_along(c, _places(x), axis, index), values, accumulate)


@lowers("scatter")
def scatter(c: Context, x: Any, axis: int, index: Any, values: Any) -> Lazy:
    return _scatter(c, x, axis, index, values, accumulate=False)


@lowers("scatter_add")
def scatter_add(c: Context, x: Any, axis: int, index: Any, values: Any) -> Lazy:
    return _scatter(c, x, axis, index, values, accumulate=True)
