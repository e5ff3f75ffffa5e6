"""Observers that choose a range from a histogram, and may clip rare values.

A bin is a run of float32 bit patterns, so bins are as fine near zero as the values are, and an
outlier costs the rest no resolution. The window of bins ends at the largest magnitude seen. It
slides without resampling, so neither the order of batches nor merging changes a count.
"""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from octavo.errors import OctavoError
from octavo.observers.base import Observer
from octavo.tensor.qparams import single_number

_OCTAVES = 24
_MANTISSA_BITS = 23
_VALUES_IN_CACHE = 2**18
_SAMPLED_ABOVE, _BLOCK, _TAIL_SHARE, _ONE_IN = 2**17, 64, 32, 11


class HistogramObserver(Observer):
    """`counts` is [channel, sign, bin], positive first. Bin 0 holds all below the window."""

    counts: Tensor
    top: Tensor

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        bits = 7 if self.axis is None else 5  # 128 or 32 bins an octave.
        self._shift, self._bins = _MANTISSA_BITS - bits, _OCTAVES << bits
        self.register_buffer("counts", torch.empty(0, dtype=torch.int64))
        self.register_buffer("top", torch.empty(0, dtype=torch.int32))

    def limits(self, counts: Tensor, edges: Tensor) -> Tensor:
        """The largest magnitude to keep, as [channel, side].

        A symmetric observer has one side, and others two. `edges` has one more entry than
        `counts`, and stops rising at the side's extreme.
        """
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self.counts, self.top = self.counts.new_empty(0), self.top.new_empty(0)

    def update(self, rows: Tensor) -> None:
        self._slide()
        bottom = self.top - (self._bins - 1)
        if self.axis is None:
            parts = _tails_and_sample(rows[0])
            counts = sum(
                self._count(values.reshape(1, -1), bottom) * weight for values, weight in parts
            )
        else:
            step = max(1, _VALUES_IN_CACHE // rows.shape[1])
            counts = torch.cat([*map(self._count, rows.split(step), bottom.split(step))])
        self.counts = self.counts + counts

    def absorb(self, other: Self) -> None:
        self._slide()
        self.counts = self.counts + _lowered(other.counts, self.top - other.top)

    def range(self) -> tuple[Tensor, Tensor]:
        self.require_data()
        step = max(1, _VALUES_IN_CACHE // self._bins)
        blocks = (slice(start, start + step) for start in range(0, len(self.top), step))
        limits = torch.cat([self._limits_of(block) for block in blocks]).float()
        return torch.maximum(self.low, -limits[:, -1]), torch.minimum(self.high, limits[:, 0])

    def _count(self, rows: Tensor, bottom: Tensor) -> Tensor:
        bits = rows.view(torch.int32)
        starts = torch.arange(len(bits), dtype=torch.int32)[:, None] * (2 * self._bins)
        bins = (bits & 0x7FFFFFFF).bitwise_right_shift_(self._shift)
        bins = bins.sub_(bottom[:, None]).clamp_min_(0).add_(starts)
        bins = bins.sub_(bits >> 31, alpha=self._bins).flatten()
        return torch.bincount(bins, minlength=len(bits) * 2 * self._bins).view(len(bits), 2, -1)

    def _limits_of(self, channels: slice) -> Tensor:
        counts = self.counts[channels].double()
        extremes = torch.stack([self.high, -self.low], dim=1)[channels].clamp_min(0)
        if self.symmetric:
            counts, extremes = counts.sum(1, keepdim=True), extremes.amax(1, keepdim=True)
        keys = self.top[channels, None] + torch.arange(1 - self._bins, 2, dtype=torch.int32)
        edges = (keys.clamp_min(0) << self._shift).view(torch.float32)
        edges[:, 0] = 0
        return self.limits(counts, torch.minimum(edges[:, None], extremes[..., None]).double())

    def _slide(self) -> None:
        top = torch.maximum(self.low.abs(), self.high.abs()).view(torch.int32) >> self._shift
        if self.top.numel() == 0:
            self.counts = self.counts.new_zeros(len(top), 2, self._bins)
        elif not torch.equal(top, self.top):
            self.counts = _lowered(self.counts, top - self.top)
        self.top = top


class PercentileObserver(HistogramObserver):
    """Clips `100 - percentile` percent of the values at each end, or of the magnitudes."""

    def __init__(self, *, percentile: float = 99.99, **settings: Any) -> None:
        super().__init__(**settings)
        percentile = single_number(percentile, "percentile")
        if not 50 <= percentile <= 100:
            raise OctavoError(f"percentile is {percentile}, but must be from 50 to 100, as 99.99.")
        self.percentile = percentile

    def limits(self, counts: Tensor, edges: Tensor) -> Tensor:
        allowed = counts.sum((1, 2), keepdim=True) * (1 - self.percentile / 100)
        beyond = _sums_beyond(counts)
        last = (beyond > allowed).sum(-1, keepdim=True)
        # The clipped share of the last bin is taken to be spread evenly.
        share = (allowed - beyond.gather(-1, last)) / counts.gather(-1, last).clamp_min(1)
        return edges.gather(-1, last + 1).lerp(edges.gather(-1, last), share.clamp(0, 1))[..., 0]


class L2Observer(HistogramObserver):
    """Chooses the range with the least squared error, from clipping and rounding together.

    Rounding errors are taken to be spread evenly over a step.
    """

    def limits(self, counts: Tensor, edges: Tensor) -> Tensor:
        centres, ends = (edges[..., :-1] + edges[..., 1:]) / 2, edges[..., 1:]
        clipped, first, second = (_sums_beyond(counts * centres**power) for power in range(3))
        clipping = second - 2 * ends * first + ends**2 * clipped
        limits, sides = ends[..., -1].clone(), counts.shape[1]
        # Each side is searched with the other held, and the first once more.
        for side in (0,) if sides == 1 else (0, 1, 0):
            spans = ends[:, side] + (ends[:, side] if sides == 1 else limits[:, 1 - side, None])
            noise = spans / ((self.quant_max - self.quant_min) * 12**0.5)
            rounding = sum(_rounding(counts[:, s], centres[:, s], noise) for s in range(sides))
            errors = clipping[:, side] + rounding
            limits[:, side] = ends[:, side].gather(1, errors.argmin(1, keepdim=True))[:, 0]
        return limits


class KLObserver(HistogramObserver):
    """Chooses the largest magnitude whose quantized distribution diverges least from the true."""

    _CANDIDATES = 2 ** -np.arange(0, 16, 1 / 4)
    _BINS_A_STEP = 4
    _MOST_STEPS = 512

    def limits(self, counts: Tensor, edges: Tensor) -> Tensor:
        extremes = edges[..., -1]
        shares = extremes.amax(1) / extremes.sum(1) / (2 if self.symmetric else 1)
        steps = (shares.nan_to_num() * (self.quant_max - self.quant_min)).clamp(1, self._MOST_STEPS)
        # Zeros are exact at any scale, so bin 0 is left out.
        channels = zip(counts.sum(1)[:, 1:], edges.amax(1)[:, 1:], steps, strict=True)
        best = [self._limit(mass.numpy(), at.numpy(), int(count)) for mass, at, count in channels]
        return torch.tensor(best, dtype=torch.float64)[:, None]

    def _limit(self, counts: np.ndarray, edges: np.ndarray, steps: int) -> float:
        if not counts.any():
            return float(edges[-1])
        limits = edges[-1] * self._CANDIDATES
        grid = np.outer(limits, np.linspace(0, 1, steps * self._BINS_A_STEP + 1))
        below = np.interp(grid, edges, np.append(0, counts.cumsum()) / counts.sum())
        below[0, -1] = 1  # The largest value may sit on an edge.
        true = np.diff(below)
        merged = true.reshape(len(limits), steps, -1).mean(-1).repeat(self._BINS_A_STEP, axis=1)
        # Clipped values get a bin of their own, where the quantized distribution has nothing.
        true, merged = np.c_[true, 1 - below[:, -1]], np.pad(merged, ((0, 0), (0, 1)))
        floor = 0.01 / counts.sum()
        divergence = (true * np.log((true + floor) / (merged + floor))).sum(1)
        return float(limits[divergence.argmin()])


def _tails_and_sample(row: Tensor) -> list[tuple[Tensor, int]]:
    """Values to count, each with its weight.

    Clipping turns on the tails, so in a long row the blocks that hold either tail are counted in
    full. A sample stands for the others, with a prime stride so as not to follow the shape.
    """
    if len(row) <= _SAMPLED_ABOVE:
        return [(row, 1)]
    blocks = row.unfold(0, _BLOCK, _BLOCK)
    in_tail = np.zeros(len(blocks), bool)
    for peaks in (blocks.amax(1).numpy(), -blocks.amin(1).numpy()):
        in_tail |= peaks > np.partition(peaks, rank := -len(blocks) // _TAIL_SHARE)[rank]
        in_tail[peaks.argmax()] = True
    tails = blocks.index_select(0, torch.from_numpy(np.flatnonzero(in_tail)))
    sample = blocks.index_select(0, torch.from_numpy(np.flatnonzero(~in_tail)[::_ONE_IN].copy()))
    return [(torch.cat([tails.flatten(), row[blocks.numel() :]]), 1), (sample, _ONE_IN)]


def _lowered(counts: Tensor, by: Tensor) -> Tensor:
    """The counts in a window that has moved up `by` bins for each channel."""
    bins = (torch.arange(counts.shape[-1]) - by[:, None, None]).clamp_min(0)
    return torch.zeros_like(counts).scatter_add_(-1, bins.expand_as(counts), counts)


def _sums_beyond(values: Tensor) -> Tensor:
    """For each bin, the sum over all later bins."""
    return torch.nn.functional.pad(values[..., 1:].flip(-1).cumsum(-1).flip(-1), (0, 1))


def _rounding(counts: Tensor, centres: Tensor, noise: Tensor) -> Tensor:
    """The squared rounding error at each noise level. A smaller value loses only itself."""
    small = torch.searchsorted(centres.contiguous(), noise)
    lost, number = (
        torch.nn.functional.pad(x.cumsum(-1), (1, 0)) for x in (counts * centres**2, counts)
    )
    return lost.gather(1, small) + (number[:, -1:] - number.gather(1, small)) * noise**2
