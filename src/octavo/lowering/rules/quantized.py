"""The quantize and dequantize ops. `docs/arithmetic.md` gives their formulas."""

from typing import Any, cast

import numpy as np
import torch

from octavo.graph import ops
from octavo.graph.nodes import aten, constant, op_names, readers
from octavo.graph.watches import ClippingWatch
from octavo.lowering.context import Context, lowers
from octavo.lowering.values import (
    Dequantized,
    DequantizedRows,
    Lazy,
    Quantized,
    Scaled,
    Term,
    Weight,
)
from octavo.lowering.watching import watch_clipping
from octavo.program.dims import fixed, product
from octavo.program.expr import Expr, apply
from octavo.program.quantization import centred, quantize_rows, require_number, round_to_grid
from octavo.program.steps import Window
from octavo.program.tallies import MOST_EXCESS

_CHANNELS_LAST_READERS = ("convolution", "pool")


def _storage(dtype: str) -> tuple[str, int]:
    """The dtype in which integers are held, and what is added to them."""
    return ("uint8", 128) if dtype == "int8" else (dtype, 0)


def _quantized(storage: Lazy, dtype: str, limits: tuple[int, int]) -> Quantized:
    shift = _storage(dtype)[1]
    value = (storage.expr ^ shift).to(dtype) if shift else storage.expr
    return Quantized(storage.shape, value, storage, shift, limits)


def _as_quantized(c: Context, x: Any) -> Quantized:
    if isinstance(x, Quantized):
        return x
    x = c.lazy(x)
    dtype, shift = _storage(x.dtype)
    storage = x.map(lambda e: e.to(dtype) ^ shift) if shift else x
    return _quantized(storage, x.dtype, (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))


def with_storage(c: Context, like: Quantized | Dequantized, storage: Lazy) -> Lazy:
    """A tensor on the same grid as `like`, with other integers."""
    if isinstance(like, Quantized):
        return _quantized(storage, like.dtype, like.limits)
    source = _quantized(storage, like.source.dtype, like.source.limits)
    return _dequantized(c, source, like.terms[0].scale, like.zero_point)


def _round(steps: Expr, zero_point: Expr | int, low: int, high: int, dtype: str) -> Expr:
    """`steps` on the grid of `dtype`, as stored."""
    held, shift = _storage(dtype)
    return round_to_grid(steps, zero_point + shift, low + shift, high + shift, held)


def _readers_order(c: Context, x: Lazy) -> tuple[int, ...]:
    """The memory order that the ops behind this quantize node read without a copy."""
    targets = [str(op.target) for dequantize in c.node.users for op in dequantize.users]
    if x.rank > 2 and any(name in target for target in targets for name in _CHANNELS_LAST_READERS):
        return (0, *range(2, x.rank), 1)
    return (*range(x.rank),) if any("linear.default" in t for t in targets) else x.memory_order()


def _is_rectified(node: Any) -> bool:
    """Whether it comes from a ReLU, and so needs no watch below 0."""
    if node.target is aten.mul.Tensor:
        gain = constant(node.graph.owning_module, node.args[1])
        return gain is not None and bool((gain >= 0).all()) and _is_rectified(node.args[0])
    return not {"relu", "relu6"}.isdisjoint(op_names(node))


@lowers(ops.quantize_per_tensor)
def quantize_per_tensor(
    c: Context,
    x: Any,
    scale: float,
    zero_point: int,
    low: int,
    high: int,
    dtype: torch.dtype,
    watch: ClippingWatch | None = None,
) -> Quantized:
    x, name, step = c.lazy(x), c.dtype(dtype), np.float32(scale)
    if isinstance(x, Dequantized):
        source = x.source
        same = (x.scale, x.zero_point - source.shift, source.dtype) == (step, zero_point, name)
        if same and low <= source.limits[0] and source.limits[1] <= high:
            return source
    with np.errstate(all="ignore"):
        inverse = np.float32(1) / step
        ratios = (
            [np.float32(term.scale) / step for term in x.terms] if isinstance(x, Scaled) else []
        )
        # With a huge ratio two terms could be infinities of either sign, and their sum NaN.
        if isinstance(x, Scaled) and all((abs(ratio) < 2.0**64).all() for ratio in ratios):
            parts = [
                centred(term.integers.expr, term.zero_point) * c.spread(ratio, x.shape).expr
                for term, ratio in zip(x.terms, ratios, strict=True)
            ]
            steps = sum(parts[1:], parts[0])
            ends = (
                np.rint(np.array([x.low, x.high], np.float32) * inverse).astype(float) + zero_point
            )
        else:
            steps = require_number(x.expr, c.name) * c.spread(inverse, x.shape).expr
            ends = np.array([-np.inf, np.inf])
    floor, ceiling = map(int, np.clip(ends, low, high))
    integers = Lazy(x.shape, _round(steps, zero_point, floor, ceiling, name))
    view = c.store(integers, _readers_order(c, x))
    ends[0] = max(ends[0], zero_point if _is_rectified(c.node.args[0]) else -np.inf)
    own = np.clip(ends, floor - MOST_EXCESS, ceiling + MOST_EXCESS)
    own = min(int(own[0]), floor), max(int(own[1]), ceiling)
    watch = watch or c.node.meta.get("clipping")
    if watch and own != (floor, ceiling) and name != "int32":
        watch_clipping(c, view, watch, scale, *(end + _storage(name)[1] for end in own))
    return _quantized(Lazy.of(view), name, (low, high))


@lowers(ops.dequantize_per_tensor)
def dequantize_per_tensor(c: Context, q: Any, scale: float, zero_point: int) -> Lazy | Weight:
    step = np.array(scale, np.float32)
    if isinstance(q, np.ndarray):
        return Weight(q, step, np.array(zero_point))
    source = _as_quantized(c, q)
    return _dequantized(c, source, step, zero_point + source.shift)


def quantized_before_maximum(c: Context, x: Lazy, window: Window) -> Lazy:
    """`x` as the one reader of its max pool would quantize it: the same, in fewer bytes.

    Only after a ReLU: a value far below the range, which the pool drops, would count as clipped.
    Bytes need none of this, since the pool shares their observer.
    """
    reader, *others = readers(c.node) or [c.node]
    if others or reader.target is not ops.quantize_per_tensor or "level" in c.node.meta:
        return x
    if x.dtype != "float32" or not _is_rectified(c.node.args[0]) or not _reads_all(window):
        return x
    scale, zero_point, low, high, dtype = cast(Any, reader.args[1:])
    if dtype is not torch.int16:
        return x
    if watch := reader.meta.get("clipping"):
        stride, taps = (fixed(product(each)) for each in (window.stride, window.kernel))
        # A clipped value shows in that many windows.
        watch = ClippingWatch(watch.allowance * stride / taps, watch.values * stride)
    integers = quantize_per_tensor(c, x, scale, zero_point, low, high, dtype, watch)
    return _dequantized(c, integers, np.array(scale, np.float32), zero_point + integers.shift)


def _reads_all(window: Window) -> bool:
    """Whether the windows are fixed, and leave no gaps."""
    sizes = zip(window.kernel, window.stride, window.dilation, strict=True)
    return all(
        isinstance(taps, int) and isinstance(step, int) and taps >= step and gap == 1
        for taps, step, gap in sizes
    )


def _dequantized(c: Context, source: Quantized, scale: np.ndarray, stored_zero: int) -> Dequantized:
    value = centred(source.storage.expr, stored_zero) * c.spread(scale, source.shape).expr
    term = Term(source.storage, stored_zero, scale)
    return Dequantized(source.shape, value, (term,), source=source)


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))


@lowers(ops.quantize_per_channel)
def quantize_per_channel(
    c: Context, x: Any, scales: Any, zero_points: Any, axis: int, low: int, high: int, dtype: Any
) -> Quantized:
    x, name = c.resize_axis(x, axis, len(scales)), c.dtype(dtype)
    inverses = c.spread(_along(np.float32(1) / scales, axis, x.rank), x.shape)
    points = c.spread(_along(zero_points.astype(np.int32), axis, x.rank), x.shape)
    steps = require_number(x.expr, c.name) * inverses.expr
    integers = Lazy(x.shape, _round(steps, points.expr, low, high, name))
    return _quantized(c.settled(integers), name, (low, high))


@lowers(ops.dequantize_per_channel)
def dequantize_per_channel(c: Context, q: Any, scales: Any, zero_points: Any, axis: int) -> Any:
    scales, points = (_along(values, axis, len(q.shape)) for values in (scales, zero_points))
    if isinstance(q, np.ndarray):
        return Weight(q, scales, points)
    return c.combine(lambda q, scale, point: centred(q, point) * scale, q, scales, points)


def _as_rows(c: Context, x: Any) -> Lazy:
    """What is still to do with a product's sums is left to its epilogue."""
    x = c.lazy(x)
    return Lazy.of(c.dense_along(x, -1)) if c.reads_totals(x) else x


def rotate(c: Context, x: Any) -> Lazy:
    x = _as_rows(c, x)
    return Lazy(x.shape, apply("hadamard", x.expr))


@lowers(ops.quantize_per_row)
def quantize_per_row(
    c: Context, x: Any, quant_max: int, group_norm: float, dtype: torch.dtype
) -> tuple[Quantized, Lazy]:
    x, name = _as_rows(c, x), c.dtype(dtype)
    held, shift = _storage(name)
    integers, scale = quantize_rows(x.expr, quant_max, group_norm, shift, c.name)
    storage, scales = c.temporary(held, x.shape), c.temporary("float32", (*x.shape[:-1], 1))
    c.write((storage, Lazy(x.shape, integers.to(held))), (scales, Lazy(x.shape, scale)))
    return _quantized(Lazy.of(storage), name, (-quant_max, quant_max)), Lazy.of(scales)


@lowers(ops.dequantize_per_row)
def dequantize_per_row(c: Context, q: Any, scales: Any) -> Lazy:
    value = c.combine(lambda q, scale: q.to("float32") * scale, q, scales)
    return DequantizedRows(value.shape, value.expr, _as_quantized(c, q), c.lazy(scales))
