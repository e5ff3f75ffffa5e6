"""Turning a 1x1 convolution of an observed graph into a Linear over its pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from octavo.config.agreement import default_qconfig
from octavo.config.backend import DTypeConfig
from octavo.config.built_in import BUILT_IN
from octavo.graph import nodes
from octavo.graph.choice import Choice
from octavo.graph.choose import backend_subject
from octavo.graph.layers import Layer
from octavo.graph.nodes import aten


def is_pointwise(layer: Layer) -> bool:
    """Only Octavo's engines are known to run such a Linear as well as the convolution."""
    if layer.node.target is not aten.convolution.default or layer.weight.shape[2:].numel() > 1:
        return False
    stride, padding, _, is_transposed, _, groups = list[Any](layer.node.args[3:9])
    is_plain = {*stride, groups} == {1} and not (any(padding) or is_transposed)
    return is_plain and layer.module.meta["backend"] in BUILT_IN


def linear_offers(module: GraphModule) -> tuple[DTypeConfig, ...]:
    """The first scales each row as the model runs."""
    configs = BUILT_IN[module.meta["backend"]].configs
    return next(tuple(each.dtype_configs) for each in configs if each.ops == ("linear",))


def as_linears(module: GraphModule, layers: Sequence[Layer]) -> Node:
    """Rewrite layers that read one tensor. Gives the observer node that they then read."""
    offers, x = linear_offers(module), layers[0].input
    qconfig, spatial = default_qconfig(offers[0]), range(2, len(x.meta["shape"]))
    assert qconfig.activation is not None
    first = min(layer.node for layer in layers)
    rows = _permuted(x, [0, *spatial, 1], first)
    site = nodes.add_observer(module, qconfig.activation.fresh(), rows, "input")
    for layer in layers:
        node, users = layer.node, list(layer.node.users)
        _leave_the_pattern(module, layer)
        layer.set_weight(layer.weight.flatten(1))
        for weight in (node.all_input_nodes[1], nodes.source(node.all_input_nodes[1])):
            weight.meta.update(dict.fromkeys(("shape", "dims"), tuple(layer.weight.shape)))
        node.target, node.args = aten.linear.default, (site, *node.args[1:3])
        _permute_meta(node, [0, *spatial, 1])
        image = _permuted(node, [0, len(spatial) + 1, *(axis - 1 for axis in spatial)], node.next)
        for user in users:
            user.replace_input_with(node, image)
        label = layer.choice.op.partition("+")[0]
        changes: dict[str, Any] = {"dtypes": offers[0], "qconfig": qconfig, "offers": offers}
        layer.choice, layer.output = replace(layer.choice, op=label, length=1, **changes), node
    return site


def _leave_the_pattern(module: GraphModule, layer: Layer) -> None:
    """The add and the ReLU that were fused to it become float ops of their own."""
    node, reason = layer.node, f"{backend_subject(module.meta['backend'])} runs such ops in float."
    while node is not layer.output:
        (node,) = nodes.readers(node)
        node.meta["choice"] = Choice(nodes.op_label(node), reason=reason)


def _permuted(x: Node, order: list[int], before: Node) -> Node:
    with x.graph.inserting_before(before):
        node = nodes.tag(x.graph.call_function(aten.permute.default, (x, order)), x, torch.float32)
    _permute_meta(node, order)
    return node


def _permute_meta(node: Node, order: list[int]) -> None:
    for key in node.meta.keys() & {"shape", "dims"}:
        node.meta[key] = tuple(node.meta[key][axis] for axis in order)
