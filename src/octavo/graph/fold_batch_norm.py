"""Folding a batch norm into the weight and bias of the layer before it."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.graph.nodes import (
    add_constant,
    argument,
    aten,
    constant,
    is_transposed,
    set_argument,
)
from octavo.graph.ops import along


def why_not_foldable(module: GraphModule, layer: Node, norm: Node) -> str | None:
    """The caller has made sure that only `norm` reads the layer's output."""
    parameters = [*layer.args[1:3], *norm.args[1:5]]
    if any(each is not None and constant(module, each) is None for each in parameters):
        return "its parameters are computed as the model runs"
    if norm.args[5] or norm.args[3] is None:
        return "it uses the statistics of each batch"
    # Batch norm works on axis 1. A Linear's channels are last, and an embedding has none.
    is_matrix = layer.target is aten.linear.default and len(layer.meta["shape"]) == 2
    if not (is_matrix or layer.target is aten.convolution.default):
        return "it normalizes another axis than the layer's channels"
    return None


def fold_batch_norm(module: GraphModule, layer: Node, norm: Node) -> None:
    """The layer gets constants of its own, since other layers may read the old ones."""

    def value(node: Node, index: int, absent: float = 0.0) -> Tensor:
        tensor = constant(module, argument(node, index))
        return torch.tensor(absent).double() if tensor is None else tensor.double()

    gain = value(norm, 1, absent=1.0) / (value(norm, 4) + argument(norm, 7)).sqrt()
    bias = (value(layer, 2) - value(norm, 3)) * gain + value(norm, 2)
    weight = value(layer, 1)
    if is_transposed(layer):
        # [inputs, outputs / groups, ...]: each group of input rows feeds its own outputs.
        groups = argument(layer, 8)
        gains = gain.view(groups, -1).repeat_interleave(len(weight) // groups, dim=0)
        weight = weight * gains.view(*gains.shape, *[1] * (weight.dim() - 2))
    else:
        weight = weight * along(gain, 0, weight)
    name = f"{argument(layer, 1).name.removesuffix('_weight')}_folded"
    set_argument(layer, 1, add_constant(module, f"{name}_weight", weight.float(), layer))
    set_argument(layer, 2, add_constant(module, f"{name}_bias", bias.float(), layer))
    norm.replace_all_uses_with(layer)
    module.graph.erase_node(norm)
