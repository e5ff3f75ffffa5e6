"""Chooses the kernels of each step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, assert_never

from octavo.engines.vulkan.channelwise import channelwise_kernel
from octavo.engines.vulkan.loops import loop_kernels
from octavo.engines.vulkan.matmuls import attention_steps, matmul_kernel
from octavo.engines.vulkan.products import product_kernel
from octavo.engines.vulkan.recurrence import recurrence_kernel
from octavo.engines.vulkan.scatter import scatter_kernels
from octavo.engines.vulkan.shader import Kernel, Workshop
from octavo.program.analysis import is_depthwise, needed_steps
from octavo.program.dims import Dim
from octavo.program.expr import Expr, load, rewrite
from octavo.program.program import Program
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Step,
    Store,
    expressions,
    has_tally,
    stores,
    with_values,
)
from octavo.program.verify import extent
from octavo.program.views import View, dense


class Launch(NamedTuple):
    """In each of `rounds`, one kernel of each stage runs, unless the step's `extent` is 0."""

    step: int
    extent: Dim
    rounds: Dim
    stages: list[list[Kernel]]

    @property
    def buffers(self) -> list[str]:
        return [name for choices in self.stages for name in choices[0].accesses]


def generate(program: Program, shop: Workshop, most_operands: int) -> list[Launch]:
    """Every row is computed, so the steps that only mark the live ones are dropped."""
    # A step that is always empty never runs, and its sizes are not verified.
    running = [
        (number, replace(step, live=None) if isinstance(step, Loop | Product | Attention) else step)
        for number, step in enumerate(program.steps)
        if extent(step) != 0
    ]
    kept = needed_steps([step for _, step in running], (x.buffer for x in program.outputs))
    return [
        Launch(shop.step, extent(whole), *_rounds_and_stages(step, shop))
        for shop.step, whole in (running[index] for index in kept)
        for step in _within_bindings(whole, shop, most_operands)
    ]


def _rounds_and_stages(step: Step, shop: Workshop) -> tuple[Dim, list[list[Kernel]]]:
    match step:
        case Loop():
            return 1, [[k] for k in loop_kernels(step, shop)]
        case Recurrence():
            return step.stores[0].view.shape[0], [[recurrence_kernel(step, shop)]]
        case Scatter():
            return 1, [[k] for k in scatter_kernels(step, shop)]
        case Attention():
            parts, rounds = attention_steps(step, shop)
            return rounds, [x for part in parts for x in _rounds_and_stages(part, shop)[1]]
        case MatMul():
            return 1, [[matmul_kernel(step, shop, tile) for tile in shop.tuning.tiles]]
        case Pool():
            return 1, [[channelwise_kernel(step, shop)]]
        case Product() if is_depthwise(step):
            return 1, [[channelwise_kernel(step, shop)]]
        case Product():
            return 1, [[product_kernel(step, shop, tile) for tile in shop.tuning.tiles]]
        case _:
            assert_never(step)


def _within_bindings(step: Step, shop: Workshop, most: int) -> Iterator[Step]:
    """Where a step reads more buffers than can be bound, those of each dtype are joined first."""
    read = dict.fromkeys(x.view.buffer for x in expressions(step) if x.view and x.view.buffer)
    if len(read) + sum(x.op == "hadamard" for x in expressions(step)) + has_tally(step) <= most:
        yield step
        return
    by_dtype = defaultdict(list)
    for name in read:
        by_dtype[shop.buffers[name].dtype].append(name)
    places: dict[str | None, View] = {}
    for dtype, names in by_dtype.items():
        sizes = [shop.buffers[name].size for name in names]
        joined = shop.scratch(dtype, (sum(sizes),))
        shop.padded_rows.remove(joined.buffer)
        for number, (name, size) in enumerate(zip(names, sizes, strict=True)):
            place = places[name] = joined.narrow(0, sum(sizes[:number]), size)
            yield Loop(step.name, (size,), (Store(place, load(dense(name, dtype, (size,)))),))

    def moved(node: Expr) -> Expr:
        if node.view is None or (place := places.get(node.view.buffer)) is None:
            return node
        view = replace(node.view, buffer=place.buffer, offset=place.offset + node.view.offset)
        return replace(node, view=view)

    yield with_values(step, rewrite([each.value for each in stores(step)], moved))
