"""Kernels whose windows keep the channels apart: pooling and depthwise convolution."""

from collections.abc import Callable

import numpy as np

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel, Split, Workshop, round_up, split_evenly
from octavo.engines.cpu.rows import CHUNK, Chunk, Row, Strip, for_chunks
from octavo.engines.cpu.windows import filler, finish_row, output_rows, positions
from octavo.program.dims import Dim, product
from octavo.program.steps import Pool, Product, total_dtype

_UNROLL_BELOW = 26

_Tap = Callable[[Index], Value]


def pool_kernel(step: Pool, shop: Workshop, index: int) -> Kernel:
    k = Kernel(f"pool_{step.op}", shop, index)
    dtype, taps = step.input.dtype, k.size(product(step.window.kernel))
    lowest = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    neutral, running_dtype = (lowest, dtype) if step.op == "max" else (0, total_dtype(step))

    def combine(tap: _Tap, _: Chunk) -> Value:
        running = k.variable(k.value(neutral, running_dtype, CHUNK))

        def add(number: Index) -> None:
            x, so_far = tap(number).to(running_dtype), running.get()
            if step.op == "sum":
                running.set(so_far + x)
            else:
                running.set(k.select(x.differs(x), x, k.maximum(x, so_far)))  # NaN wins.

        k.repeat(taps, add, _UNROLL_BELOW)
        return running.get().to(total_dtype(step))

    return _slide(k, step, neutral, combine)


def is_depthwise(step: Product) -> bool:
    return step.groups == step.input.shape[-1] == step.store.view.shape[1] != 1


def depthwise_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    k = Kernel("depthwise", shop, index)
    dtype = total_dtype(step)
    weight = shop.constants[step.weight].reshape(step.groups, -1)
    taps, padded = weight.shape[1], round_up(step.groups, CHUNK)
    table = k.data(
        (step.weight, "depthwise", dtype),
        lambda: np.pad(weight.T.astype(dtype), [(0, 0), (0, padded - step.groups)]),
    )

    def combine(tap: _Tap, chunk: Chunk) -> Value:
        running = k.variable(k.value(0, dtype, CHUNK))

        def add(number: Index) -> None:
            x = tap(number).to(dtype)
            w = k.load(table + 4 * (number * padded + chunk.first), dtype, CHUNK)
            if dtype == "float32":
                running.set(x.intrinsic("fma", w, running.get()))
            else:
                running.set(running.get() + (x - step.zero_point) * w)

        k.repeat(taps, add, _UNROLL_BELOW)
        return running.get()

    return _slide(k, step, step.zero_point, combine)


def _slide(
    k: Kernel, step: Product | Pool, outside: float, combine: Callable[[_Tap, Chunk], Value]
) -> Kernel:
    """At each position, list the taps' addresses, `combine` them chunk by chunk, and finish."""
    dtype, channels, taps = step.input.dtype, step.input.shape[-1], product(step.window.kernel)
    assert isinstance(channels, int)
    addresses, sums = k.scratch(8 * taps), k.scratch(4 * round_up(channels, CHUNK))
    blank = filler(k, dtype, outside, channels)
    first = k.task * k.span
    count = k.minimum(k.span, k.size(output_rows(step)) - first)
    with positions(k, step, first, count) as (index, position):

        def note(number: Index, address: Value, inside: Value) -> None:
            k.store(addresses + 8 * number, k.select(inside, address, blank))

        def reduce(chunk: Chunk) -> None:
            def tap(number: Index) -> Value:
                return chunk.load(Strip(k.load(addresses + 8 * number, "ptr"), dtype))

            k.store(sums + 4 * chunk.first, combine(tap, chunk))

        position.for_taps(note, unroll_below=6)
        for_chunks(k, channels, False, reduce)
        finish_row(k, step, first + index, 0, Row(1, channels, channels), sums)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        return split_evenly(size(output_rows(step)), size(taps) * (4 + channels // 8), threads)

    k.schedule = schedule
    return k
