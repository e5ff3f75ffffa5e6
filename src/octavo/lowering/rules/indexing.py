"""Ops that read at computed positions. Each becomes a gather, whose indices are checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.layout import constant_pad, moves, require_axes
from octavo.lowering.values import Lazy
from octavo.program.dims import Dim, Shape, maximum, product
from octavo.program.expr import Expr, const, gather, load, rewrite, select
from octavo.program.functions import clamp
from octavo.program.views import positions, with_item

_MOST_NODES_GATHERED = 12


def gather_axes(
    c: Context, x: Any, shape: Shape, kept: Mapping[int, int], indices: Mapping[int, Expr]
) -> Lazy:
    """A tensor of `shape` read from `x`. Each axis of `x` is either `kept`, as the axis of the
    result that it maps to, or indexed by an expression over `shape`."""
    x = c.lazy(x)
    if any(x.shape[axis] == 0 for axis in indices):
        c.require(product(shape), "==", 0)
        return Lazy(shape, const(0, x.dtype))
    loads = all(node.op == "load" and node.view.buffer for node in x.nodes if node.view is not None)
    # Gathering each operand spares dequantizing a whole table to read a few of its rows.
    direct = loads and x.views and len(x.nodes) <= _MOST_NODES_GATHERED
    if not direct or x.is_by_rows or c.reads_totals(x):
        x = Lazy.of(x.stored or c.copy(x, x.memory_order()))

    def read(node: Expr) -> Expr:
        if node.view is None:
            return node
        strides: list[Dim] = [0] * len(shape)
        for axis, target in kept.items():
            strides[target] = node.view.strides[axis]
        view = replace(
            node.view,
            shape=(*shape, *(x.shape[axis] for axis in indices)),
            strides=(*strides, *(node.view.strides[axis] for axis in indices)),
        )
        return gather(view, list(indices.values()), c.name)

    return Lazy(shape, *rewrite([x.expr], read))


def new_positions(x: Lazy, axis: int, size: Dim) -> Lazy:
    """Each element's index along `axis`, in a tensor like `x` where that axis has `size`."""
    return Lazy.of(positions(with_item(x.shape, axis, size), axis))


def remap(c: Context, x: Lazy, axis: int, source: Lazy) -> Lazy:
    """Read `x` along `axis` at the positions `source`, which has the shape of the result."""
    kept = {other: other for other in range(x.rank) if other != axis % x.rank}
    result = gather_axes(c, x, source.shape, kept, {axis: source.expr})
    return replace(result, order=x.memory_order())


def _placed(c: Context, index: Any, shape: Shape, after: int) -> Expr:
    """`index` as an expression over `shape`, broadcast to the axes before the last `after`."""
    index = c.lazy(index)
    if index.dtype in ("bool", "uint8"):
        raise c.unsupported("it indexes by a mask, so the shape of the result depends on values")
    return c.expand(c.reshape(c.movable(index), (*index.shape, *[1] * after)), shape).expr.to(
        "int64"
    )


@moves("index_select")
def index_select(c: Context, x: Lazy, axis: int, index: Any) -> Lazy:
    require_axes(c, x)
    shape = with_item(x.shape, axis, index.shape[0] if index.shape else 1)
    return remap(c, x, axis, Lazy(shape, _placed(c, index, shape, x.rank - 1 - axis % x.rank)))


@lowers("embedding")
def embedding(c: Context, table: Any, ids: Any, *_: Any) -> Lazy:
    shape = (*ids.shape, table.shape[1])
    return gather_axes(c, table, shape, {1: len(ids.shape)}, {0: _placed(c, ids, shape, 1)})


@moves("gather")
def gather_along(c: Context, x: Lazy, axis: int, index: Any, sparse_grad: bool = False) -> Lazy:
    require_axes(c, x, index)
    for other in set(range(x.rank)) - {axis % x.rank}:
        c.require(x.shape[other], ">=", index.shape[other])
    return remap(c, x, axis, Lazy(index.shape, _placed(c, index, index.shape, 0)))


@moves("index _unsafe_index")
def index(c: Context, x: Lazy, indices: Sequence[Any]) -> Lazy:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    middle = c.broadcast_shape(*(each.shape for each in given.values()))
    rest = [axis for axis in range(x.rank) if axis not in given]
    before = min(given) if max(given) - min(given) + 1 == len(given) else 0
    sizes = [x.shape[axis] for axis in rest]
    shape = (*sizes[:before], *middle, *sizes[before:])
    kept = {axis: place + len(middle) * (place >= before) for place, axis in enumerate(rest)}
    places = {}
    for axis, each in given.items():
        place = _placed(c, each, shape, len(rest) - before)
        places[axis] = select(place < 0, place + c.number(x.shape[axis], shape, "int64"), place)
    return gather_axes(c, x, shape, kept, places)


@moves("flip")
def flip(c: Context, x: Lazy, axes: Sequence[int]) -> Lazy:
    if not (axes and x.rank):
        return x
    places = {
        axis: c.number(x.shape[axis] - 1, x.shape, "int64") - load(positions(x.shape, axis))
        for axis in (axis % x.rank for axis in axes)
    }
    kept = {axis: axis for axis in range(x.rank) if axis not in places}
    return replace(gather_axes(c, x, x.shape, kept, places), order=x.memory_order())


_BORDERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "replicate": lambda place, last: clamp(place, 0, last),
    "reflect": lambda place, last: last - abs(last - abs(place)),
    "circular": lambda place, last: place - place // (last + 1) * (last + 1),
}


@lowers("pad")
def pad(
    c: Context, x: Any, padding: Sequence[Dim], mode: str = "constant", value: Any = None
) -> Lazy:
    if mode == "constant":
        return constant_pad(c, x, padding, 0 if value is None else value)
    for axis, pair in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        x = _pad_from_border(c, x, -1 - axis, *pair, mode)
    return x


@moves()
def _pad_from_border(c: Context, x: Lazy, axis: int, before: Dim, after: Dim, mode: str) -> Lazy:
    if mode == "circular":  # It alone crops first, and wraps around what is left.
        cut = maximum(0, -before)
        x = c.narrow(x, axis, cut, x.shape[axis] - cut - maximum(0, -after))
        before, after = maximum(0, before), maximum(0, after)
    size = x.shape[axis]
    for width in (before, after) if mode != "replicate" else ():
        c.require(size, ">=", width + (mode == "reflect"))
    at = new_positions(x, axis, size + before + after)
    offset, last = (c.number(dim, at.shape, "int64") for dim in (before, size - 1))
    return remap(c, x, axis, Lazy(at.shape, _BORDERS[mode](at.expr - offset, last)))
