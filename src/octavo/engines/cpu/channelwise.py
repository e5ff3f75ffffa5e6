"""Windows that keep the channels apart: the frame of their kernels, and pooling."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel, Phase, Split, Workshop, round_up, split_evenly
from octavo.engines.cpu.strips import CHUNK, Chunk, Strip, for_chunks
from octavo.engines.cpu.windows import fetch_row, filler, finish_row, may_finish_held, positions
from octavo.program.dims import Dim, ceil_divide, fixed, product
from octavo.program.steps import Pool, Product, Window, total_dtype

UNROLL_BELOW = 26
_FETCHED_AHEAD, _MOST_FETCHED_TAPS = 4096, 64

Tap: TypeAlias = Callable[[Index], Value]
Combine: TypeAlias = Callable[[Tap, Chunk], Iterable[Value]]


def pool_kernel(step: Pool, shop: Workshop, index: int) -> Kernel:
    k = Kernel(f"pool_{step.op}", shop, index)
    dtype, taps = step.input.dtype, k.size(product(step.window.kernel))
    lowest = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    neutral = lowest if step.op == "max" else 0
    running_dtype = {"max": dtype, "sum": total_dtype(step), "long_sum": "float64"}[step.op]

    def combine(tap: Tap, chunk: Chunk) -> list[Value]:
        running = k.variable(k.value(neutral, running_dtype, chunk.lanes))

        def add(number: Index) -> None:
            x, so_far = tap(number).to(running_dtype), running.get()
            if step.op != "max":
                running.set(so_far + x)
            else:
                running.set(k.select(x.differs(x), x, k.maximum(x, so_far)))  # NaN wins.

        k.repeat(taps, add, UNROLL_BELOW)
        return [running.get().to(total_dtype(step))]

    widths = (4 * CHUNK, CHUNK) if k.isa.lanes == CHUNK else (CHUNK,)
    return slide(k, step, neutral, combine, widths=widths)


def widened(window: Window, together: int) -> Window:
    """One window that covers `together` neighbours along the last axis."""
    if together == 1:
        return window
    taps, stride = window.kernel[-1], window.stride[-1]
    return replace(
        window,
        kernel=(*window.kernel[:-1], taps + (together - 1) * stride),
        stride=(*window.stride[:-1], stride * together),
        output=(*window.output[:-1], ceil_divide(window.output[-1], together)),
    )


def _new_taps(window: Window) -> list[int]:
    """Those that no earlier place has read."""
    sizes = (*window.kernel, *window.stride)
    if (
        not all(isinstance(x, int) for x in sizes)
        or fixed(product(window.kernel)) > _MOST_FETCHED_TAPS
    ):
        return []
    taps = np.arange(fixed(product(window.kernel))).reshape([*map(fixed, window.kernel)])
    return taps[tuple(slice(-fixed(x), None) for x in window.stride)].ravel().tolist()


def slide(
    k: Kernel,
    step: Product | Pool,
    outside: float,
    combine: Combine,
    together: int = 1,
    widths: Sequence[int] = (CHUNK,),
) -> Kernel:
    """At each place of the widened window, `combine` the taps chunk by chunk, and finish the rows.

    Taps are found through a table of offsets from the window's corner. All windows inside the
    input share one table. A window on the border makes its own, which points outside taps at a
    pixel filled with `outside`.
    """
    window = widened(step.window, together)
    dtype, channels, taps = step.input.dtype, fixed(step.input.shape[-1]), product(window.kernel)
    places, pitch = step.input.shape[0] * product(window.output), 4 * round_up(channels, CHUNK)
    inner, border = k.scratch(8 * taps), k.scratch(8 * taps)
    sums, blank = k.scratch(together * pitch), filler(k, dtype, outside, channels)
    first, inner_is_made = k.task * k.span, k.variable(k.value(False, "bool"))
    count = k.minimum(k.span, k.size(places) - first)
    with positions(k, replace(step, window=window), first, count) as (_, position):
        is_inner, corner = position.is_inside(), position.corner_address().as_integer()
        table = k.select(is_inner, inner, border)

        def note(number: Index, address: Value, inside: Value) -> None:
            k.store(table + 8 * number, k.select(inside, address, blank).as_integer() - corner)

        def reduce(chunk: Chunk) -> None:
            start = chunk.address(Strip(corner.as_address(), dtype))

            for number in _new_taps(window):
                k.prefetch(start + k.load(table + 8 * number, "int64") + _FETCHED_AHEAD)

            def tap(number: Index) -> Value:
                return chunk.load_at(start + k.load(table + 8 * number, "int64"), dtype)

            for neighbour, total in enumerate(combine(tap, chunk)):
                if is_held:
                    with k.when(neighbours > neighbour):
                        width = chunk.short or chunk.lanes
                        finish_row(k, step, row + neighbour, chunk.first, width, total)
                else:
                    k.store(sums + neighbour * pitch + 4 * chunk.first, total)

        with k.when(~(is_inner & inner_is_made.get())):
            position.for_taps(note, unroll_below=10 if together > 1 else 2)
            inner_is_made.set(inner_is_made.get() | is_inner)
        *outer, last = position.point
        row, sizes = k.value(0), k.sizes((step.input.shape[0], *step.window.output))
        for place, size in zip([*outer, last * together], sizes, strict=True):
            row = row * size + place
        neighbours = sizes[-1] - last * together
        is_held = k.isa.lanes == CHUNK and may_finish_held(step)  # Narrower registers gain nothing.
        fetched = min(together * channels, _FETCHED_AHEAD // 4)
        fetch_row(k, step, row + _FETCHED_AHEAD // channels, 0, fetched)
        for_chunks(k, channels, reduce, widths)
        if not is_held:
            with k.loop(0, k.minimum(together, neighbours)) as neighbour:
                finish_row(k, step, row + neighbour, 0, channels, sums + neighbour * pitch)
    k.charge(Phase.GEMM if isinstance(step, Product) else Phase.OTHER)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        return split_evenly(size(places), size(taps) * (4 + channels // 8), threads)

    k.schedule = schedule
    return k
