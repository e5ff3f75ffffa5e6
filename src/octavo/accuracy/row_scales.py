"""Giving 1x1 convolutions a scale for each pixel, taken as the model runs.

Such a layer is a Linear over pixels, and as one it can be shifted and rotated too. That costs a
pass over its input in float, so it is done where one static range would lose too much.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from torch.fx import GraphModule

from octavo.accuracy import policy
from octavo.accuracy.costs import ROWS_PER_INPUT, layer_time, rung_of
from octavo.accuracy.metrics import decibels
from octavo.accuracy.products import rescaling_of
from octavo.accuracy.ranges import site_noise
from octavo.accuracy.sites import Site, find_sites
from octavo.accuracy.survey import Survey
from octavo.graph import nodes, ops
from octavo.graph.choice import groups
from octavo.graph.pointwise import as_linears, is_pointwise
from octavo.graph.rotation import BLOCK

_LEVELS = 100  # About what the bounds of the fastest kernel leave of a row's 127.
_LEAST_GAIN = 1.5
_FREE_SHARE = 0.001


class _Offer(NamedTuple):
    site: Site
    gain: float
    time: float


def scale_by_row(module: GraphModule, survey: Survey, floor_db: float) -> None:
    if not (candidates := [*filter(_can_change, survey.sites)]):
        return
    layers = [product.layer for product in survey.products.values()]
    whole_time = sum(layer_time(layer, rung_of(layer)) for layer in layers) or 1.0
    noises = {site: site_noise(site, site.seen) for site in candidates}
    offers = [
        _Offer(site, noises[site] - after, _time(site) / whole_time)
        for site in candidates
        if (after := _noise_by_row(site)) * _LEAST_GAIN < noises[site]
    ]
    noise, chosen = sum(noises.values()), []
    spare_db = decibels(1, noise) - floor_db
    aim_db = floor_db + policy.BY_ROW_AIM_DB if spare_db < policy.STATIC_ENOUGH_DB else -math.inf
    if spare_db > policy.FUSED_ENOUGH_DB:
        fused = {x.tail for x in groups(module.graph) if x.precision == "int8"}
        offers = [x for x in offers if nodes.source(x.site.node) not in fused]
    for site, gain, time in sorted(offers, key=lambda offer: -offer.gain / offer.time):
        is_free = time < _FREE_SHARE and math.prod(site.node.meta["shape"][2:]) == 1
        if is_free or decibels(1, noise) < aim_db:
            chosen.append(site)
            noise -= gain
    if chosen:
        _rewrite(module, survey, chosen)


def _can_change(site: Site) -> bool:
    layers = site.layers
    return (
        bool(layers)
        and not (site.fixed or site.is_dynamic)
        and all(is_pointwise(x) and x.precision == "int8" and not x.fixed for x in layers)
        and all(layer.node.args[0] is site.node for layer in layers)
    )


def _time(site: Site) -> float:
    return ROWS_PER_INPUT * max(1, math.prod(site.node.meta["shape"]))


def _noise_by_row(site: Site) -> float:
    """The least of the forms that later passes choose among, but for smoothing's scales."""
    seen = site.seen
    forms = [seen, seen.rescaled(seen.rows.new_ones(1), seen.weights @ seen.rows)]
    forms += [each.rotated() for each in forms if len(seen.sensitivity) % BLOCK == 0]
    steps = (ops.peak_scales(each.rows, _LEVELS) for each in forms)
    return min(
        each.noise((each.rows / step).round_() * step - each.rows)
        for each, step in zip(forms, steps, strict=True)
    )


def _rewrite(module: GraphModule, survey: Survey, sites: list[Site]) -> None:
    """What the survey saw still holds, as a site's rows were its pixels all along."""
    seen = {site.node: site.seen for site in survey.sites}
    for site in sites:
        seen[as_linears(module, site.layers)] = site.seen
        for layer in site.layers:
            layer.node.meta["rescaling"] = replace(rescaling_of(layer.node), is_by_pixel=True)
    nodes.tidy(module)
    layers = [product.layer for product in survey.products.values()]
    survey.sites = [site for site in find_sites(module, layers) if site.node in seen]
    for site in survey.sites:
        site.seen = seen[site.node]
