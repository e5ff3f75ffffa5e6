"""Shifting and scaling each channel of a layer's input, where no layer before it can do so.

The change is folded into a LayerNorm that only these layers read. Elsewhere it becomes two
pointwise nodes, which the engines fuse into the quantize step.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.balance import activation_term, solve, table_terms, weight_terms
from octavo.accuracy.ranges import site_noise
from octavo.accuracy.sites import Site, channel_axis
from octavo.accuracy.survey import Survey
from octavo.graph import nodes
from octavo.graph.nodes import aten

_LEAST_GAIN = 1.1
# The extremes of a sample differ from channel to channel by chance too.
_LEAST_STATIC_GAIN = 1.5
# The noise that added nodes must save: more if they part a static layer from its quantize step,
# and more again if a pool or a cat before them then runs in float.
WORTH_NODES = 3e-7
_WORTH_STATIC_NODES = 1e-5
_WORTH_FLOAT_OPS = 1e-4


class _Change:
    """A site with its shift, and the terms by which its scales are judged."""

    def __init__(self, survey: Survey, site: Site) -> None:
        self.site, self.seen, self.products = site, site.seen, survey.readers(site)
        self.shift: Tensor | None = None
        ones, rounding = torch.ones_like(site.seen.sensitivity), site_noise(site, site.seen)
        # A convolution pads with zeros, which a shift would make wrong.
        if all(x.layer.node.target is aten.linear.default and x.takes_bias for x in self.products):
            mean = site.seen.weights @ site.seen.rows
            if site_noise(site, centred := site.seen.rescaled(ones, mean)) < rounding:
                self.seen, self.shift = centred, mean
        self.weights = weight_terms(self.products, self.seen)
        self.weights += table_terms(self.products, survey.tables)
        self.terms = [activation_term(site, self.seen), *self.weights]
        self.noise_before = rounding + sum(term.noise(ones) for term in self.weights)

    def noise_after(self, scale: Tensor) -> float:
        rounding = site_noise(self.site, self.seen.rescaled(scale))
        return rounding + sum(term.noise(scale) for term in self.weights)

    def make(self, module: GraphModule, scale: Tensor) -> None:
        if norm := _own_norm(module, self.site):
            _fold_into_norm(module, norm, scale, self.shift)
        else:
            _insert_nodes(module, self.site, scale, self.shift)
        self.site.seen = self.seen.rescaled(scale)
        for product in self.products:
            product.rescale_inputs(scale, self.shift)


def smooth(module: GraphModule, survey: Survey) -> None:
    for sites in changeable_sites(survey):
        changes = [_Change(survey, site) for site in sites]
        if (scale := _best_scale(module, changes)) is not None:
            for change in changes:
                change.make(module, scale)


def changeable_sites(survey: Survey) -> list[list[Site]]:
    """Sites whose readers share their weights come together, since they must change alike."""
    alike = defaultdict(list)
    for site in survey.sites:
        shared = frozenset(product.shared for product in survey.readers(site)) - {None}
        alike[shared or site].append(site)
    return [sites for sites in alike.values() if all(map(_can_smooth, sites))]


def _can_smooth(site: Site) -> bool:
    """A back end that quantizes its outputs is not asked to run float ops in between."""
    if site.fixed or not site.layers or nodes.is_observer(site.node.all_input_nodes[0]):
        return False
    return set(nodes.readers(site.node)) == {layer.node for layer in site.layers} and all(
        channel_axis(layer.node) == site.axis
        and layer.node.args[0] is site.node
        and not layer.choice.dtypes.output
        for layer in site.layers
    )


def _best_scale(module: GraphModule, changes: list[_Change]) -> Tensor | None:
    """None if it would not help enough."""
    channels = torch.arange(len(changes[0].seen.sensitivity))
    scale = solve([(x, channels) for change in changes for x in change.terms], free=channels >= 0)
    before = sum(change.noise_before for change in changes)
    after = sum(change.noise_after(scale) for change in changes)
    least_gain = _LEAST_GAIN if changes[0].site.is_dynamic else _LEAST_STATIC_GAIN
    least_saving = sum(_least_saving(module, change.site) for change in changes)
    return scale if after * least_gain < before and before - after > least_saving else None


def _least_saving(module: GraphModule, site: Site) -> float:
    if _own_norm(module, site):
        return 0.0
    if site.is_dynamic:
        return WORTH_NODES
    sharers = module.graph.find_nodes(op="call_module", target=site.node.target)
    return _WORTH_FLOAT_OPS if len(sharers) > 1 else _WORTH_STATIC_NODES


def _own_norm(module: GraphModule, site: Site) -> Node | None:
    norm = nodes.source(site.node)
    if norm.target is not aten.layer_norm.default or nodes.readers(norm) != nodes.readers(
        site.node
    ):
        return None
    parameters = (nodes.argument(norm, index) for index in (2, 3))
    is_constant = all(x is None or nodes.constant(module, x) is not None for x in parameters)
    is_last = len(nodes.argument(norm, 1)) == 1 and site.axis == len(norm.meta["shape"]) - 1
    return norm if is_constant and is_last else None


def _fold_into_norm(module: GraphModule, norm: Node, scale: Tensor, shift: Tensor | None) -> None:
    weight, bias = (nodes.constant(module, nodes.argument(norm, index)) for index in (2, 3))
    weight = (1 if weight is None else weight) / scale
    bias = ((0 if bias is None else bias) - (0 if shift is None else shift)) / scale
    nodes.set_argument(norm, 2, nodes.add_constant(module, f"{norm.name}_weight", weight, norm))
    nodes.set_argument(norm, 3, nodes.add_constant(module, f"{norm.name}_bias", bias, norm))


def _insert_nodes(module: GraphModule, site: Site, scale: Tensor, shift: Tensor | None) -> None:
    """The site gets an observer of its own, since a pool or a cat may share the old one."""
    old, x = site.node, nodes.source(site.node)
    trailing = [1] * (len(old.meta["shape"]) - 1 - (site.axis or 0))
    for op, name, values in (
        (aten.sub.Tensor, "shift", shift),
        (aten.mul.Tensor, "gain", 1 / scale),
    ):
        if values is not None:
            name = f"{nodes.source(old).name}_{name}"
            constant = nodes.add_constant(module, name, values.view(-1, *trailing), old)
            with module.graph.inserting_before(old):
                x = nodes.tag(module.graph.call_function(op, (x, constant)), old, torch.float32)
    site.observer = site.observer.fresh()
    site.node = nodes.add_observer(module, site.observer, x, "input")
    for layer in site.layers:
        layer.node.update_arg(0, site.node)
