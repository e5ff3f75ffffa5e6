"""Lowering a graph's watches to tallies."""

from dataclasses import replace
from typing import Any

import numpy as np

from octavo.graph.nodes import axis_of
from octavo.graph.watches import (
    FEWEST_FOR_VARIANCE,
    LEVEL_RUN,
    LEVEL_RUNS,
    ClippingWatch,
    LevelWatch,
)
from octavo.lowering.context import Context
from octavo.lowering.values import Lazy
from octavo.program import dims
from octavo.program.dims import Dim, product
from octavo.program.expr import apply, gather, load, select
from octavo.program.functions import clamp
from octavo.program.steps import stores, with_stores
from octavo.program.tallies import MOST_ALLOWANCE, Tally
from octavo.program.views import View, positions

# A longer sample may clip more, but a single large value must still be noticed.
_GROWTH_BEYOND, _MOST_GROWTH = 4, 3


def watch_clipping(
    c: Context, view: View, watch: ClippingWatch, step: float, floor: int, ceiling: int
) -> None:
    """The last step has stored integers of that `step`, which the model itself clamps to these."""
    axis = axis_of(view.shape, c.samples) or 0
    count, period = (view.shape[axis], view.strides[axis]) if view.shape else (1, 1)
    if period == 0 or not (c.samples and view.shape):
        count, period = 1, 1
    size = c.temporaries[str(view.buffer)].size
    values = dims.exact_quotient(size, count) or size
    steps = int(min(watch.allowance / step, MOST_ALLOWANCE))
    longer = (values + (_GROWTH_BEYOND - 1) * watch.values) // _GROWTH_BEYOND
    most = min(_MOST_GROWTH * steps, MOST_ALLOWANCE)
    allowance = dims.minimum(steps * dims.minimum(values, longer) // watch.values, most)
    _tally_last_store(c, count, dims.maximum(period, 1), allowance, floor, ceiling)


def watch_level(c: Context, x: Lazy, watch: LevelWatch) -> Lazy:
    """Gives `x`, in memory. A loop over each sample's channels clips a flag, if a level is off."""
    x, axis, channels = c.settled(x), axis_of(x.shape, c.samples), len(watch.lowest)
    others = [each for each in range(x.rank) if each != axis]
    count, size = 1 if axis is None else x.shape[axis], product(x.shape[a] for a in others)
    by_sample = x if axis is None else c.permute(x, [axis, *others])
    length = dims.exact_quotient(size, channels) or 0
    rows = c.store(c.reshape(by_sample, (count, channels, length)))
    shape = count, channels, dims.minimum(length, LEVEL_RUNS * LEVEL_RUN)
    if shape[2] == length:
        values = load(rows)
    else:
        place = load(positions(shape, 2))
        gap = dims.maximum(LEVEL_RUN, (length - LEVEL_RUN) // (LEVEL_RUNS - 1)) - LEVEL_RUN
        index = place + (place >> LEVEL_RUN.bit_length() - 1) * c.number(gap, shape, "int64")
        strides = *rows.strides[:2], 0, rows.strides[2]
        values = gather(replace(rows, shape=(*shape, length), strides=strides), [index], c.name)
    dtype = "float64" if x.dtype == "float64" else "float32"
    taken, first = c.number(shape[2], shape, dtype), load(rows.narrow(2, 0, 1).expand(shape))
    is_short = taken < FEWEST_FOR_VARIANCE
    values = values.to(dtype) - select(is_short, 0.0, first.to(dtype))
    centred = values - select(is_short, 0.0, apply("sum", values) / taken)
    level = apply("sum", centred * centred) / taken
    with np.errstate(over="ignore"):
        lowest, highest, may_be_flat = (
            c.spread(np.array(each, kind)[:, None], shape).expr
            for each, kind in zip(watch, (dtype, dtype, "bool"), strict=True)
        )
    is_off = ((level < lowest) & ~(may_be_flat & level.equals(0))) | (level > highest)
    flags = c.temporary("int32", (count, channels, 1))
    c.write((flags, Lazy(shape, clamp(is_off.to("int32"), 0, 0))))
    _tally_last_store(c, count, channels, 0, 0, 1)
    return x


def _tally_last_store(c: Context, count: Dim, *settings: Any) -> None:
    step = c.steps[-1]
    (store,) = stores(step)
    c.steps[-1] = with_stores(step, [replace(store, tally=Tally(c.slots(count), *settings))])
