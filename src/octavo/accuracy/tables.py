"""Storing embedding tables in int8, which saves space rather than time."""

import torch
from torch.fx import GraphModule

from octavo.accuracy.products import Rescaling, rescaling_of
from octavo.accuracy.survey import Table
from octavo.graph import nodes
from octavo.graph.layers import Layer
from octavo.graph.nodes import aten
from octavo.graph.weights import dequantize

_SMALL_SHARE = 0.002
_SMALLER = "its table takes a quarter of the space that way."
# Sharing a head's integers may add this much noise, as a share of all else's or by itself.
_WORTH_SHARING = 1.0
_HARMLESS = 3e-4


def quantize_tables(layers: list[Layer]) -> None:
    """The guard takes back those that hurt."""
    weights = sum(layer.weight.numel() for layer in layers)
    for layer in layers:
        is_open = layer.node.target is aten.embedding.default and not layer.fixed
        if is_open and layer.precision == "float" and layer.can_run_as("weight-int8"):
            if layer.weight.numel() >= _SMALL_SHARE * weights:
                layer.set_precision("weight-int8", _SMALLER)
            else:
                layer.set_precision("float", "its table is too small for int8 to save much space.")


def table_noise(table: Table) -> float:
    layer, used = table.layer, table.rows > 0
    if layer.precision == "float":
        return 0.0
    errors = dequantize(*layer.quantized_weight())[used] - layer.weight[used]
    return table.noise(errors, used)


def share_integers(module: GraphModule, table: Table, other_noise: float) -> bool:
    """Let the table use the head's integers if they serve, so that they are stored once.

    The head's columns were scaled to suit its input, which a product after the lookup undoes.
    Returns whether they are shared.
    """
    if (head := table.head) is None:
        return False
    layer, pinned = table.layer, head.layer.choice.pinned_weight
    scaling, used = rescaling_of(head.layer.node), table.rows > 0
    if pinned is None or layer.precision == "float" or (scaling.output_scale != 1).any():
        return False
    gains = (1 / scaling.input_scale).expand_as(table.columns)
    noise = table.noise(dequantize(*pinned)[used] * gains - layer.weight[used], used)
    if noise - table_noise(table) > max(_WORTH_SHARING * other_noise, _HARMLESS):
        return False
    layer.set_weight(head.layer.weight)
    follow_head(table)
    table.columns = table.columns * gains.square()
    layer.node.meta["rescaling"] = Rescaling(output_scale=gains)
    if (gains != 1).any():
        readers, site = list(layer.node.users), layer.node.next
        constant = nodes.add_constant(module, f"{layer.node.name}_gain", gains, layer.node)
        with module.graph.inserting_before(site):
            scaled = module.graph.call_function(aten.mul.Tensor, (layer.node, constant))
        for reader in readers:
            reader.replace_input_with(layer.node, nodes.tag(scaled, layer.node, torch.float32))
    return True


def follow_head(table: Table) -> None:
    """Take the integers that the head has now."""
    pinned = table.head and table.head.layer.choice.pinned_weight
    if pinned and table.layer.precision != "float":
        table.layer.pin_weight(pinned.integers, torch.from_numpy(pinned.params.scale))
