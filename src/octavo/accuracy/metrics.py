"""How far a tensor is from the float model's, summed over batches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# An unnamed output is taken for logits only if a softmax of it would not be all ones and zeros.
_WIDEST_LOGITS = 20.0
SMALLEST_VOCABULARY = 1000
_VALUES_AT_ONCE = 2**20
_MASKED = 1e30
_LEAST_FILL, _NEAR_FILL = 9.9e3, 0.01  # Masks are also filled with -1e4, -1e9 and the like.


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def energy(x: Tensor) -> float:
    pieces = x.reshape(-1).split(_VALUES_AT_ONCE)
    return sum(torch.linalg.vector_norm(each, dtype=torch.float64).item() ** 2 for each in pieces)


def comparable(expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype, with 0 wherever the float model has NaN, an infinity or a mask's value."""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    expected, actual = expected.to(dtype), actual.to(dtype)
    if not expected.numel() or -_LEAST_FILL < expected.min() <= expected.max() < _MASKED:
        return expected, actual
    counts = expected.abs() < _MASKED
    lowest = float(expected.where(counts, 0).min())
    fill = -(10.0 ** round(math.log10(-lowest))) if lowest <= -_LEAST_FILL else 0.0
    for each in (fill, torch.finfo(torch.float16).min):
        if abs(lowest - each) < _NEAR_FILL * -each and expected.max() > each / 100:
            counts &= expected > each * (1 - _NEAR_FILL)
    return expected.where(counts, 0), actual.where(counts, 0)


def looks_like_logits(name: str, values: Tensor) -> bool:
    """Whether the last axis of this output holds the scores of classes."""
    if not values.is_floating_point() or values.dim() not in (2, 3) or not values.numel():
        return False
    if "logit" in name.lower():
        return values.shape[-1] > 1
    fewest = 2 if values.dim() == 2 else SMALLEST_VOCABULARY
    is_unnamed = name.partition("[")[0] == "output"
    return is_unnamed and values.shape[-1] >= fewest and bool(values.std() <= _WIDEST_LOGITS)


@dataclass
class Difference:
    """For logits it also counts the rows whose top class agrees, and their KL divergence."""

    is_logits: bool = False
    signal: float = 0.0
    noise: float = 0.0
    values: int = 0
    rows: int = 0
    agreeing: int = 0
    total_divergence: float = 0.0
    worst_divergence: float = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """They must have one shape."""
        if not expected.numel():
            return
        self.values += expected.numel()
        width = expected.shape[-1] if self.is_logits else 1
        pieces = (
            x.reshape(-1, width).split(1 + _VALUES_AT_ONCE // width) for x in (expected, actual)
        )
        for wanted, given in zip(*pieces, strict=True):
            if self.is_logits:
                self._add_classes(wanted.float(), given.float())
            wanted, given = comparable(wanted, given)
            self.signal += energy(wanted)
            self.noise += energy(wanted - given)

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.rows if self.rows else None

    @property
    def divergence(self) -> float:
        """The mean over rows but the worst, in nats. One near tie would decide it among a few."""
        return max(0.0, self.total_divergence - self.worst_divergence) / max(1, self.rows - 1)

    def _add_classes(self, expected: Tensor, actual: Tensor) -> None:
        self.rows += len(expected)
        self.agreeing += int((expected.argmax(1) == actual.argmax(1)).sum())
        wanted, given = expected.log_softmax(1), actual.log_softmax(1)
        divergences = (wanted.exp() * (wanted - given)).nansum(1)
        self.total_divergence += float(divergences.sum())
        self.worst_divergence = max(self.worst_divergence, float(divergences.max()))
