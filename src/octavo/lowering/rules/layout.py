"""Ops that only change where elements are: views, and the copies that join or overwrite them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from octavo.graph.nodes import aten
from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.pointwise import common_dtype
from octavo.lowering.rules.quantized import with_storage
from octavo.lowering.values import Dequantized, Lazy, Quantized
from octavo.program.dims import Dim, Shape, ceil_divide, is_nonnegative, maximum, minimum, product
from octavo.program.views import View, with_item

_TO_THE_END = 2**63 - 1


def moves(*names: str) -> Callable[[Callable[..., Lazy]], Callable[..., Lazy]]:
    """Register a rule that moves the elements of its first operand. Integers stay integers."""

    def register(rule: Callable[..., Lazy]) -> Callable[..., Lazy]:
        @lowers(*names)
        @functools.wraps(rule)
        def keeping_integers(c: Context, x: Any, *args: Any, **kwargs: Any) -> Lazy:
            if isinstance(x, Quantized | Dequantized):
                source = x if isinstance(x, Quantized) else x.source
                return with_storage(c, x, rule(c, source.storage, *args, **kwargs))
            return rule(c, c.lazy(x), *args, **kwargs)

        return keeping_integers

    return register


def require_axes(c: Context, *tensors: Any) -> None:
    if not all(x.shape for x in tensors):
        raise c.unsupported("it names an axis of a tensor that has none")


@lowers("clone alias detach contiguous lift_fresh_copy")
def identity(c: Context, x: Any, **_: Any) -> Any:
    return x


@moves("reshape view _unsafe_view")
def reshape(c: Context, x: Lazy, shape: Sequence[Dim]) -> Lazy:
    if not isinstance(shape, Sequence):
        raise c.unsupported("it views the bits of one dtype as another")
    return c.reshape(x, _filled_in(shape, product(x.shape)))


def _filled_in(shape: Sequence[Dim], count: Dim) -> Shape:
    """`shape` without its -1, if it holds `count` elements."""
    known = product(size for size in shape if size != -1)
    return tuple(count // known if size == -1 else size for size in shape)


@lowers(aten.unflatten.int)
def unflatten(c: Context, x: Any, axis: int, sizes: Sequence[Dim]) -> Lazy:
    axis %= len(x.shape)
    return reshape(c, x, (*x.shape[:axis], *_filled_in(sizes, x.shape[axis]), *x.shape[axis + 1 :]))


@lowers(aten.flatten.using_ints)
def flatten(c: Context, x: Any, first: int = 0, last: int = -1) -> Lazy:
    shape = x.shape or (1,)
    first, stop = first % len(shape), last % len(shape) + 1
    return reshape(c, x, (*shape[:first], product(shape[first:stop]), *shape[stop:]))


@moves("permute")
def permute(c: Context, x: Lazy, order: Sequence[int]) -> Lazy:
    return c.permute(x, [axis % x.rank for axis in order])


@moves("transpose")
def transpose(c: Context, x: Lazy, first: int, second: int) -> Lazy:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return c.permute(x, order)


@moves("unsqueeze")
def unsqueeze(c: Context, x: Lazy, axis: int) -> Lazy:
    axis %= x.rank + 1
    return c.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@moves("squeeze")
def squeeze(c: Context, x: Lazy, axes: Sequence[int]) -> Lazy:
    for axis in axes:
        x = c.resize_axis(x, axis, 1)
    gone = {axis % x.rank for axis in axes}
    return c.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


@moves("expand")
def expand(c: Context, x: Lazy, shape: Sequence[Dim], implicit: bool = False) -> Lazy:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return c.expand(x, tuple(a if b == -1 else b for a, b in zip(own, shape, strict=True)))


def from_start(index: Dim, size: Dim) -> Dim:
    """Python's rule for an index that may be negative."""
    return index if is_nonnegative(index) else index + size * minimum(1, maximum(0, -index))


def _span(size: Dim, start: Dim | None, stop: Dim | None, step: Dim) -> tuple[Dim, Dim]:
    """Where a slice starts, and its length. An empty one may start past the end.

    Common lengths name `size` once, or the formula would double with each slice in a chain.
    """
    first, last = _place(start or 0, size), size if stop is None else _place(stop, size)
    if last == size and isinstance(start, int) and start < 0:
        length = minimum(size, -start)
    elif first == 0 and (last == size or is_nonnegative(last)):
        length = minimum(size, last)
    else:
        length = maximum(0, minimum(size, last) - maximum(0, first))
    # Spelled so, the length of a single place is known to broadcast.
    return maximum(0, first), minimum(1, length) if last - first == 1 else ceil_divide(length, step)


def _place(index: Dim, size: Dim) -> Dim:
    if isinstance(index, int) and index >= _TO_THE_END:
        return size
    return index if size - index in (0, 1) else from_start(index, size)


@moves("slice")
def slice_axis(
    c: Context, x: Lazy, axis: int = 0, start: Any = None, stop: Any = None, step: Dim = 1
) -> Lazy:
    size = x.shape[axis]
    at_an_end = (start or 0, stop) in ((0, 1), (-1, None), (-1, _TO_THE_END))
    if at_an_end and size != 0:
        return _one(c, x, axis, start or 0)  # Views are simpler where the length is exactly 1.
    return c.narrow(x, axis, *_span(size, start, stop, step), step)


@moves("select")
def select(c: Context, x: Lazy, axis: int, index: Dim) -> Lazy:
    return squeeze(c, _one(c, x, axis, index), [axis])


def _one(c: Context, x: Lazy, axis: int, index: Dim) -> Lazy:
    return c.narrow(x, axis, _inside(c, index, x.shape[axis]), 1)


def _inside(c: Context, index: Dim, size: Dim) -> Dim:
    index = from_start(index, size)
    c.require(index, ">=", 0)
    c.require(size, ">=", index + 1)
    return index


@lowers("split_with_sizes")
def split(c: Context, x: Any, sizes: Sequence[Dim], axis: int = 0) -> list[Lazy]:
    x = x if isinstance(x, Dequantized) else c.settled(x)
    c.require(sum(sizes), "==", x.shape[axis])
    return [_part(c, x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@moves()
def _part(c: Context, x: Lazy, axis: int, start: Dim, length: Dim) -> Lazy:
    return c.narrow(x, axis, start, length)


@moves("unfold")
def unfold(c: Context, x: Lazy, axis: int, size: Dim, step: Dim) -> Lazy:
    require_axes(c, x)
    c.require(x.shape[axis], ">=", size)

    def windows(view: View) -> View:
        starts = view.narrow(axis, 0, (view.shape[axis] - size) // step + 1, step)
        return replace(
            starts, shape=(*starts.shape, size), strides=(*starts.strides, view.strides[axis])
        )

    return c.rearrange(c.settled(x), windows)


@moves("as_strided")
def as_strided(
    c: Context, x: Lazy, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None = None
) -> Lazy:
    """Capture has put the axes of `x` in the order that they had in memory."""
    flat = c.dense_along(c.reshape(x, (product(x.shape),)), 0)
    strides = tuple(0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
    view = replace(flat, shape=tuple(shape), strides=strides, offset=flat.offset + (offset or 0))
    c.require(flat.offset + flat.shape[0], ">=", view.last_index() + 1)
    return Lazy.of(view)


@moves("diagonal")
def diagonal(c: Context, x: Lazy, offset: int = 0, first: int = 0, second: int = 1) -> Lazy:
    axes = [first % x.rank, second % x.rank]
    x = c.permute(x, [axis for axis in range(x.rank) if axis not in axes] + axes)
    down, right = max(0, -offset), max(0, offset)
    length = maximum(0, minimum(x.shape[-2] - down, x.shape[-1] - right))

    def along(view: View) -> View:
        view = view.narrow(-2, down, length).narrow(-1, right, length)
        return replace(
            view, shape=view.shape[:-1], strides=(*view.strides[:-2], sum(view.strides[-2:]))
        )

    return c.rearrange(x, along)


@moves("repeat")
def repeat(c: Context, x: Lazy, counts: Sequence[Dim]) -> Lazy:
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    x = c.reshape(x, tuple(n for _, size in pairs for n in (1, size)))
    x = c.expand(x, tuple(n for pair in pairs for n in pair))
    return c.reshape(x, tuple(map(product, pairs)))


def _regroup(c: Context, x: Lazy, parts: Sequence[Dim], order: Sequence[int], *shape: Dim) -> Lazy:
    """Split the last three axes into `parts`, reorder those, and merge them into `shape`."""
    lead = x.shape[:-3]
    x = c.reshape(x, (*lead, *parts))
    x = c.permute(x, [*range(len(lead)), *(len(lead) + axis for axis in order)])
    return c.reshape(x, (*lead, *shape))


@moves("pixel_shuffle")
def pixel_shuffle(c: Context, x: Lazy, r: int) -> Lazy:
    channels, height, width = x.shape[-3] // r**2, *x.shape[-2:]
    parts = channels, r, r, height, width
    return _regroup(c, x, parts, (0, 3, 1, 4, 2), channels, height * r, width * r)


@moves("pixel_unshuffle")
def pixel_unshuffle(c: Context, x: Lazy, r: int) -> Lazy:
    channels, height, width = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    x = c.resize_axis(c.resize_axis(x, -2, height * r), -1, width * r)
    parts = channels, height, r, width, r
    return _regroup(c, x, parts, (0, 2, 4, 1, 3), channels * r * r, height, width)


@lowers("cat")
def cat(c: Context, tensors: Sequence[Any], axis: int = 0) -> Lazy:
    rank = max(len(x.shape) for x in tensors)
    for x in tensors:
        if len(x.shape) < rank:  # PyTorch passes over a tensor of shape (0,).
            c.require(x.shape[0], "==", 0)
    parts = [c.lazy(x) for x in tensors if len(x.shape) == rank]
    first, axis = parts[0], axis % rank
    dtype = common_dtype(c, *tensors)
    if isinstance(first, Dequantized) and all(_same_grid(first, x) for x in parts):
        joined = cat(c, [x.source.storage for x in parts if isinstance(x, Dequantized)], axis)
        return with_storage(c, first, joined)
    columns = enumerate(zip(*(x.shape for x in parts), strict=True))
    shape = tuple(sum(sizes) if index == axis else c.agree(*sizes) for index, sizes in columns)
    result = c.temporary(dtype, shape, parts[-1].memory_order())
    start: Dim = 0
    for x in parts:
        x = c.expand(x, with_item(shape, axis, x.shape[axis]))
        c.write((result.narrow(axis, start, x.shape[axis]), x.map(lambda e: e.to(dtype))))
        start += x.shape[axis]
    return Lazy.of(result)


def _same_grid(a: Dequantized, b: Lazy) -> bool:
    def grid(x: Dequantized) -> tuple[object, ...]:
        return x.scale, x.zero_point, x.source.dtype, x.source.limits

    return isinstance(b, Dequantized) and grid(a) == grid(b)


@lowers("slice_scatter")
def slice_scatter(
    c: Context, x: Any, part: Any, axis: int = 0, start: Any = None, stop: Any = None, step: Dim = 1
) -> Lazy:
    x = c.lazy(x)
    result = c.copy(x, x.memory_order())
    target = result.narrow(axis, *_span(x.shape[axis], start, stop, step), step)
    c.write((target, c.expand(part, target.shape).map(lambda e: e.to(x.dtype))))
    return Lazy.of(result)


@lowers("select_scatter")
def select_scatter(c: Context, x: Any, part: Any, axis: int, index: Dim) -> Lazy:
    index = _inside(c, index, x.shape[axis])
    return slice_scatter(c, x, unsqueeze(c, part, axis), axis, index, index + 1)


@lowers("constant_pad_nd")
def constant_pad(c: Context, x: Any, padding: Sequence[Dim], value: Any = 0) -> Lazy:
    """A negative padding crops."""
    if isinstance(x, Dequantized) and value == 0:
        return with_storage(c, x, constant_pad(c, x.source.storage, padding, x.zero_point))
    x = c.lazy(x)
    order, shape, starts = x.memory_order(), x.shape, {}
    for index in range(0, len(padding), 2):
        axis, (before, after) = -1 - index // 2, padding[index : index + 2]
        shape, starts[axis] = (
            with_item(shape, axis, shape[axis] + before + after),
            maximum(0, before),
        )
        cut_before, cut_after = maximum(0, -before), maximum(0, -after)
        x = c.narrow(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
    target = result = c.copy(c.expand(value, shape).map(lambda e: e.to(x.dtype)), order)
    for axis, start in starts.items():
        target = target.narrow(axis, start, x.shape[axis])
    c.write((target, x))
    return Lazy.of(result)
