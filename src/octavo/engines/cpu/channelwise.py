"""Kernels whose windows keep the channels apart: pooling and depthwise convolution."""

from collections.abc import Callable

import numpy as np

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel, Phase, Split, Workshop, round_up, split_evenly
from octavo.engines.cpu.strips import CHUNK, Chunk, Strip, for_chunks
from octavo.engines.cpu.windows import filler, finish_row, output_rows, positions
from octavo.program.dims import Dim, fixed, product
from octavo.program.steps import Pool, Product, total_dtype

_UNROLL_BELOW = 26

_Tap = Callable[[Index], Value]
_Combine = Callable[[_Tap, Chunk], Value]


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
    weight = shop.constants[step.weight].reshape(step.groups, -1)
    weight = np.pad(weight, [(0, -step.groups % CHUNK), (0, 0)])
    weigh = _weigh_floats if step.input.dtype == "float32" else _weigh_integers
    return _slide(k, step, step.zero_point, weigh(k, step, weight))


def _weigh_floats(k: Kernel, step: Product, weight: np.ndarray) -> _Combine:
    channels, taps = weight.shape
    table = k.data((step.weight, "depthwise floats"), lambda: weight.T.astype(np.float32))

    def combine(tap: _Tap, chunk: Chunk) -> Value:
        running = k.variable(k.value(0, "float32", CHUNK))

        def add(number: Index) -> None:
            w = k.load(table + 4 * (number * channels + chunk.first), "float32", CHUNK)
            running.set(tap(number).intrinsic("fma", w, running.get()))

        k.repeat(taps, add, _UNROLL_BELOW)
        return running.get()

    return combine


def _weigh_integers(k: Kernel, step: Product, weight: np.ndarray) -> _Combine:
    """Two taps share a 32-bit lane, so that one dot-product step takes both."""
    taps, lanes = weight.shape[1], k.isa.lanes
    pairs = -(-taps // 2)
    # x86 interleaves within 128 bits, which leaves two vectors' channels in this order.
    order = (
        [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)] if lanes == 8 else [*range(CHUNK)]
    )
    parts = [order[start : start + lanes] for start in range(0, CHUNK, lanes)]

    def pack() -> np.ndarray:
        """For each chunk, the pairs of weights and then the sums' starting values."""
        words = np.pad(weight.astype(np.int16), [(0, 0), (0, taps % 2)]).view(np.int32)
        starts = -step.zero_point * weight.sum(1, np.int32, keepdims=True)
        return np.hstack([words, starts]).reshape(-1, CHUNK, pairs + 1)[:, order].swapaxes(1, 2)

    table = k.data((step.weight, "depthwise", step.zero_point), pack)

    def combine(tap: _Tap, chunk: Chunk) -> Value:
        def entry(row: Index, part: int) -> Value:
            place = chunk.first * (pairs + 1) + row * CHUNK + part * lanes
            return k.load(table + 4 * place, "int32", lanes)

        running = [k.variable(entry(pairs, part)) for part in range(len(parts))]

        def add(pair: Index, last: int = 1) -> None:
            first, second = tap(2 * pair).to("int16"), tap(2 * pair + last).to("int16")
            for part, channels in enumerate(parts):
                both = first.shuffle([c + side for c in channels for side in (0, CHUNK)], second)
                running[part].set(
                    k.isa.words(running[part].get(), both.bits_as("int32"), entry(pair, part))
                )

        k.repeat(taps // 2, add, _UNROLL_BELOW if taps < _UNROLL_BELOW else 2)
        if taps % 2:
            add(taps // 2, last=0)
        sums = [part.get() for part in running]
        while len(sums) > 1:
            sums = [
                a.shuffle(range(2 * a.lanes), b) for a, b in zip(sums[::2], sums[1::2], strict=True)
            ]
        return sums[0].shuffle([*map(order.index, range(CHUNK))])

    return combine


def _slide(k: Kernel, step: Product | Pool, outside: float, combine: _Combine) -> Kernel:
    """At each position, `combine` the taps chunk by chunk, and finish the row.

    Taps are found through a table of offsets from the window's corner. All windows inside the
    input share one table. A window on the border makes its own, which points outside taps at a
    pixel filled with `outside`.
    """
    dtype, channels, taps = (
        step.input.dtype,
        fixed(step.input.shape[-1]),
        product(step.window.kernel),
    )
    inner, border = k.scratch(8 * taps), k.scratch(8 * taps)
    sums, blank = k.scratch(4 * round_up(channels, CHUNK)), filler(k, dtype, outside, channels)
    first, inner_is_made = k.task * k.span, k.variable(k.value(False, "bool"))
    count = k.minimum(k.span, k.size(output_rows(step)) - first)
    with positions(k, step, first, count) as (index, position):
        is_inner, corner = position.is_inside(), position.corner_address().as_integer()
        table = k.select(is_inner, inner, border)

        def note(number: Index, address: Value, inside: Value) -> None:
            k.store(table + 8 * number, k.select(inside, address, blank).as_integer() - corner)

        def reduce(chunk: Chunk) -> None:
            def tap(number: Index) -> Value:
                address = (corner + k.load(table + 8 * number, "int64")).as_address()
                return chunk.load(Strip(address, dtype))

            k.store(sums + 4 * chunk.first, combine(tap, chunk))

        with k.when(~(is_inner & inner_is_made.get())):
            position.for_taps(note)
            inner_is_made.set(inner_is_made.get() | is_inner)
        for_chunks(k, channels, reduce)
        finish_row(k, step, first + index, 0, channels, sums)
    k.charge(Phase.GEMM if isinstance(step, Product) else Phase.OTHER)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        return split_evenly(size(output_rows(step)), size(taps) * (4 + channels // 8), threads)

    k.schedule = schedule
    return k
