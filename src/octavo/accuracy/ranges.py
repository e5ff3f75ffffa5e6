"""Choosing each static range by the noise that rounding and clipping cause together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.accuracy.sites import Activations, Site, extremes
from octavo.accuracy.survey import Survey
from octavo.graph.layers import Layer
from octavo.graph.ops import largest_group_norm
from octavo.observers.base import Observer

# How far a limit may lie below the largest calibrated magnitude, in shares of the largest surveyed
# one. What the survey missed, it cannot weigh.
_CUTS = torch.linspace(0, 0.5, 13)
# A piece's extreme stands for its neighbours too, which are large as well, all err the same
# way, and matter more than the average value.
_EXTREME_WEIGHT = 200.0
# What headroom may add to the noise of all ranges: a share of it, and at most.
_HEADROOM_SHARE, _MOST_HEADROOM_NOISE = 0.5, 2e-4
_MOST_HEADROOM, _AT_A_CEILING = 2.5, 0.98
# A bounded layer is fast only on rows whose group norms are small enough.
_FAST_ROWS = 0.98
_INT16_MAX = 32767


class Range(NamedTuple):
    low: float
    high: float
    noise: float


def drop_empty_ranges(layers: list[Layer]) -> None:
    """An input that was 0 throughout calibration, as a first state is, has no range."""
    for layer in layers:
        is_static = layer.precision == "int8" and not (
            layer.fixed or layer.choice.dtypes.is_dynamic
        )
        observer = layer.input_observer if is_static else None
        if observer and observer.calibrated and not (observer.low.any() or observer.high.any()):
            precision = "weight-int8" if layer.can_run_as("weight-int8") else "float"
            layer.set_precision(precision, "its input was always 0 in calibration.")


def choose_ranges(survey: Survey) -> None:
    own = {x: sites for x, sites in survey.by_observer().items() if not sites[0].fixed}
    best = {
        observer: best_range(
            observer, [x.seen for x in sites], max(map(_width_for_short_sums, sites))
        )
        for observer, sites in own.items()
    }
    noise = min(sum(each.noise for each in best.values()) * _HEADROOM_SHARE, _MOST_HEADROOM_NOISE)
    for observer, sites in own.items():
        seen = [site.seen for site in sites]
        observer.reset()  # What it saw may have been rescaled since.
        observer.observe(torch.tensor(extremes(seen)))
        observer.pin(*_with_headroom(seen, best[observer], noise / len(own)))


def best_range(observer: Observer, seen: Sequence[Activations], least_width: float = 0) -> Range:
    low, high = extremes(list(seen))
    limits = max(-low, high) - _CUTS * max(each.peak for each in seen)
    lows, highs = (-limits).clamp_min(low), limits.clamp_max(high)
    widths = 2 * limits if observer.symmetric else highs - lows
    steps = widths / (observer.quant_max - observer.quant_min)
    noises = torch.stack([_noises(each, lows, highs, steps) for each in seen]).sum(0)
    allowed = widths >= min(least_width, float(widths[0]))
    best = int(noises.where(allowed, torch.inf).argmin())
    return Range(float(lows[best]), float(highs[best]), float(noises[best]))


def _with_headroom(seen: Sequence[Activations], best: Range, spare: float) -> tuple[float, float]:
    """Widen a range as far as `spare` noise allows, so that fewer samples are recomputed.

    Some inner values reach twice their record in one photo of thirty, as few samples fail to show.
    """
    for each in seen:
        peaks = torch.maximum(-each.lows, each.highs).amax(1).sort(descending=True).values
        if len(peaks) > 2 and peaks[2] > _AT_A_CEILING * peaks[0]:
            return best.low, best.high
    factor = min(math.sqrt(1 + spare / best.noise), _MOST_HEADROOM) if best.noise else 1.0
    return best.low * factor, best.high * factor


def site_noise(site: Site, seen: Activations | None = None) -> float:
    """That of the site's present parameters, or of the best ones for other activations."""
    if site.is_dynamic:
        seen = seen or site.seen
        return seen.noise(site.layers[0].fake_quantize_input(seen.rows) - seen.rows)
    if seen:
        return best_range(site.observer, [seen]).noise
    params = site.observer.qparams()
    step = torch.tensor([float(params.scale)])
    low, high = ((x - int(params.zero_point)) * step for x in (params.quant_min, params.quant_max))
    return float(_noises(site.seen, low, high, step))


def _noises(seen: Activations, lows: Tensor, highs: Tensor, steps: Tensor) -> Tensor:
    """For each range, from the widest to the narrowest."""
    # A value below half a step becomes 0, so the zeros that a ReLU writes have no error.
    middle = float(steps[len(steps) // 2])
    rounding = seen.noise(seen.rows.abs().clamp_max_(middle / 12**0.5))
    noises = rounding * (steps / middle).square() if middle else torch.zeros_like(steps)
    rare = torch.full((len(seen.lows),), _EXTREME_WEIGHT / seen.count)
    for values, weights in ((seen.rows, seen.weights), (seen.lows, rare), (seen.highs, rare)):
        row, channel = ((values < lows[-1]) | (values > highs[-1])).nonzero(as_tuple=True)
        outer = values[row, channel, None]
        cuts = (outer - outer.clamp(lows, highs)).square()
        noises += (weights[row] * seen.sensitivity[channel]) @ cuts
    return noises


def _width_for_short_sums(site: Site) -> float:
    norms = [layer.bounds.weight_group_norm for layer in site.layers if layer.bounds]
    if not norms or not len(site.seen.rows):
        return 0.0
    sizes, order = largest_group_norm(site.seen.rows).sort()
    typical = sizes[
        min(len(sizes) - 1, int((site.seen.weights[order].cumsum(0) < _FAST_ROWS).sum()))
    ]
    levels = site.observer.quant_max - site.observer.quant_min
    return float(typical) * levels * max(norms) / _INT16_MAX
