"""Cross-layer equalization: a scale for each channel, folded into its writers and its readers."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from octavo.accuracy.balance import activation_term, solve, weight_terms
from octavo.accuracy.channels import ChannelMap
from octavo.accuracy.ranges import site_noise
from octavo.accuracy.sites import Site, channel_axis
from octavo.accuracy.survey import Survey
from octavo.graph.nodes import add_constant, constant, is_observer, observer_at

_LEAST_GAIN = 1.05


def equalize(module: GraphModule, survey: Survey) -> None:
    products = {
        node: x for node, x in survey.products.items() if not x.layer.fixed and x.shared is None
    }
    channels = ChannelMap(module, products)
    _lock_fixed_ranges(module, survey, channels)
    scale = torch.ones(len(channels.locked))
    for sites in _families(survey, channels):
        _balance(survey, channels, sites, scale)

    def changed(node: Node) -> torch.Tensor | None:
        own = scale[channels.of[node].numbers] if node in channels.of else None
        return own if own is not None and (own != 1).any() else None

    for site in survey.sites:
        if (own := changed(site.node)) is not None:
            site.seen = site.seen.rescaled(own)
    for node in channels.offsets:
        if (own := changed(node)) is not None:
            trailing = [1] * (len(node.meta["shape"]) - 1 - channels.of[node].axis)
            offsets = torch.div(constant(module, node.args[1]), own.view(-1, *trailing))  # type: ignore[arg-type]
            node.update_arg(1, add_constant(module, f"{node.name}_offsets", offsets, node))
    for node, product in products.items():
        if (own := changed(node.all_input_nodes[0])) is not None:
            product.rescale_inputs(own)
        if (own := changed(node)) is not None:
            product.rescale_outputs(own)


def _lock_fixed_ranges(module: GraphModule, survey: Survey, channels: ChannelMap) -> None:
    """A tensor can be rescaled only if its range is then chosen anew."""
    stuck = {
        site.observer
        for site in survey.sites
        if site.fixed
        or (site.node in channels.of and site.axis != channels.of[site.node].axis)
        or any(channel_axis(layer.node) != site.axis for layer in site.layers)
    }
    chosen = {site.observer for site in survey.sites} - stuck
    for node, own in channels.of.items():
        if is_observer(node) and observer_at(module, node) not in chosen:
            channels.locked[own.numbers] = True


def _families(survey: Survey, channels: ChannelMap) -> Iterator[list[Site]]:
    """The sets of sites that share channels which can be scaled."""
    families: list[tuple[set[int], list[Site]]] = []
    for site in survey.sites:
        if site.node in channels.of:
            own = channels.of[site.node].numbers
            numbers, sites = set(own[~channels.locked[own]].tolist()), [site]
            for other in [each for each in families if not numbers.isdisjoint(each[0])]:
                families.remove(other)
                numbers, sites = numbers | other[0], other[1] + sites
            families.append((numbers, sites))
    return (sites for numbers, sites in families if numbers)


def _balance(survey: Survey, channels: ChannelMap, sites: list[Site], scale: torch.Tensor) -> None:
    """Write the family's scales into `scale`, if they help."""
    each = [channels.of[site.node].numbers for site in sites]
    numbers, places = torch.cat(each).unique(return_inverse=True)
    indices = dict(zip(sites, places.split(list(map(len, each))), strict=True))
    weights = [
        (term, indices[site])
        for site in sites
        for term in weight_terms(survey.readers(site), site.seen)
    ]
    inputs = [(activation_term(site, site.seen), indices[site]) for site in sites]
    free = ~channels.locked[numbers]
    best = solve(inputs + weights, free)

    def noise(trial: torch.Tensor) -> float:
        rounding = sum(site_noise(x, x.seen.rescaled(trial[indices[x]])) for x in sites)
        return rounding + sum(term.noise(trial[own]) for term, own in weights)

    if noise(best) * _LEAST_GAIN < noise(torch.ones_like(best)):
        scale[numbers[free]] = best[free]
