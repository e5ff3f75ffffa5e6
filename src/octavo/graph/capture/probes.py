"""Compare a captured graph with the eager model on inputs of chosen sizes."""

import enum
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter

from octavo.errors import OctavoError
from octavo.graph.capture.legal_indices import LegalIndices, zeroed_if_index
from octavo.graph.capture.module import CapturedGraph
from octavo.graph.capture.resize import Axis, accepts_sizes, axes_of, resized
from octavo.graph.capture.subject import Subject, plain_inference
from octavo.graph.capture.values import describe
from octavo.program.structure import Constant, Group, Slot, Structure

# Shares of the output's energy. Decomposed ops round differently, and in 16 bits that adds up.
_NOISE, _HALF_NOISE = 1e-6, 2e-3
_NOISE_FLOOR = 1e-12
_MOST_FLIPS = 0.01
_LOUDER = 8


class Outcome(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    FAILS = enum.auto()  # Only the graph raises.
    REJECTED = enum.auto()  # By the eager model.

    @property
    def is_wrong(self) -> bool:
        return self in (Outcome.DIFFERS, Outcome.FAILS)


class Prober:
    def __init__(self, subject: Subject, graph: CapturedGraph, output: Structure) -> None:
        self.subject, self.graph, self.output = subject, graph, output
        self._samples = [_not_blank(tensor) for tensor in subject.example]
        self._outcomes: dict[tuple[int, ...], Outcome] = {}
        values = (node.meta.get("val") for node in graph.graph.nodes)
        self._noise = tolerated_noise(x.dtype for x in values if isinstance(x, Tensor))

    def outcome(self, sizes: Mapping[Axis, int]) -> Outcome:
        key = tuple((axes_of(self._samples) | dict(sizes)).values())
        if key not in self._outcomes:
            outcome = self._compare(tensors := resized(self._samples, sizes))
            zeroed = list(map(zeroed_if_index, tensors))
            # The model may take these sizes, and refuse only an index into what was cut off.
            if outcome is Outcome.REJECTED and any(map(operator.is_not, zeroed, tensors)):
                outcome = self._compare(zeroed)
            self._outcomes[key] = outcome
        return self._outcomes[key]

    def louder_outcome(self, sizes: Mapping[Axis, int]) -> Outcome:
        tensors = resized(self._samples, sizes)
        if not any(x.is_floating_point() for x in tensors):
            return Outcome.AGREES
        return self._compare([x * _LOUDER if x.is_floating_point() else x for x in tensors])

    def accepts(self, sizes: Mapping[Axis, int]) -> bool:
        return accepts_sizes(self.subject, sizes)

    def matches(self, result: Any, outputs: Sequence[Tensor]) -> bool:
        """Whether the graph's flat `outputs` are the eager model's `result`."""
        tensors: list[Tensor] = []
        try:
            expected = _align(self.output, describe(result, tensors, objects=True), tensors)
        except OctavoError:
            return False
        return expected is not None and all(
            close(*pair, self._noise) for pair in zip(expected, outputs, strict=True)
        )

    def _compare(self, tensors: list[Tensor]) -> Outcome:
        try:
            with LegalIndices():
                result = self.subject.run(tensors)
        except Exception:
            return Outcome.REJECTED
        try:
            with plain_inference(), LegalIndices():
                outputs = Interpreter(self.graph).run(*tensors)
        except Exception:
            return Outcome.FAILS
        return Outcome.AGREES if self.matches(result, outputs) else Outcome.DIFFERS


def tolerated_noise(dtypes: Iterable[torch.dtype]) -> float:
    return _HALF_NOISE if {torch.float16, torch.bfloat16} & set(dtypes) else _NOISE


def close(expected: Tensor, actual: Tensor, share: float) -> bool:
    """Whether the two differ by no more than `share` of the energy, as rounding would."""
    if expected.shape != actual.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return int((expected != actual).sum()) <= _MOST_FLIPS * expected.numel()
    if torch.equal(expected, actual):
        return True
    finite = expected.isfinite()
    noise = (expected - actual).where(finite, 0).abs().double().square().sum()
    signal = expected.where(finite, 0).abs().double().square().sum()
    limit = share * signal + _NOISE_FLOOR * expected.numel()
    return torch.equal(finite, actual.isfinite()) and bool(noise <= limit)


def _align(traced: Structure, eager: Structure, tensors: list[Tensor]) -> list[Tensor] | None:
    """The eager tensors in the traced order. A size that the model returns is a plain number."""
    match traced, eager:
        case Slot(is_number=True), Constant(value=int() | float() as number):
            return [
                torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
            ]
        case Slot(), Slot():
            return [tensors.pop(0)]
        case Group(), Group() if traced.keys == eager.keys:
            parts = [_align(a, b, tensors) for a, b in zip(traced.items, eager.items, strict=True)]
            return None if None in parts else [x for part in parts for x in part or ()]
    return [] if traced == eager else None


def _not_blank(tensor: Tensor) -> Tensor:
    """Zeros would hide most differences."""
    if tensor.is_floating_point() and not tensor.any():
        return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor.dtype)
    return tensor
