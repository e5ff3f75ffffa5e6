"""The kernel of a Loop step that does not reduce: pointwise ops, strided copies and gathers."""

from collections.abc import Sequence

from octavo.engines.vulkan.access import store_run, validity
from octavo.engines.vulkan.expressions import Element, Expressions
from octavo.engines.vulkan.rows import rows_kernels
from octavo.engines.vulkan.shader import RUN, Kernel, Workshop, is_multiple
from octavo.program.dims import Dim, ceil_divide, product
from octavo.program.expr import ROW_OPS
from octavo.program.steps import Loop, expressions


def loop_kernels(step: Loop, shop: Workshop) -> list[Kernel]:
    reduces = any(node.op in ROW_OPS for node in expressions(step))
    if reduces or any(store.view.shape != step.shape for store in step.stores):
        return rows_kernels(step, shop)
    return [map_kernel(step, shop)]


def map_kernel(step: Loop, shop: Workshop) -> Kernel:
    """Each thread takes a run of elements, in the order in which the first result is stored."""
    k, count = Kernel("loop_map", shop), product(step.shape)
    axes = [axis for axis in step.stores[0].view.axis_order() if step.shape[axis] != 1]
    first = RUN * k.each(ceil_divide(count, RUN))
    points = [
        [places[axes.index(axis)] if axis in axes else 0 for axis in range(len(step.shape))]
        for places in _run_points(k, first, [step.shape[axis] for axis in axes])
    ]
    valid, formulas = validity(k, first, count), Expressions(k, step.stores)
    elements = [Element(formulas, *each) for each in zip(points, valid, strict=True)]
    for store in step.stores:
        view, values = store.view, [element.result(store) for element in elements]
        ends_buffer = view.last_index() + 1 == shop.buffers[str(view.buffer)].size
        store_run(k, view, points, values, valid, has_room=ends_buffer)
    return k


def _run_points(k: Kernel, first: Dim, shape: Sequence[Dim]) -> list[list[Dim]]:
    """The points of a run. Only the first takes divisions: the others carry from it."""
    numbers = [first + step for step in range(RUN)]
    points: list[list[Dim]] = [[] for _ in numbers]
    inner: Dim = 1
    for count in reversed(shape[1:]):
        inner *= count
        outers = [k.divide(numbers[0], count)]
        for number in numbers[1:]:
            if is_multiple(inner, RUN):
                outers.append(outers[0])
            else:
                stays = k.below(number - outers[-1] * count, count)
                outers.append(k.index(f"{k.render(outers[-1])} + i32(!{stays})"))
        for point, number, outer in zip(points, numbers, outers, strict=True):
            point.insert(0, number - outer * count)
        numbers = outers
    return [[number, *point] for number, point in zip(numbers, points, strict=True)]
