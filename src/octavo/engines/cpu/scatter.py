"""The kernel of a Scatter. It is one task, since the order of the writes decides the result."""

from octavo.engines.cpu.kernel import Kernel, Phase, Split, Workshop
from octavo.program.steps import Scatter


def scatter_kernel(step: Scatter, shop: Workshop, index: int) -> Kernel:
    k = Kernel("scatter", shop, index)
    with k.loop(0, k.size(step.index.shape[0])) as number:
        place = k.load(k.element(step.index, [number]), "int64")
        with k.when(place.is_index_below(k.size(step.output.shape[0]))):
            target = k.element(step.output, [place])
            value = k.load(k.element(step.value, [number]), step.value.dtype)
            k.store(target, k.load(target, value.dtype) + value if step.accumulate else value)
    k.charge(Phase.OTHER)
    k.schedule = lambda size, threads: Split(1, 0)
    return k
