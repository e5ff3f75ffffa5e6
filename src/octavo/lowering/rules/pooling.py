"""Max and average pooling. Dequantized inputs are pooled as integers."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from octavo.graph.capture.windows import for_each_axis
from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.indexing import gather_axes
from octavo.lowering.rules.quantized import quantized_before_maximum, with_storage
from octavo.lowering.values import Dequantized, Lazy
from octavo.program import dims
from octavo.program.accumulators import INT32_MAX, input_reach
from octavo.program.dims import Dim, Shape, ceil_divide, product
from octavo.program.expr import Expr, load, maximum, minimum, select, total
from octavo.program.functions import row_sum
from octavo.program.steps import Pool, Store, Window
from octavo.program.views import dense, positions, with_item


def _integers(x: Lazy) -> Lazy | None:
    if isinstance(x, Dequantized) and x.source.storage.dtype in ("uint8", "int16"):
        return x.source.storage
    return None


def _sums_fit(x: Lazy, taps: Dim) -> bool:
    """Whether a window of integers adds up in int32. A free one of bytes does, to 8M taps."""
    if not isinstance(x, Dequantized):
        return False
    dtype = x.source.storage.dtype
    if not isinstance(taps, int):
        return dtype == "uint8"
    return all(taps * input_reach(dtype, zero) <= INT32_MAX for zero in (0, x.zero_point))


def _pool(c: Context, x: Lazy, op: Literal["max", "sum"], window: Window) -> Lazy:
    if x.dtype not in ("uint8", "int16", "float32"):
        raise c.unsupported(f"there is no step that pools {x.dtype} tensors")
    c.require_elements(x.shape[1:])
    axes = len(window.kernel)
    lead, spatial = x.shape[:-axes], x.shape[-axes:]
    channels = lead[-1] if isinstance(lead[-1], int) else 1
    batch = product(lead) // channels
    order = [0, *range(2, axes + 2), 1]
    source = c.dense_along(c.reshape(x, (batch, channels, *spatial)), 1).permute(order)
    running = total("float32" if x.dtype == "float32" else "int32")
    value = running.to(x.dtype) if op == "max" else running
    result = c.temporary(value.dtype, (batch, channels, *window.output), order)
    store = Store(
        dense(result.buffer, value.dtype, (batch * product(window.output), channels)), value
    )
    c.steps.append(Pool(c.name, source, op, store, window))
    return c.reshape(Lazy.of(result), (*lead, *window.output))


def _window(
    c: Context, sizes: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Window:
    kernel, stride, padding, dilation = (
        tuple(for_each_axis(x, len(sizes))) for x in (kernel, stride or kernel, padding, dilation)
    )
    if not all(isinstance(number, int) for number in padding + dilation):
        raise c.unsupported("its padding depends on the input")
    output = []
    for size, taps, step, pad, gap in zip(sizes, kernel, stride, padding, dilation, strict=True):
        room = size + 2 * pad - gap * (taps - 1) - 1
        count = room // step + 1
        if ceil_mode:  # The last window must start inside the input or its left padding.
            count = dims.minimum(ceil_divide(room, step) + 1, ceil_divide(size + pad, step))
        c.require(count, ">=", 1)
        output.append(count)
    return Window(kernel, stride, dilation, padding, (1,) * len(sizes), tuple(output))


def max_pool(
    axes: int,
    c: Context,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Lazy:
    x = c.lazy(x)
    window = _window(c, x.shape[-axes:], kernel, stride, padding, dilation, ceil_mode)
    x = x if _integers(x) else quantized_before_maximum(c, x, window)
    integers = _integers(x)
    return (
        with_storage(c, x, _pool(c, integers, "max", window))
        if integers
        else _pool(c, x, "max", window)
    )


def average_pool(
    axes: int,
    c: Context,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Lazy:
    x = c.lazy(x)
    window = _window(c, x.shape[-axes:], kernel, stride, padding, 1, ceil_mode)
    integers = _integers(x) if _sums_fit(x, product(window.kernel)) else None
    sums = _pool(c, integers or x, "sum", window)

    def taps(with_padding: bool) -> Expr:
        """How many taps of each window fall on the input, or on the padded input."""
        if not ceil_mode and (with_padding or not any(window.padding)):
            return c.number(product(window.kernel), sums.shape, "int32")
        counts = []
        for axis in range(-axes, 0):
            size, extent, step = (
                c.number(dim[axis], sums.shape, "int64")
                for dim in (x.shape, window.kernel, window.stride)
            )
            start = load(positions(sums.shape, axis)) * step - window.padding[axis]
            margin = window.padding[axis] * with_padding
            counts.append(minimum(start + extent, size + margin) - maximum(start, -margin))
        return functools.reduce(operator.mul, counts).to("int32")

    value = sums.expr
    if integers:
        scale = c.spread(np.array(x.scale, np.float32), sums.shape).expr
        value = (value - taps(False) * x.zero_point).to("float32") * scale
    return Lazy(sums.shape, value / (divisor_override or taps(count_include_pad).to("float32")))


def mean_over(c: Context, x: Lazy, axes: int) -> Lazy:
    """The mean over the last `axes` axes, which are kept with size 1."""
    return average_pool(axes, c, x, x.shape[-axes:])


def adaptive_average_pool(c: Context, x: Any, sizes: Sequence[Dim]) -> Lazy:
    x = c.lazy(x)
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    kernel = [dims.exact_quotient(have, want) for have, want in pairs]
    if None not in kernel:
        return average_pool(len(sizes), c, x, kernel)
    for axis, (_, want) in enumerate(pairs, x.rank - len(sizes)):
        x = _uneven_mean(c, x, axis, want)
    return x


def _uneven_mean(c: Context, x: Lazy, axis: int, count: Dim) -> Lazy:
    """Average `count` windows along `axis`, whose lengths may differ by one."""
    shape = (*with_item(x.shape, axis, count), x.shape[axis] // count + 2)
    have, want = (c.number(size, shape, "int64") for size in (x.shape[axis], count))
    window = load(positions(shape, axis))
    start, stop = window * have // want, ((window + 1) * have + want - 1) // want
    place = start + load(positions(shape, -1))
    kept = {other: other for other in range(x.rank) if other != axis}
    taps = gather_axes(c, x, shape, kept, {axis: minimum(place, stop - 1)})
    mean = row_sum(select(place < stop, taps.expr, 0.0)) / (stop - start).to("float32")
    result = c.temporary("float32", (*shape[:-1], 1))
    c.write((result, Lazy(shape, mean)))
    return c.reshape(Lazy.of(result), shape[:-1])


for _axes in (1, 2, 3):
    lowers(f"max_pool{_axes}d")(functools.partial(max_pool, _axes))
    lowers(f"avg_pool{_axes}d")(functools.partial(average_pool, _axes))
    lowers(f"adaptive_avg_pool{_axes}d")(adaptive_average_pool)
lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")(adaptive_average_pool)
