"""The accuracy passes, in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from octavo.accuracy.attention_scores import note_integer_scores
from octavo.accuracy.clipping import sensitivities, watch_clipping
from octavo.accuracy.density import note_densities
from octavo.accuracy.equalization import equalize
from octavo.accuracy.guard import guard
from octavo.accuracy.idle_bounds import drop_idle_bounds, drop_idle_norms
from octavo.accuracy.judged import exposed, find_judged
from octavo.accuracy.layer_errors import LayerErrors
from octavo.accuracy.levels import watch_levels, with_typical_values
from octavo.accuracy.outputs import Check, Outputs, Truth
from octavo.accuracy.policy import Goal
from octavo.accuracy.products import rescaling_of
from octavo.accuracy.ranges import choose_ranges, drop_empty_ranges
from octavo.accuracy.rotation import rotate
from octavo.accuracy.row_scales import scale_by_row
from octavo.accuracy.running import Inputs
from octavo.accuracy.samples import ONE_LOOK, Cutter
from octavo.accuracy.smoothing import smooth
from octavo.accuracy.survey import Survey, take_survey
from octavo.accuracy.tables import quantize_tables, share_integers
from octavo.accuracy.units import TableUnit, Unit, layer_units
from octavo.graph.insert_quant_dequant import insert_quant_dequant
from octavo.graph.layers import Layer, weighted_layers
from octavo.graph.nodes import argument, aten, tidy
from octavo.graph.rotation import rotated
from octavo.graph.sharing import copy_sharing_constants
from octavo.graph.watches import AtZero, drop_watches
from octavo.graph.weights import dequantize


class Refined(NamedTuple):
    """`checks` are what the guard measured on. `sample_axes` has an entry for each output."""

    module: GraphModule
    checks: list[Check]
    sample_axes: tuple[int | None, ...]


def refine_graph(
    observed: GraphModule, batches: Sequence[Inputs], goal: Goal, truth: Truth | None
) -> Refined:
    """A copy of a calibrated graph, changed so that it loses less once it is converted."""
    module = copy_sharing_constants(observed)
    drop_watches(module)
    layers = weighted_layers(module)
    quantize_tables(layers)
    drop_idle_bounds(layers)
    drop_empty_ranges(layers)
    biases = {layer: bias for layer in layers if (bias := _float_bias(layer)) is not None}
    cutter = Cutter(module, batches)
    shares = cutter.share_out(batches)
    module.meta.update(sizes=[*map(cutter.sizes, batches)], sample_size=cutter.batch_size)
    module.meta["is_separable"] = cutter.symbol is not None
    look = cutter.within(ONE_LOOK, cutter.cut(shares.held_out or shares.reviewed, 1))
    note_integer_scores(module, look)
    judged = find_judged(module, shares.held_out + shares.reviewed, goal.floor_db)
    with exposed(module, judged):
        exact, outputs = copy_sharing_constants(module), Outputs(cutter, shares, judged, truth)
        quantized = [layer for layer in layers if layer.precision != "float"]
        survey = take_survey(module, quantized, shares, outputs)
        guard(module, *_fit(module, survey, goal), outputs, goal)
        sensitivity = sensitivities(survey)
        del survey
        for layer, bias in biases.items():
            layer.node.meta["at_zero"] = _at_zero(layer, bias)
        reference = insert_quant_dequant(module)
        _record_own_errors(module, LayerErrors(exact, reference), look)
        watch_levels(module, exact, reference, cutter, batches, outputs, goal.floor_db)
    pieces = [each.inputs for each in outputs.checks]
    for layer in layers:
        _adopt_rounded_weight(layer)
    tidy(module)
    module.meta["interface"] = with_typical_values(module.meta["interface"], pieces)
    watch_clipping(module, sensitivity, cutter, pieces, goal.floor_db)
    results: Any = module.graph.output_node().args[0]
    return Refined(module, outputs.checks, tuple(map(cutter.axis, results)))


def _float_bias(layer: Layer) -> Tensor | None:
    """The float model's, whatever an earlier `refine` has made of it. None if it is computed."""
    if at_zero := layer.node.meta.get("at_zero"):
        return at_zero.output * rescaling_of(layer.node).output_scale
    if layer.node.target is aten.embedding.default:
        return None
    if argument(layer.node, 2) is None:
        return torch.zeros(1)
    return layer.bias if layer.bias is not None and layer.bias.dim() == 1 else None


def _at_zero(layer: Layer, float_bias: Tensor) -> AtZero:
    scaling = rescaling_of(layer.node)
    zero = -scaling.shift / scaling.input_scale
    zero = rotated(zero) if scaling.is_rotated and zero.any() else zero
    return AtZero(zero, float_bias / scaling.output_scale)


def _fit(module: GraphModule, survey: Survey, goal: Goal) -> tuple[list[Unit], float]:
    """The units, and the noise that rotating has saved."""
    equalize(module, survey)
    scale_by_row(module, survey, goal.floor_db)
    smooth(module, survey)
    saved = rotate(module, survey)
    choose_ranges(survey)
    drop_idle_norms(survey)
    note_densities(survey)
    units = layer_units(survey)
    noise = sum(next(iter(unit.noises.values())) for unit in units)
    for table in survey.tables:
        if share_integers(module, table, noise):
            for unit in units:
                unit.share_with(table)
    tidy(module)
    return [*units, *map(TableUnit, survey.tables)], saved


def _adopt_rounded_weight(layer: Layer) -> None:
    """Its bias now suits the rounded weight, so the graph must compute with that in float too."""
    if pinned := layer.choice.pinned_weight:
        choice = layer.choice
        layer.set_weight(dequantize(*pinned))
        layer.choice = choice


def _record_own_errors(module: GraphModule, errors: LayerErrors, pieces: list[Inputs]) -> None:
    errors.add(pieces)
    own = {error.node.name: error.own for error in errors.layers}
    for layer in weighted_layers(module):
        if layer.precision != "float":
            layer.set_sqnr_db(own[layer.node.name].sqnr_db)
