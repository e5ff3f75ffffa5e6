"""One output's error as a whole, in each sample, and in each part.

A pooled figure follows the largest values. So each sample is also judged against its own signal,
and so is each *part*: a column, or of a wide output the columns of one scale. Where a column
varies about a large offset, only what varies counts as its signal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from octavo.accuracy.metrics import (
    SMALLEST_VOCABULARY,
    Difference,
    comparable,
    decibels,
    looks_like_logits,
)

# Fewer values than this may all be small by chance, so the typical one makes up the number.
_ENOUGH_VALUES = 16
_MOST_SINGLE_COLUMNS = 16
_POWER_STEP = 16.0  # The columns of one part are within a factor of 4 in size.
_LARGE_OFFSET = 3.0  # In deviations.
_FEWEST_ROWS = 8
_LOGITS_VARIANCE = 0.5
_RESOLUTION = 100  # In the dtype's epsilons. What varies by less is the float model's own noise.


@dataclass
class Errors:
    """`held_out` pools the samples that were kept from fitting, and `others` the rest."""

    held_out: Difference
    others: Difference
    samples_db: list[float] = field(default_factory=list)
    signals_db: list[float] = field(default_factory=list)
    column_noise: dict[int | None, Tensor] = field(default_factory=dict)

    @property
    def whole(self) -> Difference:
        return self.held_out if self.held_out.values else self.others

    @property
    def pooled_db(self) -> float:
        both = self.held_out, self.others
        return decibels(sum(x.signal for x in both), sum(x.noise for x in both))


class Yardstick:
    """Made from the float model's values of one output, piece by piece."""

    def __init__(self, name: str, expected: Sequence[Tensor], sample_axis: int | None) -> None:
        self.name, self.sample_axis = name, sample_axis
        self.is_logits = looks_like_logits(name, expected[0])
        columns = {axis: _Columns(axis) for axis in (None, *_column_axes(expected, sample_axis))}
        powers = []
        for piece in expected:
            values = comparable(piece, piece)[0]
            for each in columns.values():
                each.add(values)
            if values.numel():
                powers.append(self._sample_powers(values))
        self.power = columns[None].mean_square
        self._typical = float(torch.cat(powers).mean()) if powers else 0.0
        self.has_long_samples = columns[None].rows >= _ENOUGH_VALUES * sum(map(len, powers))
        resolution = _RESOLUTION * torch.finfo(expected[0].dtype).eps
        if self.is_logits and _has_idle_offset(name, columns.get(expected[0].dim() - 1)):
            resolution = math.inf
        self._parts = {axis: each.parts(resolution) for axis, each in columns.items()}

    def no_errors(self) -> Errors:
        return Errors(Difference(self.is_logits), Difference(self.is_logits))

    def add(self, errors: Errors, expected: Tensor, actual: Tensor, is_held_out: bool) -> None:
        """A shape that depends on the data may change with a rounding, and then says nothing."""
        if expected.shape != actual.shape or not expected.numel():
            return
        (errors.held_out if is_held_out else errors.others).add(expected, actual)
        wanted, given = comparable(expected, actual)
        error = wanted - given
        noises, signals = self._sample_powers(error), self._sample_signals(wanted)
        errors.samples_db += _decibels(signals, noises).tolist()
        errors.signals_db += (10 * signals.log10()).tolist()
        for axis in self._parts:
            energies = _energies(_by_column(error, axis), (0, 2))
            errors.column_noise[axis] = errors.column_noise.get(axis, 0) + energies

    def worst_part_db(self, errors: Errors) -> float:
        found = (self._parts[axis].worst_db(noise) for axis, noise in errors.column_noise.items())
        return min(found, default=math.inf)

    def least_signal(self, values: Tensor) -> Tensor:
        """For each of `values`, the least power that its error is held against. It broadcasts."""
        signals = self._sample_signals(comparable(values, values)[0]) if values.numel() else None
        least = torch.full([1] * values.dim(), self.power, dtype=torch.float64)
        if signals is not None:
            signals = signals.where(signals > 0, self.power)
            least = least.minimum(_along(signals, self.sample_axis, values))
        for axis, parts in self._parts.items():
            if axis is None or values.shape[axis] == len(parts.powers):
                least = least.minimum(_along(parts.powers, axis, values))
        return least

    def _sample_powers(self, x: Tensor) -> Tensor:
        rows = _by_column(x, self.sample_axis)
        return _energies(rows, (0, 2)) / rows[:, 0].numel()

    def _sample_signals(self, x: Tensor) -> Tensor:
        """A sample that is nearly all zeros, or silent, is held against the typical one too."""
        counts = _by_column(x, self.sample_axis).count_nonzero((0, 2))
        missing = (1 - counts / _ENOUGH_VALUES).clamp_min(0)
        own = self._sample_powers(x)
        return own.maximum(own.lerp(own.new_tensor(self._typical), missing.double()))


@dataclass(frozen=True)
class _Parts:
    """By column: its signal's power, infinite where it is not judged, and its part's number."""

    powers: Tensor
    numbers: Tensor
    rows: int

    def worst_db(self, noise: Tensor) -> float:
        judged = self.powers.isfinite()
        if not judged.any():
            return math.inf
        signals, noises = (
            torch.bincount(self.numbers[judged], x[judged])
            for x in (self.powers * self.rows, noise)
        )
        return float(_decibels(signals, noises).min())


class _Columns:
    """The moments of each index of one axis, or with no axis those of all values."""

    def __init__(self, axis: int | None) -> None:
        self.axis, self.rows = axis, 0
        self.mean = self.spread = self.nonzero = torch.zeros(1, dtype=torch.float64)
        self.is_share = torch.ones(1, dtype=torch.bool)

    @property
    def mean_square(self) -> float:
        return float((self.mean.square() + self.spread / max(1, self.rows)).mean())

    def add(self, values: Tensor) -> None:
        if not values.numel():
            return
        x = _by_column(values, self.axis)
        count, centre = x[:, 0].numel(), x.mean((0, 2), keepdim=True)
        gap, total = centre.flatten().double() - self.mean, self.rows + count
        self.spread = self.spread + _energies(x - centre, (0, 2))
        self.spread += gap.square() * (self.rows * count / total)
        self.mean, self.rows = self.mean + gap * (count / total), total
        self.nonzero = self.nonzero + x.count_nonzero((0, 2))
        self.is_share = self.is_share & (x.amin((0, 2)) >= 0) & (x.amax((0, 2)) <= 1)

    def parts(self, resolution: float) -> _Parts:
        variance, offset = self.spread / max(1, self.rows), self.mean.square()
        is_centred = (offset > _LARGE_OFFSET**2 * variance) & (variance > resolution**2 * offset)
        is_centred &= self.rows >= _FEWEST_ROWS
        scales = torch.arange(len(variance))
        if len(variance) > _MOST_SINGLE_COLUMNS:
            sizes = (variance + offset).clamp_min(1e-300).log() / math.log(_POWER_STEP)
            sizes[self.is_share] = math.inf  # Probabilities have one unit, however small.
            scales = 2 * sizes.floor().unique(return_inverse=True)[1] + is_centred
        powers = variance + offset * ~is_centred
        # What a ReLU lets through now and then is near its threshold, and has no scale of its own.
        is_judged = (2 * self.nonzero > self.rows) & (powers > torch.finfo(torch.float32).tiny)
        numbers = scales.unique(return_inverse=True)[1]
        sizes = torch.bincount(numbers, is_judged.double())[numbers]
        powers = (torch.bincount(numbers, powers * is_judged)[numbers] / sizes).where(
            is_judged & (sizes * self.rows >= _ENOUGH_VALUES), math.inf
        )
        return _Parts(powers, numbers, self.rows)


def _has_idle_offset(name: str, classes: _Columns | None) -> bool:
    """Whether an output that looks like logits is left to the limit on divergence.

    That bounds its error in nats, which serves true logits, and all that varies by a nat or so.
    """
    if "logit" in name.lower() or classes is None:
        return "logit" in name.lower()
    count, varies = len(classes.mean), classes.spread.mean() >= _LOGITS_VARIANCE * classes.rows
    return count >= SMALLEST_VOCABULARY or (count > _MOST_SINGLE_COLUMNS and bool(varies))


def _column_axes(pieces: Sequence[Tensor], sample_axis: int | None) -> list[int]:
    """The channels' axis and the last, if they keep their size."""
    rank = pieces[0].dim()
    if any(x.dim() != rank for x in pieces):
        return []
    axes = [axis for axis in dict.fromkeys((min(1, rank - 1), rank - 1)) if axis >= 0]
    return [a for a in axes if a != sample_axis and len({x.shape[a] for x in pieces}) == 1]


def _by_column(x: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return x.reshape(1, 1, -1)
    return x.reshape(x.shape[:axis].numel(), x.shape[axis], -1)


def _along(values: Tensor, axis: int | None, like: Tensor) -> Tensor:
    return values.view([-1 if each == axis else 1 for each in range(like.dim())])


def _energies(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(x, dim=axes, dtype=torch.float64).square()


def _decibels(signals: Tensor, noises: Tensor) -> Tensor:
    figures = (10 * (signals / noises).log10()).nan_to_num(-math.inf, math.inf, -math.inf)
    return figures.where(noises != 0, math.inf)
