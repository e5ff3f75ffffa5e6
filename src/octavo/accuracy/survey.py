"""One forward and one backward pass over the fitting samples, which all the passes then work from.

The backward pass starts from a random direction in the outputs. The square of its gradient at a
value is, on average, the noise that a unit error in that value causes: its *sensitivity*.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.gradients import Tracer
from octavo.accuracy.outputs import Outputs
from octavo.accuracy.products import Product, mark_shared_weights
from octavo.accuracy.running import Inputs, run_as_far_as
from octavo.accuracy.samples import Shares
from octavo.accuracy.sites import Activations, Site, channel_axis, extremes, find_sites
from octavo.graph.layers import Layer
from octavo.graph.nodes import aten
from octavo.observers.base import Observer

_ACTIVATION_ROWS = 768
_GRADIENT_ROWS = 2048
_SAMPLE_BYTES = 256 * 2**20
_CHECKED_SHARE = 6
_TRIAL_LEVELS = 101.3
_PIECES_TO_EXTRAPOLATE = 4
# Where no gradient arrives, as before a rounding, a tensor's own SQNR counts with this weight.
_BLIND_WEIGHT = 0.01


@dataclass(eq=False)
class Table:
    """An embedding, with the sensitivity of each of its rows and of each of its columns."""

    layer: Layer
    rows: Tensor
    columns: Tensor
    head: Product | None = None
    """The Linear whose weight it also is."""

    def noise(self, errors: Tensor, used: Tensor) -> float:
        total = float(self.rows.sum())
        return float(self.rows[used] @ errors.square() @ self.columns) / total if total else 0.0


@dataclass
class Survey:
    sites: list[Site]
    products: dict[Node, Product]
    tables: list[Table]

    def readers(self, site: Site) -> list[Product]:
        return [self.products[layer.node] for layer in site.layers]

    def by_observer(self) -> dict[Observer, list[Site]]:
        """The static sites."""
        found = defaultdict(list)
        for site in self.sites:
            if not site.is_dynamic:
                found[site.observer].append(site)
        return found


def take_survey(
    module: GraphModule, layers: list[Layer], shares: Shares, outputs: Outputs
) -> Survey:
    """`layers` are those whose weights are to be quantized."""
    tables = [layer for layer in layers if layer.node.target is aten.embedding.default]
    survey = Survey(
        find_sites(module, layers),
        {layer.node: Product(layer) for layer in layers if layer not in tables},
        [Table(x, torch.zeros(len(x.weight)), torch.zeros(x.weight.shape[1])) for x in tables],
    )
    mark_shared_weights(list(survey.products.values()))
    surveyor = _Surveyor(module, survey, outputs, len(shares.fitting))
    for piece in shares.fitting:
        surveyor.add(piece)
    for piece in shares.ranging:
        surveyor.add_extremes(piece)
    surveyor.finish()
    for table in survey.tables:
        tied = (x for x in survey.products.values() if x.layer.weight is table.layer.weight)
        table.head = None if table.layer.fixed else next(tied, None)
    return survey


class _Rows:
    """Collects rows along the last axis but one. Many small blocks would fragment the heap."""

    def __init__(self, pieces: int, most_per_piece: int) -> None:
        self._capacity, self._count = pieces * most_per_piece, 0
        self._store: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        if self._store is None:
            self._store = rows.new_empty(*rows.shape[:-2], self._capacity, rows.shape[-1])
        self._store.narrow(-2, self._count, rows.shape[-2]).copy_(rows)
        self._count += rows.shape[-2]

    def all(self) -> Tensor:
        assert self._store is not None
        return self._store.narrow(-2, 0, self._count)


class _Surveyor:
    def __init__(self, module: GraphModule, survey: Survey, outputs: Outputs, pieces: int) -> None:
        self.module, self.survey, self.pieces = module, survey, pieces
        self.random = Generator().manual_seed(0)
        self.tracer = Tracer(module, partial(outputs.probe, random=self.random))
        self.parts: dict[Any, list[Any]] = defaultdict(list)
        self.extremes: dict[Site, list[tuple[Tensor, Tensor, int]]] = defaultdict(list)
        self.roundings: dict[Site, Tensor] = {}
        products = survey.products.values()
        weights = sum(each.layer.weight.numel() for each in products)
        depths = sum(each.as_matrices(each.layer.weight)[:, 0].numel() for each in products)
        affordable = (_SAMPLE_BYTES + weights) / (4 * max(1, depths))
        self.gradient_rows = math.ceil(min(_GRADIENT_ROWS, affordable) / pieces)
        self.activation_rows = math.ceil(min(_ACTIVATION_ROWS, affordable / 2) / pieces)
        self.rows: dict[Any, _Rows] = {
            x: _Rows(pieces, self.activation_rows + 1) for x in survey.sites
        }
        for each in products:
            channels = each.as_matrices(each.layer.weight).shape[1]
            self.rows[each] = _Rows(pieces, min(channels, self.gradient_rows))

    def add(self, piece: Inputs) -> None:
        traced = self._gradients(piece)
        for site in self.survey.sites:
            _, x, gradient = traced.pop(site.node)
            if x.numel():
                x = self._note_extremes(site, x)
                self._keep(site, *self._sample_site(x, site.as_channels(gradient)))
                if x.shape[2] > 1:
                    noises = _rounding_noises(x, site.as_channels(gradient))
                    self.roundings[site] = self.roundings.get(site, 0) + noises
        for node, product in self.survey.products.items():
            args, y, gradient = traced.pop(node)
            if y.numel():
                self._keep(product, *self._sample_product(product, args[0], gradient))
        for table in self.survey.tables:
            args, _, gradient = traced.pop(table.layer.node)
            squares = gradient.square().reshape(-1, len(table.columns)) / self.pieces
            table.rows.index_add_(0, args[1].flatten().long(), squares.sum(1))
            table.columns += squares.sum(0)

    def add_extremes(self, piece: Inputs) -> None:
        """Static ranges need more samples than the rest, and a forward pass is enough for them."""
        static = {site.node: site for site in self.survey.sites if not site.is_dynamic}

        def watch(node: Node, _: Any, value: Any) -> Any:
            if node in static and value.numel():
                self._note_extremes(static[node], value)
            return value

        if static:
            run_as_far_as(list(static)[-1], self.module, piece, watch)

    def finish(self) -> None:
        """Sites and layers that no value reached are left out."""
        survey = self.survey
        survey.sites = [site for site in survey.sites if site in self.parts]
        survey.products = {node: x for node, x in survey.products.items() if x in self.parts}
        for site in survey.sites:
            weights, sensitivity = zip(*self.parts.pop(site), strict=True)
            lows, highs, counts = zip(*self.extremes.pop(site), strict=True)
            shares = torch.cat(
                [x * _tempered(total.sum()) for x, total in zip(weights, sensitivity, strict=True)]
            )
            together, apart = self.roundings.get(site, torch.zeros(2)).tolist()
            site.seen = Activations(
                self.rows.pop(site).all(),
                (shares / shares.sum()).nan_to_num(),
                _mean_of_pieces(sensitivity),
                -_with_next_record(-torch.stack(lows)),
                _with_next_record(torch.stack(highs)),
                sum(counts),
                coherence=max(1.0, together / apart) if apart else 1.0,
            )
        for observer, sites in survey.by_observer().items():
            _note_excess(observer, sites)
        for product in survey.products.values():
            ones, sensitivity = zip(*self.parts.pop(product), strict=True)
            product.rows, product.ones = self.rows.pop(product).all(), torch.cat(ones, 1)
            product.sensitivity = _mean_of_pieces(sensitivity)
            fitted = len(ones) - math.ceil((len(ones) - 1) / _CHECKED_SHARE)
            product.fitted = fitted * ones[0].shape[1]

    def _keep(self, owner: Site | Product, rows: Tensor, *others: Tensor) -> None:
        self.rows[owner].add(rows)
        self.parts[owner].append(others)

    def _gradients(self, piece: Inputs) -> dict[Node, tuple[Any, Tensor, Tensor]]:
        """The arguments, the value and the gradient of each site and layer."""
        survey = self.survey
        watched = {*survey.products, *(site.node for site in survey.sites)}
        watched.update(table.layer.node for table in survey.tables)
        return {
            node: (args, value, self._usable(gradient, value))
            for node, (args, value, gradient) in self.tracer.trace(piece, watched).items()
        }

    def _usable(self, gradient: Tensor | None, value: Tensor) -> Tensor:
        if gradient is not None and 0 < torch.linalg.vector_norm(gradient) < math.inf:
            return gradient
        size = float(torch.linalg.vector_norm(_finite(value), dtype=torch.float64))
        scale = math.sqrt(_BLIND_WEIGHT) / size if size > 1e-15 else 0.0
        return torch.randn(value.shape, generator=self.random) * scale

    def _note_extremes(self, site: Site, x: Tensor) -> Tensor:
        """Returns `x` by channels. Infinities count as 0, as they do for an observer."""
        channels = site.as_channels(x)
        lows, highs = channels.amin((0, 2)), channels.amax((0, 2))
        if not (lows.isfinite().all() and highs.isfinite().all()):
            return self._note_extremes(site, _finite(x))
        self.extremes[site].append((lows, highs, x.numel() // len(lows)))
        return channels

    def _sample_site(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows are drawn by their sensitivity, and the large ones more often still."""
        squares = gradient.square()
        by_row = squares.sum(1).double()
        importance = _shares(by_row) + _shares(by_row * x.square().sum(1))
        chances = (importance * self.activation_rows / 2).clamp(max=1)
        if by_row.numel() <= self.activation_rows:
            chances = torch.ones_like(chances)
        # Evenly spaced draws, so that their number does not vary.
        marks = chances.flatten().cumsum(0) + torch.rand((), generator=self.random)
        drawn = marks.floor().diff(prepend=marks.new_zeros(1)).view_as(chances) > 0
        before, after = drawn.nonzero(as_tuple=True)
        weights = (by_row / chances)[drawn].float()
        return x[before, :, after], weights, squares.sum((0, 2))

    def _sample_product(self, product: Product, x: Tensor, gradient: Tensor) -> tuple[Any, ...]:
        axis = channel_axis(product.layer.node)
        channels = gradient.shape[axis]

        def summed(values: Tensor) -> Tensor:
            spread = values.reshape(values.shape[:axis].numel(), values.shape[axis], -1)
            return spread.sum((0, 2)).view(product.groups, -1)

        sensitivity = summed(gradient.square())
        live = sensitivity.sum(0).sqrt().double() + 1e-30
        picks = live.multinomial(min(len(live), self.gradient_rows), generator=self.random)
        if len(picks) < len(live):
            index = torch.arange(channels).view(product.groups, -1)[:, picks]
            gradient = gradient.index_select(axis, index.flatten())
        else:
            picks = torch.arange(len(live))
        sizes = sensitivity[:, picks].sqrt().clamp_min(1e-30)
        rows = _finite(product.weight_gradient(x.detach(), gradient) / sizes[..., None])
        return rows, summed(gradient) / sizes, sensitivity


def _rounding_noises(x: Tensor, gradient: Tensor) -> Tensor:
    """That of a trial rounding, summed over each image's pixels, and as if they erred apart."""
    steps = (x.amax((0, 2), keepdim=True) - x.amin((0, 2), keepdim=True)) / _TRIAL_LEVELS
    scaled = x / steps.clamp_min(1e-30)
    effects = scaled.round().sub_(scaled).mul_(gradient)
    noises = effects.sum(2).square_().sum(0), torch.linalg.vector_norm(effects, dim=(0, 2)).square()
    return (torch.stack(noises).double() @ steps.flatten().double().square()).nan_to_num(0, 0, 0)


def _mean_of_pieces(sensitivities: Sequence[Tensor]) -> Tensor:
    """It has the mean's total, but one sample near a decision does not set its shape alone."""
    shape = torch.stack([x * _tempered(x.sum()) for x in sensitivities]).sum(0)
    return (shape / shape.sum()).nan_to_num() * torch.stack([*sensitivities]).mean(0).sum()


def _tempered(total: Tensor) -> Tensor:
    return total.clamp_min(1e-30).rsqrt()


def _with_next_record(highs: Tensor) -> Tensor:
    """New data will beat each channel's record, by about as much as that beat the one before."""
    if len(highs) < _PIECES_TO_EXTRAPOLATE:
        return highs
    first, second = highs.topk(2, 0).values
    records = 2 * first - second
    if (first == first.max()).sum() > 1:  # Several channels meet the same ceiling, as at a ReLU6.
        records = records.clamp_max(first.max())
    return torch.cat([highs, records[None]])


def _note_excess(observer: Observer, sites: list[Site]) -> None:
    low, high = extremes([site.seen for site in sites])
    if observer.calibrated and (peak := max(-low, high)):
        below, above = low - float(observer.low.min()), float(observer.high.max()) - high
        for site in sites:
            site.seen = replace(site.seen, excess=(max(0, below) / peak, max(0, above) / peak))


def _shares(amounts: Tensor) -> Tensor:
    total = float(amounts.sum())
    return (
        amounts / total if 0 < total < math.inf else torch.full_like(amounts, 1 / amounts.numel())
    )


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)
