"""Storing embedding tables in int8, which saves space rather than time."""

import torch
from torch.fx import GraphModule

from octavo.accuracy.products import Rescaling, rescaling_of
from octavo.accuracy.sites import rotated_sensitivity
from octavo.accuracy.survey import Table
from octavo.graph import nodes
from octavo.graph.layers import Layer
from octavo.graph.nodes import aten
from octavo.graph.rotation import BLOCK, insert_rotation, rotated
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

    The head's columns were scaled and rotated to suit its input, which nodes after the lookup undo.
    Returns whether they are shared.
    """
    if (head := table.head) is None:
        return False
    layer, pinned = table.layer, head.layer.choice.pinned_weight
    scaling, used = rescaling_of(head.layer.node), table.rows > 0
    if pinned is None or layer.precision == "float" or (scaling.output_scale != 1).any():
        return False
    gains = (1 / scaling.input_scale).expand_as(table.columns)
    rows = dequantize(*pinned)[used]
    rows = rotated(rows) if scaling.is_rotated else rows
    noise = table.noise(rows * gains - layer.weight[used], used)
    if noise - table_noise(table) > max(_WORTH_SHARING * other_noise, _HARMLESS):
        return False
    layer.set_weight(head.layer.weight)
    follow_head(table)
    table.columns = table.columns * gains.square()
    layer.node.meta["rescaling"] = Rescaling(output_scale=gains, is_rotated=scaling.is_rotated)
    value, readers, site = layer.node, list(layer.node.users), layer.node.next
    if scaling.is_rotated:
        table.columns = rotated_sensitivity(table.columns) * BLOCK**2
        value = insert_rotation(module, value, site)
    if (gains != 1).any():
        constant = nodes.add_constant(module, f"{layer.node.name}_gain", gains, layer.node)
        with module.graph.inserting_before(site):
            value = module.graph.call_function(aten.mul.Tensor, (value, constant))
        nodes.tag(value, layer.node, torch.float32)
    for reader in readers:
        reader.replace_input_with(layer.node, value)
    return True


def follow_head(table: Table) -> None:
    """Take the integers that the head has now."""
    pinned = table.head and table.head.layer.choice.pinned_weight
    if pinned and table.layer.precision != "float":
        table.layer.pin_weight(pinned.integers, torch.from_numpy(pinned.params.scale))
