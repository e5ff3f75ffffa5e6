"""Calibration calls with their float outputs, on which the final model is measured."""

from collections import deque
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from octavo.graph.capture.calls import Call
from octavo.graph.capture.errors import NotCapturable
from octavo.graph.capture.values import describe, own_copy, tensors_in
from octavo.program.structure import slot_names

_MOST_CALLS = 16
_MOST_BYTES = 128 * 2**20


class Sample(NamedTuple):
    """`axes` has the axis of each output along which its samples lie, where that is known."""

    call: Call
    outputs: list[Tensor]
    is_held_out: bool = False
    axes: tuple[int | None, ...] | None = None

    def axis(self, output: int) -> int | None:
        if self.axes is not None:
            return self.axes[output]
        leading = {x.shape[:1] for x in self.call.tensors() if x.dim()}
        return 0 if self.outputs[output].shape[:1] in leading else None


class Samples:
    """Keeps the last few calls until it is closed, and always the very last."""

    def __init__(self) -> None:
        self.kept: deque[Sample] = deque(maxlen=_MOST_CALLS)
        self.is_open, self.seen = True, 0

    @classmethod
    def closed(cls, samples: Iterable[Sample]) -> "Samples":
        kept = cls()
        kept.kept, kept.is_open = deque(samples), False
        return kept

    def add(self, call: Call, result: Any) -> None:
        if self.is_open:
            self._keep(Sample(call.copy(), list(map(own_copy, output_tensors(result)))))

    def share(self, parts: int) -> dict[int, Sample]:
        """What one of so many processes gives to `interleaved`: its last calls, by number."""
        numbers = range(self.seen - 1, self.seen - 1 + _MOST_CALLS // -parts, -1)
        return dict(zip(numbers, reversed(self.kept), strict=False))

    @classmethod
    def interleaved(cls, shares: Sequence[dict[int, Sample]]) -> "Samples":
        merged = cls()
        for _, sample in sorted((x for each in shares for x in each.items()), key=itemgetter(0)):
            merged._keep(sample)
        return merged

    def __deepcopy__(self, memo: dict[int, Any]) -> "Samples":
        """Each stage copies its graph. The tensors are never written to, so copies share them."""
        other = Samples()
        other.kept = self.kept.copy()
        other.is_open, other.seen = self.is_open, self.seen
        return other

    def _keep(self, sample: Sample) -> None:
        self.kept.append(sample)
        self.seen += 1
        while len(self.kept) > 1 and self._bytes() > _MOST_BYTES:
            self.kept.popleft()

    def _bytes(self) -> int:
        return sum(x.call.nbytes() + sum(y.nbytes for y in x.outputs) for x in self.kept)


def output_tensors(result: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_outputs(result)]


def named_outputs(result: Any) -> list[tuple[str, Tensor]]:
    tensors: list[Tensor] = []
    try:
        names = slot_names(describe(result, tensors, objects=True), "output")
    except NotCapturable:  # Python code around the graphs may return anything.
        return [(f"output[{index}]", x) for index, x in enumerate(tensors_in(result))]
    return [(name.removeprefix("output."), x) for name, x in zip(names, tensors, strict=True)]
