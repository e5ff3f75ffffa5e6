"""Where temporaries live. Those that are never alive together share a slot of one arena."""

from collections.abc import Iterable

from octavo.program.dims import Dim, exact_quotient, product, typical
from octavo.program.program import Program
from octavo.program.steps import Attention, Product, reads, writes
from octavo.program.verify import extent
from octavo.program.views import ITEM_SIZES


def assign_slots(program: Program) -> list[dict[str, Dim]]:
    """Each slot's temporaries with their sizes in bytes. Outputs get memory of their own."""
    outputs = {output.buffer for output in program.results}
    sizes = {
        name: buffer.size * ITEM_SIZES[buffer.dtype]
        for name, buffer in program.temporaries.items()
        if name not in outputs
    }
    used = [[view.buffer for view in reads(step) + writes(step)] for step in program.steps]
    return share_slots(sizes, used)


def share_slots(
    sizes: dict[str, Dim], used: Iterable[Iterable[str | None]]
) -> list[dict[str, Dim]]:
    """Slots for the buffers of `sizes`. `used` names those that each step in turn touches."""
    touched = [dict.fromkeys(name for name in names if name in sizes) for names in used]
    last_use = {name: index for index, names in enumerate(touched) for name in names}
    slots: list[dict[str, Dim]] = []
    home: dict[str, dict[str, Dim]] = {}
    free: list[dict[str, Dim]] = []
    for index, names in enumerate(touched):
        for name in map(str, names):
            if name not in home:
                slot = _take_slot(free, typical(sizes[name]))
                if not slot:
                    slots.append(slot)
                slot[name], home[name] = sizes[name], slot
        free += [home[str(name)] for name in names if last_use[name] == index]
    return slots


def _take_slot(free: list[dict[str, Dim]], size: int) -> dict[str, Dim]:
    """The free slot nearest in size; among equals the latest, which is likeliest to be cached."""
    if not free:
        return {}
    misfits = [abs(max(map(typical, set(slot.values()))) - size) for slot in free]
    return free.pop(min(reversed(range(len(free))), key=misfits.__getitem__))


def filled_buffers(program: Program, skips_dead_rows: bool = True) -> set[str | None]:
    """The temporaries of which the first step to write any element surely writes them all."""
    is_filled: dict[str | None, bool] = {}
    for step in program.steps:
        may_skip = skips_dead_rows and isinstance(step, Product | Attention) and step.live
        for view in writes(step):
            if view.buffer not in is_filled:
                size = program.temporaries[str(view.buffer)].size
                is_filled[view.buffer] = (
                    not may_skip
                    and product(view.shape) == size
                    and isinstance(ratio := exact_quotient(extent(step), size), int)
                    and ratio > 0  # So the step is skipped only if the buffer is empty.
                    and view.permute(view.axis_order()).is_contiguous()
                )
    return {name for name, holds in is_filled.items() if holds}
