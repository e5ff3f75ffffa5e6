"""The kernel of a Loop step: pointwise ops, broadcasts, strided copies, gathers and reductions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import LINE, Kernel, Phase, Split, Workshop, split_evenly
from octavo.engines.cpu.rows import Row, Rows, emit_rows, strips
from octavo.engines.cpu.strips import CHUNK, Matrix, Strip, view_strip
from octavo.program.dims import Dim, ceil_divide, fixed, product, typical
from octavo.program.expr import REDUCTIONS, ROW_OPS, const
from octavo.program.steps import Loop, expressions, has_tally, reads, writes
from octavo.program.views import ITEM_SIZES

_SEGMENT = 2048  # Rows without a reduction are cut into pieces of this length, to share them out.
_MOST_COLOURS = 4
_MOST_TOGETHER = 16  # Rows that go through a reduction's passes together, if they fit a segment.


def loop_kernel(step: Loop, shop: Workshop, index: int) -> Kernel:
    found = expressions(step)
    by_rows = any(node.op in ROW_OPS for node in found)
    by_rows |= any(store.view.shape != step.shape for store in step.stores)
    k = Kernel("loop_reduce" if by_rows else "loop_map", shop, index)
    loops = _merged_axes(step, by_rows or step.live is not None)
    colours = None if by_rows or step.live else _colour_axis(step, loops)
    *outer, (inner, length) = (loop for loop in loops.items() if loop[0] != colours)
    cut = not by_rows and not (isinstance(length, int) and length <= _SEGMENT)
    sizes = (*(size for _, size in outer), *([ceil_divide(length, _SEGMENT)] if cut else []))

    values, first = [store.value for store in step.stores], k.task * k.span
    once = [number for number, store in enumerate(step.stores) if store.view.shape != step.shape]
    stop = k.minimum(first + k.span, k.size(product(sizes)))
    reduces = any(node.op in REDUCTIONS for node in found)
    together = max(1, min(_MOST_TOGETHER, _SEGMENT // length)) if isinstance(length, int) else 4
    multiple = max(m for m in (1, CHUNK, 2 * CHUNK) if m == 1 or length % m == 0)
    quantizes = any(node.op == "check_number" for node in found)

    @contextmanager
    def visit(start: Value, count: Value, live: bool = True) -> Iterator[Row]:
        with k.grid(k.sizes(sizes), start, count) as (slot, places):
            point: list[Index] = [0] * len(step.shape)
            for (axis, _size), place in zip(outer, places, strict=False):
                point[axis] = place
            elements = k.size(length)
            if cut:
                point[inner] = places[-1] * _SEGMENT
                elements = k.minimum(_SEGMENT, elements - point[inner])
            targets = [view_strip(k, store.view, point, inner) for store in step.stores]
            if colours is not None:
                with _interleaving(k, targets[0], elements) as (point[colours], plane):
                    yield Row(elements, strips(k, values, point, inner), [plane], point=point)
                return
            flag = (
                k.load(k.element(step.live, point), "bool") if step.live else k.value(True, "bool")
            )
            sources = strips(k, values, point, inner)
            if reduces and together == _MOST_TOGETHER:
                _fetch_ahead(k, sources.values(), fixed(length))
            with k.when(flag if live else ~flag):
                yield Row(elements, sources, targets, multiple, slot, point)

    if step.live:
        zeros = [const(0, value.dtype) for value in values]
        emit_rows(k, zeros, inner, Rows(partial(visit, first, stop - first, False), 1, 0), once)
    stride = together if reduces else k.span
    with k.loop(first, stop, stride) as start:
        visiting = partial(visit, start, k.minimum(stride, stop - start))
        rows = Rows(visiting, together, length, step.stores[0] if has_tally(step) else None)
        emit_rows(k, values, inner, rows, once, Phase.CHOOSE if quantizes and reduces else None)
        k.charge(Phase.PACK if quantizes else Phase.OTHER)

    units, work = product(sizes), product(step.shape) * len(found)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        return split_evenly(size(units), 20 + size(work) // (CHUNK * size(units)), threads)

    k.schedule = schedule
    return k


def _fetch_ahead(k: Kernel, sources: Iterable[Strip], length: int) -> None:
    """Short rows are read in bursts, between which the CPU would stop fetching by itself."""
    for strip in sources:
        if strip.start.dtype == "ptr" and isinstance(strip.stride, int) and strip.stride == 1:
            size = length * ITEM_SIZES[strip.dtype]
            for offset in range(0, size, LINE):
                k.prefetch(strip.start + 2 * _MOST_TOGETHER * size + offset)


def _colour_axis(step: Loop, loops: dict[int, Dim]) -> int | None:
    """A short axis that is stored innermost, just inside the one that the rows run along."""
    *outer, inner = loops
    strides = step.stores[0].view.strides
    if len(step.stores) == 1 and strides[inner] in range(2, _MOST_COLOURS + 1):
        return next((a for a in outer if (strides[a], loops[a]) == (1, strides[inner])), None)
    return None


@contextmanager
def _interleaving(k: Kernel, target: Strip, count: Index) -> Iterator[tuple[Value, Strip]]:
    """Visit each colour with a dense row to fill, and then weave those rows into `target`."""
    assert isinstance(target.stride, int)
    colours, dtype, item = target.stride, target.dtype, ITEM_SIZES[target.dtype]
    planes, whole = Matrix(k.scratch(colours * _SEGMENT * item), _SEGMENT * item), count & -CHUNK
    with k.loop(0, colours) as colour:
        yield colour, Strip(planes.row(colour), dtype, roomy=True)
    with k.loop(0, whole, CHUNK) as first:
        parts = [k.load(planes.row(x % colours) + first * item, dtype, CHUNK) for x in range(4)]
        low, high = (parts[x].shuffle(range(2 * CHUNK), parts[x + 1]) for x in (0, 2))
        order = [colour * CHUNK + lane for lane in range(CHUNK) for colour in range(colours)]
        k.store(target.start + first * (colours * item), low.shuffle(order, high))
    with k.loop(whole, count) as place, k.loop(0, colours) as colour:
        value = k.load(planes.row(colour) + place * item, dtype)
        k.store(target.start + (place * colours + colour) * item, value)


def _merged_axes(step: Loop, by_rows: bool) -> dict[int, Dim]:
    """The loops to run, outermost first, as the axis whose stride each steps by, and its length."""
    last = len(step.shape) - 1
    views = reads(step) + writes(step)
    order = [a for a in step.stores[0].view.axis_order() if step.shape[a] != 1]
    loops: dict[int, Dim] = {}
    for axis in (a for a in order if not (by_rows and a == last)):
        size = step.shape[axis]
        outer = next(reversed(loops), None)
        if outer is not None and all(v.strides[outer] == v.strides[axis] * size for v in views):
            size = size * loops.pop(outer)
        loops[axis] = size
    if by_rows or not loops:
        loops[last] = step.shape[last]
    elif typical(next(reversed(loops.values()))) < CHUNK // 2:
        # Running along a long axis beats mostly empty vectors, as for an image's colours.
        longest = max(loops, key=lambda axis: typical(loops[axis]))
        loops[longest] = loops.pop(longest)
    return loops
