"""Dropping the accumulator bounds that would cost a layer accuracy and buy it no speed."""

from dataclasses import replace

from octavo.accuracy.costs import BOUNDED, INT8, NO_NORM_BOUND, layer_time, rung_of
from octavo.accuracy.sites import Site
from octavo.accuracy.survey import Survey
from octavo.graph.layers import Layer
from octavo.graph.ops import largest_group_norm

_BLOCK, _GROUP = 32, 16
# One loud row sends all six of a tile to the wider kernel. The sample favours loud rows.
_MOST_LOUD_ROWS = 0.5


def drop_idle_bounds(layers: list[Layer]) -> None:
    """Some kernels are no faster with the bounds."""
    for layer in filter(_is_open, layers):
        if layer_time(layer, INT8) <= layer_time(layer, BOUNDED):
            layer.set_precision("int8", "")


def drop_idle_norms(survey: Survey) -> None:
    """Where static activations are too loud for 16-bit sums anyway, the pair bound is enough."""
    for site in survey.sites:
        for layer in filter(_is_open, () if site.is_dynamic else site.layers):
            if layer.bounds and _is_too_loud(site, layer, layer.bounds.weight_group_norm):
                bounds = replace(layer.bounds, weight_group_norm=NO_NORM_BOUND)
                dtypes = replace(layer.choice.dtypes, accumulator=bounds)
                layer.choice = replace(layer.choice, dtypes=dtypes)


def _is_open(layer: Layer) -> bool:
    return rung_of(layer) == BOUNDED and not layer.fixed and layer.can_run_as("int8")


def _is_too_loud(site: Site, layer: Layer, weight_norm: int) -> bool:
    if layer.weight[0].numel() < _BLOCK:
        return True
    steps = site.seen.rows / float(layer.input_qparams().scale)
    channels = steps.shape[1]
    if channels < _BLOCK:  # A group spans several taps, which are much alike.
        norms = steps.norm(dim=1) * (_GROUP / channels) ** 0.5
    else:
        norms = largest_group_norm(steps)
    return float((norms * weight_norm > 32767).float().mean()) > _MOST_LOUD_ROWS
