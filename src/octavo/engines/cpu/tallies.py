"""Adding up what a store clips. That is rare, so all that a row usually pays is one test."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from octavo.engines.cpu.builder import Index, Value
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.strips import Chunk
from octavo.program.expr import Expr
from octavo.program.steps import Store
from octavo.program.tallies import FULL, Clamp, Tally, clamp_of


def add_clipping(
    k: Kernel,
    store: Store,
    values: Mapping[Expr, Value],
    point: Sequence[Index],
    axis: int,
    chunk: Chunk | None,
) -> None:
    """`values` are those of a chunk of the row that starts at `point`."""
    clamp, tally = clamp_of(store.value), store.tally
    assert tally is not None and clamp is not None
    unclamped, low, high = clamp
    x = values[unclamped]
    if chunk is not None:
        x = x.spread(chunk.lanes)
        x = x if chunk.mask is None else k.select(chunk.mask, x, low)
    limits = low if tally.floor < low else None, high if tally.ceiling > high else None
    if limits[0] is None and x.lanes > 2 * k.isa.lanes:  # Once narrowed, one test covers them all.
        is_likely = values[store.value].equals(high).any()
    else:
        is_likely = _is_outside(k, x, *limits)
    with k.when(is_likely, is_rare=True), k.when(_is_outside(k, x, *limits)):
        first = k.element(replace(store.view, buffer=None), point)
        stride = k.size(store.view.strides[axis])
        _add_lanes(k, tally, clamp, x, first + (chunk.first if chunk else 0) * stride, stride)


def _is_outside(k: Kernel, x: Value, low: int | None, high: int | None) -> Value:
    """Several registers are folded into one first, so that they share the comparison."""
    lanes = min(x.lanes, k.isa.lanes)
    if low == 0 and high is not None and high & (high + 1) == 0:
        return (x.fold(operator.or_, lanes) & ~high).differs(0).any()
    tests = [] if high is None else [x.fold(k.maximum, lanes) > high]
    tests += [] if low is None else [x.fold(k.minimum, lanes) < low]
    return (tests[0] | tests[-1]).any() if tests else k.value(False, "bool")


def _add_lanes(
    k: Kernel, tally: Tally, clamp: Clamp, x: Value, first: Value, stride: Index
) -> None:
    """One lane at a time: vector code here would take registers from the loop around it."""
    lanes, (_, low, high), slots = k.local(4 * x.lanes), clamp, tally.slots
    k.store(lanes, x)
    sums = k.address(slots.buffer) + 4 * k.late_size(slots.offset)
    with k.loop(0, x.lanes) as lane:
        value = k.load(lanes + 4 * lane, "int32")
        above, below = k.minimum(value, tally.ceiling) - high, low - k.maximum(value, tally.floor)
        excess = k.select(value > high, above, k.select(value < low, below, 0))
        with k.when(excess > 0):
            sample = (first + lane * stride) // k.late_size(tally.period)
            slot = sample % k.late_size(slots.shape[0])
            _add(k, sums + 4 * slot, excess, k.late_size(tally.allowance))


def _add(k: Kernel, address: Value, excess: Value, allowance: Value) -> None:
    with k.when(k.emit(f"load atomic i32, {address} monotonic, align 4", "int32") < FULL):
        before = k.emit(f"atomicrmw add {address}, {excess} monotonic", "int32")
        with k.when((before.to("int64") + excess.to("int64") > allowance) | (before >= FULL)):
            k.emit(f"atomicrmw xchg {address}, i32 {FULL} monotonic", "int32")
