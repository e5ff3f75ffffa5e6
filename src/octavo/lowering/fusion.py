"""Moves loops into the steps that make what they read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from octavo.lowering.values import Lazy
from octavo.program.dims import maximum, product
from octavo.program.expr import ROW_OPS, nodes, rewrite
from octavo.program.program import Buffer
from octavo.program.steps import (
    Loop,
    Pool,
    Product,
    Step,
    Store,
    expressions,
    has_tally,
    reads,
    writes,
)
from octavo.program.views import View

_LONGEST_EPILOGUE = 600


def fuse_epilogues(
    steps: list[Step], outputs: set[str | None], buffers: Mapping[str, Buffer]
) -> list[Step]:
    """A pointwise loop joins the product or pool whose output only it reads.

    The fused step takes the loop's place, where the loop's other operands are ready.
    """
    readers = Counter(buffer for step in steps for buffer in {v.buffer for v in reads(step)})
    writers = Counter(view.buffer for step in steps for view in writes(step))
    private = {name for name, count in readers.items() if count == writers[name] == 1} - outputs
    result: dict[int, Step] = {}
    producers: dict[str | None, tuple[int, Product | Pool]] = {}
    for index, step in enumerate(steps):
        if isinstance(step, Loop) and len(step.stores) == 1:
            candidates = [
                producers[view.buffer] for view in reads(step) if view.buffer in producers
            ]
            for place, producer in sorted(candidates, key=lambda item: -item[0]):
                if fused := _fuse(producer, step, buffers):
                    step = fused
                    del result[place]
                    break
        result[index] = step
        if isinstance(step, Product | Pool) and step.store.view.buffer in private:
            producers[step.store.view.buffer] = index, step
    return list(result.values())


def fuse_row_loops(steps: list[Step]) -> list[Step]:
    """A norm whose result others read too still shares its pass with the quantize step after it."""
    result: list[Step] = []
    for step in steps:
        if result and (both := _joined(result[-1], step)):
            result[-1] = both
        else:
            result.append(step)
    return result


def _joined(first: Step, second: Step) -> Loop | None:
    if not (isinstance(first, Loop) and isinstance(second, Loop) and len(first.stores) == 1):
        return None
    if has_tally(first):
        return None
    (made,), found = first.stores, expressions(second)
    read = {view for view in reads(second) if view.buffer == made.view.buffer}
    if read != {made.view} or not first.shape == second.shape == made.view.shape:
        return None
    is_norm = any(node.op in ROW_OPS for node in made.nodes)
    quantizes = len(second.stores) == 2 and any(node.op == "check_number" for node in found)
    if not (is_norm and quantizes) or len(made.nodes) + len(found) > _LONGEST_EPILOGUE:
        return None
    roots = [store.value for store in second.stores]
    values = rewrite(roots, lambda node: made.value if node.view == made.view else node)
    return replace(first, stores=(made, *map(Store, writes(second), values)))


def _fuse(
    producer: Product | Pool, loop: Loop, buffers: Mapping[str, Buffer]
) -> Product | Pool | None:
    made, (store,) = producer.store.view, loop.stores
    value = Lazy(loop.shape, store.value)
    read, *others = {view for view in value.views if view.buffer == made.buffer}
    if others or value.is_by_rows or read.shape != loop.shape or store.view.shape != loop.shape:
        return None
    if product(read.shape) != product(made.shape):
        return None

    # Walk the loop in the order in which its operand lies in memory, as rows and columns.
    def as_matrix(view: View) -> View | None:
        return view.permute(read.axis_order()).reshape(made.shape)

    moved, target = value.rearranged(as_matrix), as_matrix(store.view)
    if moved is None or target is None or as_matrix(read) != made:
        return None
    (epilogue,) = rewrite([moved.expr], lambda n: producer.store.value if n.view == made else n)
    if len(nodes([epilogue])) > _LONGEST_EPILOGUE:
        return None
    if (tally := producer.store.tally) is None:
        return replace(producer, store=Store(target, epilogue, store.tally))
    # A tally survives only a copy, as into a concatenation, in which samples lie outermost.
    (count,), size = tally.slots.shape, buffers[str(target.buffer)].size
    periods = [s for n, s in zip(loop.shape, store.view.strides, strict=True) if n == count]
    if store.value.op != "load" or len(periods) != 1 or count * periods[0] != size:
        return None
    tally = replace(tally, period=maximum(periods[0], 1))
    return replace(producer, store=Store(target, epilogue, tally))
