"""The kernels of a Scatter. A thread takes each value, and atomics settle the collisions."""

from collections.abc import Iterator
from contextlib import contextmanager

from octavo.engines.vulkan.access import address, call, load, locate, narrowed, store
from octavo.engines.vulkan.loops import map_kernel
from octavo.engines.vulkan.primitives import primitive
from octavo.engines.vulkan.shader import Kernel, Workshop
from octavo.program.dims import Dim
from octavo.program.expr import const
from octavo.program.steps import Loop, Scatter, Store
from octavo.program.views import ITEM_SIZES, View


def scatter_kernels(step: Scatter, shop: Workshop) -> list[Kernel]:
    value, output = step.value, step.output
    write = Kernel("scatter", shop)
    if step.accumulate:
        with _each_value(write, step) as (item, place):
            _add(
                write, output, address(output, [place]), load(write, value, address(value, [item]))
            )
        return [write]
    # Where several values go to one place the last must win, so each first claims its place.
    winners, claim = shop.scratch("int32", output.shape), Kernel("scatter_claim", shop)
    clear = map_kernel(Loop(step.name, winners.shape, (Store(winners, const(0, "int32")),)), shop)
    with _each_value(claim, step) as (item, place):
        claim.emit(call(claim, "raise_word", winners, place, claim.render(item)) + ";")
    with (
        _each_value(write, step) as (item, place),
        write.when(f"{load(write, winners, place)} == {write.render(item)}"),
    ):
        store(write, output, address(output, [place]), load(write, value, address(value, [item])))
    return [clear, claim, write]


@contextmanager
def _each_value(k: Kernel, step: Scatter) -> Iterator[tuple[Dim, Dim]]:
    """Gives the number of a value and the place that it goes to, where that place exists."""
    (count,), (places,) = step.index.shape, step.output.shape
    item = k.each(count)
    place = load(k, step.index, address(step.index, [item]))
    with k.when(k.both(k.below(item, count), k.let(f"u64({place}) < u64({k.size(places)})"))):
        yield item, k.index(f"i32({place})")


def _add(k: Kernel, view: View, index: Dim, value: str) -> None:
    if view.dtype == "int64":
        old = k.read(call(k, "add_word", view, 2 * index, f"i32({value})"))
        high = f"i32({value} >> 32u) + i32(u32({old} + i32({value})) < u32({old}))"
        k.emit(call(k, "add_word", view, 2 * index + 1, high) + ";")
        return
    place, shift = locate(k, view, index)
    if view.dtype == "int32":
        k.emit(call(k, "add_word", view, place, value) + ";")
        return
    with k.block("loop"):
        old = k.read(call(k, "word", view, place))
        element = k.let(narrowed(f"{old} >> {shift}", view.dtype))
        total = primitive(k, "add", view.dtype, [element, value])
        new = f"insertBits({old}, {total}, {shift}, {8 * ITEM_SIZES[view.dtype]}u)"
        new = total if view.dtype == "float32" else new
        k.emit(f"if ({call(k, 'swap_word', view, place, old, new)}) {{ break; }}")
