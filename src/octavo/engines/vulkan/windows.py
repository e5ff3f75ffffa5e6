"""Where the taps of a convolution or a pool read."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo.engines.vulkan.shader import Kernel
from octavo.program.dims import Dim
from octavo.program.steps import Pool, Product


class Origin(NamedTuple):
    """What is the same for all taps of an output position: its first tap's index and place."""

    corner: Dim
    starts: list[Dim]


class Taps:
    def __init__(self, k: Kernel, step: Product | Pool) -> None:
        self.k, self.source, self.window = k, step.input, step.window
        self.axes = range(len(step.window.kernel))
        w = step.window
        for i in self.axes:
            k.counts.add(
                w.output[i] * w.stride[i] + w.kernel[i] * w.dilation[i] + abs(w.padding[i])
            )

    def origin(self, row: Dim) -> Origin:
        k, source, w = self.k, self.source, self.window
        batch, *places = k.unravel(row, (source.shape[0], *w.output), shared=True)
        starts = [places[i] * w.stride[i] - w.padding[i] for i in self.axes]
        index = source.offset + batch * source.strides[0] + self._along(starts)
        return Origin(k.pin(index), [k.pin(start) for start in starts])

    def at(self, origin: Origin, tap: Sequence[Dim], channel: Dim) -> tuple[Dim, str]:
        """The index that a tap reads, and whether it is inside the input."""
        k, source, w = self.k, self.source, self.window
        steps = [tap[i] * w.dilation[i] for i in self.axes]
        index, inside = origin.corner + k.pin(self._along(steps) + channel), []
        for i in self.axes:
            size, place = source.shape[i + 1], origin.starts[i] + k.pin(steps[i])
            if (w.kernel[i], w.stride[i], w.padding[i], w.output[i]) != (1, 1, 0, size):
                inside.append(k.below(place, size * w.spread[i]))
            if w.spread[i] > 1:
                whole = k.divide(place, w.spread[i])
                inside.append(k.let(f"{k.render(place - whole * w.spread[i])} == 0"))
                index += whole * source.strides[i + 1]
        return index, k.both(*inside)

    def _along(self, places: Sequence[Dim]) -> Dim:
        """The distance in memory, along the axes where it is linear."""
        linear = (i for i in self.axes if self.window.spread[i] == 1)
        return sum(places[i] * self.source.strides[i + 1] for i in linear)
