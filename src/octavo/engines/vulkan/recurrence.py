"""The kernel of a Recurrence: a dispatch for each time, and a thread for each unit of a sample."""

import numpy as np

from octavo.engines.vulkan.access import address, load, store
from octavo.engines.vulkan.expressions import Element, Expressions
from octavo.engines.vulkan.shader import ROUND, RUN, Kernel, Workshop
from octavo.program.dims import Dim, ceil_divide
from octavo.program.steps import Recurrence


def recurrence_kernel(step: Recurrence, shop: Workshop) -> Kernel:
    k, weight = Kernel("recurrence", shop), shop.constants[step.weight]
    times, batch, _ = step.stores[0].view.shape
    width = weight.shape[1]
    gates = len(weight) // width

    def pack() -> np.ndarray:
        """[run of inputs, gate, unit, input]."""
        padded = np.pad(weight, ((0, 0), (0, -width % RUN))).reshape(gates, width, -1, RUN)
        return np.ascontiguousarray(padded.transpose(2, 0, 1, 3))

    weights, item = shop.packed(("recurrence", step.weight), pack), k.each(batch * width)
    sample, unit = (k.pin(place) for place in k.unravel(item, (batch, width)))
    time = k.pin(times - 1 - ROUND if step.backwards else ROUND)
    is_first = k.let(f"{k.render(ROUND)} == 0")

    def state(number: int, place: Dim) -> str:
        start, history = step.initial[number], step.stores[number].view
        last = address(history, [time + (1 if step.backwards else -1), sample, place])
        first = load(k, start, address(start, [sample, place]))
        return k.let(f"select({load(k, history, last)}, {first}, {is_first})")

    sums = [k.var("0.0f") for _ in range(gates)]
    with k.loop(ceil_divide(width, RUN)) as run:
        for i in range(RUN):
            value = k.let(f"select(0, {state(0, RUN * run + i)}, {k.below(RUN * run + i, width)})")
            for gate, total in enumerate(sums):
                factor = load(k, weights, address(weights, [run, gate, unit, i]))
                k.emit(f"{total} = fma(as_float({value}), as_float({factor}), {total});")
    totals = [k.read(f"bitcast<i32>({total})") for total in sums]
    totals += [state(number, unit) for number in range(len(step.stores))]
    point, valid = [time, sample, unit], k.below(item, batch * width)
    element = Element(Expressions(k, step.stores), point, valid, totals=totals)
    values = [element.value(each.value) for each in step.stores]
    with k.when(valid):
        for each, value in zip(step.stores, values, strict=True):
            store(k, each.view, address(each.view, point), value)
    return k
