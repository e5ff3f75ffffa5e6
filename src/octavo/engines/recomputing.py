"""Computing again, with float activations, the samples that have left a calibrated range."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.program.dims import Dim, Shape, Sizes, evaluate, symbol_name
from octavo.program.program import Program
from octavo.program.steps import stores
from octavo.program.tallies import FULL

Arrays = list[np.ndarray]

_FULL_BYTES = np.int32(FULL).tobytes()


class OutOfRange(OctavoError):
    """A Program that cannot recompute has met such a sample."""


def any_full(sums: np.ndarray) -> bool:
    """Searching a few bytes is several times quicker than a reduction in NumPy."""
    return _FULL_BYTES in sums.tobytes() and bool(sums.max() >= FULL)


def mend(
    program: Program,
    inputs: Arrays,
    results: Arrays,
    sizes: Sizes,
    run: Callable[[Arrays], Arrays],
    recompute: Callable[[Arrays], Arrays],
) -> Arrays:
    """The outputs among `results`, with such samples replaced. `run` is the whole call."""
    *outputs, sums = results
    full = [*_full_slots(program, sums, sizes)]
    if (recomputation := program.recomputation) is None:
        where = full[0][0] if full else ""
        raise OutOfRange(
            f"The values in {where or 'the model'} are outside their calibrated range, so the "
            "answer would be wrong. Calibrate with inputs like this one."
        )
    symbol = recomputation.samples
    if not symbol or sizes[symbol] == 1:
        return recompute(inputs)
    # Where slots are not samples, each sample shows by itself whether it is in range.
    is_known = all(symbol_name(count) == symbol for _, count, _ in full)
    numbers = {x for *_, slots in full for x in np.flatnonzero(slots).tolist()}
    for number in sorted(numbers) if is_known else range(sizes[symbol]):
        specs = program.interface.inputs
        own = [
            x[_sample(spec.shape, symbol, number)] for x, spec in zip(inputs, specs, strict=True)
        ]
        mended = (recompute if is_known else run)(own)
        for output, spec, values in zip(outputs, program.outputs, mended, strict=True):
            output[_sample(spec.shape, symbol, number)] = values
    return outputs


def _full_slots(
    program: Program, sums: np.ndarray, sizes: Sizes
) -> Iterator[tuple[str, Dim, np.ndarray]]:
    """For each tally with a full slot: its step's name, its number of slots, and which are full."""
    for step in program.steps:
        for slots in (store.tally.slots for store in stores(step) if store.tally):
            start, count = evaluate(slots.offset, sizes), evaluate(slots.shape[0], sizes)
            if (is_full := sums[start : start + count] >= FULL).any():
                yield step.name, slots.shape[0], is_full


def _sample(shape: Shape, symbol: str, number: int) -> tuple[Any, ...]:
    own = slice(number, number + 1)
    return (*(own if symbol_name(size) == symbol else slice(None) for size in shape), ...)
