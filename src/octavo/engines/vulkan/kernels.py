"""Chooses the kernels of each step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from octavo.engines.vulkan.bindings import is_written
from octavo.engines.vulkan.channelwise import channelwise_kernel, is_depthwise
from octavo.engines.vulkan.loops import loop_kernel
from octavo.engines.vulkan.matmuls import attention_steps, matmul_kernel
from octavo.engines.vulkan.products import product_kernel
from octavo.engines.vulkan.recurrence import recurrence_kernel
from octavo.engines.vulkan.scatter import scatter_kernels
from octavo.engines.vulkan.shader import Kernel, Workshop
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
    stores,
)
from octavo.program.verify import extent
from octavo.program.views import View, dense


class Launch(NamedTuple):
    """One of `choices` runs for step number `step`, unless the step's `extent` is 0."""

    step: int
    extent: Dim
    choices: list[Kernel]


def generate(program: Program, shop: Workshop, most_operands: int) -> list[Launch]:
    """Every row is computed, so the steps that only mark the live ones are dropped."""
    launches = []
    for shop.step, whole in enumerate(program.steps):
        if extent(whole) != 0:  # Otherwise it never runs, and its sizes are not verified.
            for step in _within_bindings(whole, shop, most_operands):
                launches += [Launch(shop.step, extent(whole), x) for x in _choices(step, shop)]
    needed, kept = {output.buffer for output in program.outputs}, []
    for launch in reversed(launches):
        accesses = launch.choices[0].accesses
        if any(name in needed and is_written(uses) for name, uses in accesses.items()):
            needed.update(accesses)
            kept.append(launch)
            for k in launch.choices:
                k.parameter(k.groups, "groups")
    return kept[::-1]


def _choices(step: Step, shop: Workshop) -> list[list[Kernel]]:
    match step:
        case Loop():
            return [[loop_kernel(step, shop)]]
        case Recurrence():
            return [[recurrence_kernel(step, shop)]]
        case Scatter():
            return [[k] for k in scatter_kernels(step, shop)]
        case Attention():
            return [x for part in attention_steps(step, shop) for x in _choices(part, shop)]
        case MatMul():
            return [[matmul_kernel(step, shop, tile) for tile in shop.tuning.tiles]]
    if isinstance(step, Pool) or is_depthwise(step):
        return [[channelwise_kernel(step, shop)]]
    return [[product_kernel(step, shop, tile) for tile in shop.tuning.tiles]]


def _within_bindings(step: Step, shop: Workshop, most: int) -> Iterator[Step]:
    """Where a step reads more buffers than can be bound, those of each dtype are joined first."""
    read = dict.fromkeys(x.view.buffer for x in expressions(step) if x.view and x.view.buffer)
    if len(read) <= most:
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

    values = rewrite([each.value for each in stores(step)], moved)
    new = tuple(Store(each.view, value) for each, value in zip(stores(step), values, strict=True))
    if isinstance(step, Loop | Recurrence):
        yield replace(step, stores=new)
    elif isinstance(step, Product | Pool):
        yield replace(step, store=new[0])
