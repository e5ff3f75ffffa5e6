"""What the guard raises as one: the layers that read a tensor, or one table."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import torch

from octavo.accuracy.bias_correction import correct_bias
from octavo.accuracy.costs import FLOAT, INT7, INT8, INT16, LADDER, Rung, layer_time, rung_of
from octavo.accuracy.products import Product
from octavo.accuracy.ranges import site_noise
from octavo.accuracy.rounding import round_weight
from octavo.accuracy.sites import Site, extremes
from octavo.accuracy.survey import Survey, Table
from octavo.accuracy.tables import follow_head, table_noise
from octavo.graph.layers import Layer
from octavo.graph.nodes import is_layout, source

# Sixteen bits can spare two, so that values up to four times the calibrated ones are not clipped.
_INT16_HEADROOM = 4.0
_INT16_NOISE = (2 * _INT16_HEADROOM / 256) ** 2
_INT7_MAX = 63
_SMALL_READER, _TOUCHY = 0.1, 0.3  # Shares of the work, and of the noise, of all the readers.


class Unit(Protocol):
    """`noises` has the noise foreseen at its present rung, at each higher one, and last at int7."""

    layers: list[Layer]
    noises: dict[Rung, float]

    def time(self, rung: Rung) -> float:
        """In the units of `costs.py`."""

    def move_to(self, rung: Rung, reason: str) -> None: ...


class LayerUnit:
    """Making one rounds its layers' weights. `sites` are those whose noise a raise removes."""

    def __init__(self, products: list[Product], sites: list[Site]) -> None:
        self.products, self.sites = products, sites
        self.layers = [product.layer for product in products]
        self._biases = [layer.bias for layer in self.layers]
        self._first = {layer: layer.choice for layer in self.layers}
        self._rungs = {layer: rung_of(layer) for layer in self.layers}
        self._tables: list[Table] = []
        weights = self._fit()
        lowest = min(self._rungs.values(), key=LADDER.index, default=FLOAT)
        inputs = sum(map(site_noise, sites))
        self.noises = {lowest: inputs + sum(weights)}
        finer = sum(noise * _finer(x) for noise, x in zip(weights, products, strict=True))
        for rung in filter(self._can_reach, LADDER[LADDER.index(lowest) + 1 :]):
            self.noises[rung] = self._input_noise(rung, inputs) + finer * (rung != FLOAT)
        if self._can_narrow():
            coarser = sum(
                noise * _growth(x, _INT7_MAX) for noise, x in zip(weights, products, strict=True)
            )
            self.noises[INT7] = self._input_noise(INT7, inputs) + coarser

    def time(self, rung: Rung) -> float:
        return sum(layer_time(layer, own) for layer, own in self._at(rung))

    def move_to(self, rung: Rung, reason: str) -> None:
        self._set(rung, reason)
        self._fit()
        for table in self._tables:
            follow_head(table)

    def share_with(self, table: Table) -> None:
        """From now on the table has the integers of its head, if that is one of these layers."""
        if table.head in self.products:
            self._tables.append(table)
            if INT7 in self.noises:
                self.noises[INT7] += table_noise(table) * (_growth(table.head, _INT7_MAX) - 1)

    def _fit(self) -> list[float]:
        noises = []
        for product, bias in zip(self.products, self._biases, strict=True):
            noises.append(0.0 if product.layer.precision == "float" else round_weight(product))
            correct_bias(product, bias)
        return noises

    def _at(self, rung: Rung) -> list[tuple[Layer, Rung]]:
        """A raise takes no layer below the rung that it started on, and a fixed one stays there."""
        if rung == INT7:
            return [(layer, rung) for layer in self.layers]
        return [
            (layer, own if layer.fixed else max(own, rung, key=LADDER.index))
            for layer, own in self._rungs.items()
        ]

    def _can_reach(self, rung: Rung) -> bool:
        movable = [(layer, own) for layer, own in self._at(rung) if not layer.fixed]
        return bool(movable) and all(layer.can_run_as(own.precision) for layer, own in movable)

    def _can_narrow(self) -> bool:
        """A weight that is stored once for several calls must keep one set of integers."""
        return bool(self.products) and all(
            x.layer.precision == "int8"
            and x.layer.can_run_as("int7", bounded=True)
            and not (x.layer.fixed or x.shared is not None)
            for x in self.products
        )

    def _set(self, rung: Rung, reason: str) -> None:
        for layer, own in self._at(rung):
            layer.choice = self._first[layer]
            if own != self._rungs[layer]:
                wide = self._wide_range(layer, own)
                layer.set_precision(own.precision, reason, bounded=own == INT7, input_range=wide)

    def _wide_range(self, layer: Layer, rung: Rung) -> tuple[float, float] | None:
        static = [site.seen for site in self.sites if layer in site.layers and not site.is_dynamic]
        if rung != INT16 or not static:
            return None
        low, high = extremes(static)
        return low * _INT16_HEADROOM, high * _INT16_HEADROOM

    def _input_noise(self, rung: Rung, at_first: float) -> float:
        if rung not in (INT7, INT8):
            return at_first * _INT16_NOISE * (rung == INT16)
        with self._trying(rung):
            return sum(map(site_noise, self.sites))

    @contextmanager
    def _trying(self, rung: Rung) -> Iterator[None]:
        saved = [layer.choice for layer in self.layers]
        self._set(rung, "")
        yield
        for layer, choice in zip(self.layers, saved, strict=True):
            layer.choice = choice


class TableUnit:
    def __init__(self, table: Table) -> None:
        self.layers, self._first = [table.layer], table.layer.choice
        self.noises = {rung_of(table.layer): table_noise(table)}
        if not table.layer.fixed:
            self.noises[FLOAT] = 0.0

    def time(self, rung: Rung) -> float:
        return 0.0

    def move_to(self, rung: Rung, reason: str) -> None:
        self.layers[0].choice = self._first
        if rung == FLOAT:
            self.layers[0].set_precision(rung.precision, reason)


def layer_units(survey: Survey) -> list[LayerUnit]:
    """A site that is no layer's input goes with the layer that adds it, or that wrote it."""
    members = [each for site in survey.sites if site.layers for each in _apart(survey, site)]
    read = {layer.node for site in survey.sites for layer in site.layers}
    members += [([product], []) for node, product in survey.products.items() if node not in read]
    homes = {
        node: sites
        for products, sites in members
        for product in products
        for node in (product.layer.node, product.layer.output)
    }
    orphans: list[Site] = []
    members.append(([], orphans))
    for site in survey.sites:
        if not site.layers:
            writer = source(site.node)
            while is_layout(writer) and writer.all_input_nodes:
                writer = source(writer.all_input_nodes[0])
            owners = (*(group.head for group in site.groups), writer)
            next((homes[node] for node in owners if node in homes), orphans).append(site)
    return [LayerUnit(products, sites) for products, sites in members if products or sites]


def _apart(survey: Survey, site: Site) -> list[tuple[list[Product], list[Site]]]:
    """A small reader that causes much of the noise, such as a router, is raised by itself."""
    readers = survey.readers(site)
    if len(readers) == 1:
        return [(readers, [site])]
    effects = {
        x: float((x.sensitivity * x.as_matrices(x.layer.weight).square().sum(2)).sum())
        for x in readers
    }
    effect, work = sum(effects.values()), sum(x.layer.choice.multiply_adds for x in readers)
    touchy = [
        x
        for x in readers
        if x.layer.choice.multiply_adds < _SMALL_READER * work and effects[x] > _TOUCHY * effect
    ]
    members = []
    for group in filter(None, (touchy, [x for x in readers if x not in touchy])):
        own, share = copy.copy(site), sum(effects[x] for x in group) / effect if touchy else 1.0
        own.layers = [x.layer for x in group]
        own.seen = replace(site.seen, sensitivity=site.seen.sensitivity * share)
        members.append((group, [own]))
    return members


def _finer(product: Product) -> float:
    """The share of a weight's noise that would be left without its bounds."""
    layer = product.layer
    return 1.0 if layer.bounds is None else _growth(product, None)


def _growth(product: Product, quant_max: int | None) -> float:
    """By what a weight's noise would be multiplied if its largest integers were `quant_max`."""
    layer = product.layer
    params = layer.quantized_weight().params
    peaks = layer.weight.transpose(0, layer.channel_axis).flatten(1).abs().amax(1)
    scales = peaks / (quant_max or params.quant_max)
    present = torch.from_numpy(params.scale)
    before, after = (
        float((product.sensitivity * product.per_output(each)[..., 0].square()).sum())
        for each in (present, torch.maximum(scales, present) if quant_max else scales)
    )
    return after / before if before else 1.0
