"""Rounding weights so that their errors cancel on typical inputs, as GPTQ does.

With `H` the second moments of the inputs, an error `e` costs `e H e^T`. Write `H = L D L^T` with
a unit diagonal in `L`: the cost is the sum over k of `D[k] * (e[k] + sum(e[j] L[j, k], j > k))^2`.
So, from the last column to the first, each weight is moved by that sum and then rounded.
Columns are taken in blocks, which bounds the time and needs fewer samples.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.accuracy.products import Product
from octavo.graph.choice import QuantizedWeight
from octavo.graph.weights import within_bounds

_BLOCK = 512
_MOST_MOMENTS = 2**23
_RUN = 32
_CHANNELS_AT_ONCE = 8192
_MOST_CHECKED_ROWS = 160
_LEAST_DAMPING = 0.02
_DAMPING = 0.5
_LEAST_SIZE = 0.2
# Compensation moves integers further than rounding does, so a bounded scale needs room. A channel
# that still breaks a bound gets more, and is rounded again.
_ROOM = (1.01, 1.05)
_FEW_FAILURES = 0.01
_BUSIEST = 4
_STRETCHES = torch.linspace(1, 1.08, 24)
_COMPENSATED_SHARE = 0.5


def round_weight(product: Product) -> float:
    """Pin the better of compensated and plain rounding, and return its noise.

    That is measured on rows that the compensation did not see.
    """
    layer = product.layer
    nearest, rows = layer.quantized_weight(), product.centred_rows()
    fitting, checking = rows[:, : product.fitted], rows[:, product.fitted :]
    checking = checking[:, :: 1 + checking.shape[1] // _MOST_CHECKED_ROWS].contiguous()
    if (
        layer.fixed
        or product.shared is not None
        or not checking.numel()
        or not _is_symmetric(nearest)
    ):
        return _noise(product, nearest, product.rows if layer.fixed else rows)
    integers, scales = _compensated(product, nearest, fitting)
    plain = _noise(product, nearest, checking)
    params = nearest.params._replace(scale=scales.numpy())
    noise = _noise(product, QuantizedWeight(integers, params), checking)
    if not noise < plain:
        integers, scales = nearest.integers, torch.from_numpy(nearest.params.scale)
    layer.pin_weight(integers, scales)
    return min(plain, noise)


def _noise(product: Product, weight: QuantizedWeight, rows: Tensor) -> float:
    errors = product.rounding_errors(weight)
    parts = errors.split(_CHANNELS_AT_ONCE, 1)
    squares = torch.cat([(part @ rows.mT).square_().mean(2) for part in parts], 1)
    return float((squares * product.sensitivity).sum())


def _is_symmetric(weight: QuantizedWeight) -> bool:
    params = weight.params
    return params.axis is not None and params.quant_min < 0 and not params.zero_point.any()


def _compensated(product: Product, nearest: QuantizedWeight, rows: Tensor) -> tuple[Tensor, Tensor]:
    layer, limits = product.layer, (nearest.params.quant_min, nearest.params.quant_max)
    matrices, scales = product.as_matrices(layer.weight), torch.tensor(nearest.params.scale)
    rounder = _Rounder(rows, product.taps)

    def fitted(room: float) -> Tensor:
        if product.groups > 1:
            return scales * room
        return scales * room * _lucky_stretch(matrices[0], scales * room, rows[0])

    if layer.bounds is None:
        integers = rounder.round(matrices / product.per_output(scales := fitted(1)), *limits)
        return product.as_weight(integers), scales
    integers, pending = nearest.integers.clone(), torch.ones(len(scales), dtype=torch.bool)
    for room in _ROOM:
        chosen, wider = pending.view(product.groups, -1).any(0), fitted(room)
        steps = matrices[:, chosen].div_(product.per_output(wider)[:, chosen])
        trial = rounder.round(steps, *limits).reshape(-1, *integers.shape[1:])
        channels = chosen.repeat(product.groups).nonzero().flatten()
        passed = within_bounds(trial, layer.bounds) & pending[channels]
        done = channels[passed]
        integers[done], scales[done], pending[done] = trial[passed], wider[done], False
        if pending.float().mean() <= _FEW_FAILURES:
            break
    return integers, scales


def _lucky_stretch(matrix: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
    """For each channel, a slightly larger scale at which its busiest columns round well.

    A few inputs can be so large that no other column makes up for the error in their weights.
    """
    squares = rows.square().mean(0)
    largest, busiest = squares.topk(min(_BUSIEST, len(squares)))
    rest = (squares.sum() - largest.sum()) / 12 * _COMPENSATED_SHARE
    steps = matrix[:, None, busiest] / (scales[:, None] * _STRETCHES)[..., None]
    errors, moments = steps - steps.round(), rows[:, busiest].T @ rows[:, busiest] / len(rows)
    costs = ((errors @ moments * errors).sum(2) + rest) * _STRETCHES.square()
    return _STRETCHES[costs.argmin(1)]


class _Rounder:
    """Holds `L` for each block of each group. A block's busiest columns are rounded first."""

    def __init__(self, rows: Tensor, taps: int) -> None:
        self.groups, count, self.depth = rows.shape
        affordable = _MOST_MOMENTS // (self.groups * self.depth)
        blocks = -(-self.depth // max(taps, _RUN, min(_BLOCK, count, affordable)))
        self.width = taps * -(-self.depth // (taps * blocks))
        columns = self._in_blocks(rows)
        moments = columns.mT @ columns
        sizes, self.order = moments.diagonal(dim1=1, dim2=2).sqrt().sort(stable=True)
        # Large moves of a nearly constant column's weight would only magnify its input's error.
        typical = torch.maximum(sizes[:, self.width // 2, None], sizes.mean(1, keepdim=True) / 2)
        sizes = torch.hypot(sizes, _LEAST_SIZE * typical).clamp_min(1e-30)
        self._blocks = torch.arange(len(columns))[:, None]
        moments = moments[self._blocks, self.order].take_along_dim(self.order[:, None], 2)
        correlations = moments.div_(sizes[:, None]).div_(sizes[..., None])
        # Few rows show correlations that are not there.
        damping = _LEAST_DAMPING + _DAMPING * self.width / count
        correlations.diagonal(dim1=1, dim2=2).fill_(1 + damping)
        lower = torch.linalg.cholesky_ex(correlations).L.nan_to_num_(0, 0, 0) * sizes[..., None]
        self.feedback = (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()

    def round(self, steps: Tensor, low: int, high: int) -> Tensor:
        """`steps` are matrices in units of their scales."""
        parts = steps.split(_CHANNELS_AT_ONCE, 1)
        return torch.cat([self._round_part(part, low, high) for part in parts], 1)

    def _round_part(self, steps: Tensor, low: int, high: int) -> Tensor:
        exact = self._in_blocks(steps).mT.contiguous()[self._blocks, self.order]
        errors = torch.zeros_like(exact)
        for stop in range(self.width, 0, -_RUN):
            run = slice(max(0, stop - _RUN), stop)
            moved = torch.baddbmm(exact[:, run], self.feedback[:, run, stop:], errors[:, stop:])
            own = errors[:, run]  # Still 0 for the columns that are not yet rounded.
            parts = moved, self.feedback[:, run, run], exact[:, run], own
            columns = zip(*(part.split(1, 1)[::-1] for part in parts), strict=True)
            for start, gains, weight, error in columns:
                rounded = torch.baddbmm(start, gains, own).round_().clamp_(low, high)
                torch.sub(weight, rounded, out=error)
        integers = torch.empty(exact.shape, dtype=torch.int8)
        integers[self._blocks, self.order] = exact.sub_(errors).round_().to(torch.int8)
        return integers.view(self.groups, -1, steps.shape[1])[:, : self.depth].mT

    def _in_blocks(self, matrices: Tensor) -> Tensor:
        """[groups, rows, depth] as [groups * blocks, rows, width]."""
        if missing := -self.depth % self.width:
            matrices = F.pad(matrices, (0, missing))
        return matrices.unflatten(2, (-1, self.width)).transpose(1, 2).flatten(0, 1)
