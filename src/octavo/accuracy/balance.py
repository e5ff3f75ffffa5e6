"""Finding the scale for each channel that shares the error best between inputs and weights.

Dividing a channel by `s` and multiplying the weights that read it by `s` changes nothing in
float. But a quantizer's step follows the largest of the values that share it, and its error
counts through whatever those values are multiplied by. Each quantizer is one `Term`. With the
largest value smoothed to a p-norm, their sum is convex in `log s`, and a few steps solve it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.accuracy.products import Product
from octavo.accuracy.sites import Activations, Site
from octavo.accuracy.survey import Table

_POWER = 8
_STEPS = 12
_LARGEST_SCALE = 1e4
_MOST_ROWS = 2048
# A channel that was quiet in the survey may not stay so. Its values, or its effect on the outputs,
# are taken to be large enough to contribute these shares of what the median channel does.
_QUIETEST = 0.75
_IDLEST = 0.2
# What compensated rounding leaves of a weight's noise.
_ROUNDING_GAIN = 0.5
_TINY = 1e-30


class Term:
    """The noise `weights @ step^2 / 12 * sum(spread * s^(2 sign))`.

    A row's step is the largest of `magnitudes / s^sign`, over `levels`.
    """

    def __init__(
        self, magnitudes: Tensor, weights: Tensor, spread: Tensor, levels: float, sign: int
    ) -> None:
        # Rows and columns are normalized, so that the powers stay within float32.
        columns = magnitudes.mean(0).clamp_min(_TINY)
        relative = magnitudes / columns
        rows = relative.amax(1).clamp_min(_TINY)
        self.powers = relative.div_(rows[:, None]).clamp_min_(3e-3).square_().square_().square_()
        self.log_columns = columns.double().log()
        self.weights = weights.double() * rows.double().square() / (12 * levels**2)
        self.spread, self.sign = spread.double(), sign

    def noise(self, scale: Tensor) -> float:
        return float(self.pulls(scale.double().log())[0].sum())

    def pulls(self, log_scale: Tensor) -> tuple[Tensor, Tensor]:
        """The noise, shared out over the channels that a larger and a smaller scale would help."""
        sizes = self.log_columns - self.sign * log_scale
        factors = (_POWER * (sizes - sizes.max())).exp()
        sums = (self.powers @ factors.float().clamp_min(1e-16)).double()
        squares = self.weights * sums ** (2 / _POWER) * (2 * sizes.max()).exp()
        slopes = squares / sums
        by_step = factors * ((slopes / slopes.max().clamp_min(1e-300)).float() @ self.powers)
        by_spread = self.spread * (2 * self.sign * log_scale).exp()
        noise = squares.sum() * by_spread.sum()
        first, second = (noise * x / x.sum().clamp_min(1e-300) for x in (by_step, by_spread))
        return (first, second) if self.sign > 0 else (second, first)


def solve(terms: Sequence[tuple[Term, Tensor]], free: Tensor) -> Tensor:
    """Each term comes with the indices of its channels. The scales that are not `free` stay 1."""
    log_scale, limit = torch.zeros(len(free), dtype=torch.float64), math.log(_LARGEST_SCALE)
    for _ in range(_STEPS):
        up, down = torch.full((2, len(free)), 1e-200, dtype=torch.float64)
        for term, channels in terms:
            larger, smaller = term.pulls(log_scale[channels])
            up.index_add_(0, channels, larger)
            down.index_add_(0, channels, smaller)
        log_scale += free * (up.log() - down.log()).nan_to_num(0, 0, 0) / (_POWER + 2)
        if free.all():
            log_scale -= log_scale.median()
        log_scale.clamp_(-limit, limit)
    return log_scale.exp().float()


def activation_term(site: Site, seen: Activations) -> Term:
    levels = (site.observer.quant_max - site.observer.quant_min) / 2
    busy = (seen.weights @ (seen.rows != 0).float()).clamp_min(0.1)
    if site.is_dynamic:
        sizes = (seen.weights @ seen.rows.square()).sqrt()
        least = _least_sizes(sizes, seen.sensitivity)
        magnitudes, weights = seen.rows.abs().clamp_min_(least), seen.weights
    else:
        # The norm over pieces leans to the largest peak, but varies less by chance.
        peaks = torch.maximum(-seen.lows, seen.highs).double()
        sizes = torch.linalg.vector_norm(peaks, _POWER, dim=0).float()
        least = _least_sizes(sizes, seen.sensitivity)
        magnitudes, weights = sizes.clamp_min(least)[None], torch.ones(1)
        levels *= 1 if site.observer.symmetric or seen.lows.min() < 0 else 2
    spread = _with_idle_ones(seen.sensitivity, sizes.clamp_min(least)) * busy
    return Term(magnitudes, weights, spread, levels, sign=1)


def weight_terms(products: Sequence[Product], seen: Activations) -> list[Term]:
    """None for a depthwise layer, whose own scales absorb those of its input."""
    terms = []
    for product in products:
        matrices, taps = product.as_matrices(product.layer.weight), product.taps
        if matrices.shape[2] == taps and product.groups > 1:
            continue
        stride = 1 + matrices.shape[1] // _MOST_ROWS
        magnitudes = matrices[:, ::stride].abs().unflatten(2, (-1, taps)).amax(3)
        weights = product.sensitivity[:, ::stride].flatten()
        weights = weights * (product.sensitivity.sum() / weights.sum()).nan_to_num(0, 0, 0)
        weights = _with_idle_ones(weights, magnitudes.amax(2).flatten())
        sizes = product.centred_rows().square_().mean(1).view(-1, taps).sum(1).sqrt()
        spread = sizes.clamp_min(_least_sizes(sizes, seen.sensitivity)).square()
        spread *= _ROUNDING_GAIN / product.groups
        terms.append(
            Term(torch.block_diag(*magnitudes), weights, spread, _levels(product), sign=-1)
        )
    return terms


def weight_noise(product: Product, candidates: Sequence[Tensor]) -> Tensor:
    """What rounding would cost for each of these weights of a Linear, were its inputs as loud."""
    peaks = torch.stack(
        [x.abs().amax(1) * (x.norm() / candidates[0].norm()) ** -1 for x in candidates]
    )
    spread = product.centred_rows().square_().mean(1).sum() * _ROUNDING_GAIN
    return (peaks / _levels(product)).square() @ product.sensitivity[0] * spread / 12


def table_terms(products: Sequence[Product], tables: Sequence[Table]) -> list[Term]:
    """For the tables that are to share the integers of one of these layers."""
    terms = []
    for table in tables:
        if table.head and table.head in products and (used := table.rows > 0).any():
            shares = table.rows[used] / table.rows.sum()
            magnitudes = table.head.layer.weight[used].abs()
            terms.append(Term(magnitudes, shares, table.columns, _levels(table.head), sign=-1))
    return terms


def _levels(product: Product) -> float:
    bounds, observer = product.layer.bounds, product.layer.choice.qconfig.weight
    assert observer is not None
    # The group norm of a row of typical weights is about 1.3 times its peak.
    return min(observer.quant_max, bounds.weight_group_norm / 1.3 if bounds else math.inf)


def _least_sizes(sizes: Tensor, sensitivity: Tensor) -> Tensor:
    """For channels that were quiet. None is taken to be larger than the average."""
    effects = sensitivity.sqrt()
    least = _QUIETEST * _typical(sizes * effects) / effects.clamp_min(_TINY)
    return least.clamp_max(sizes.mean())


def _with_idle_ones(sensitivity: Tensor, sizes: Tensor) -> Tensor:
    """A channel that no gradient reached, behind a ReLU that stayed off, still has some."""
    least = _IDLEST * _typical(sizes * sensitivity.sqrt()) / sizes.where(sizes > 0, torch.inf)
    return sensitivity.clamp_min(least.square().clamp_max(sensitivity.mean()))


def _typical(values: Tensor) -> float:
    return float(values[values > 0].median().nan_to_num())
