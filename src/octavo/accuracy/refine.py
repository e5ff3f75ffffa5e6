"""The accuracy passes, in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from octavo.accuracy.ranges import choose_ranges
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
from octavo.graph.watches import drop_watches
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
    biasless = [layer for layer in layers if _is_biasless(layer)]
    cutter = Cutter(module, batches)
    shares = cutter.share_out(batches)
    module.meta.update(sizes=[*map(cutter.sizes, batches)], sample_size=cutter.symbol)
    look = cutter.within(ONE_LOOK, cutter.cut(shares.held_out or shares.reviewed, 1))
    note_integer_scores(module, look)
    judged = find_judged(module, shares.held_out + shares.reviewed, goal.floor_db)
    unchanged = copy_sharing_constants(module)
    with exposed(module, judged):
        outputs = Outputs(cutter, shares, judged, truth)
        quantized = [layer for layer in layers if layer.precision != "float"]
        survey = take_survey(module, quantized, shares, outputs)
        guard(module, *_fit(module, survey, goal), outputs, goal)
        sensitivity = sensitivities(survey)
        del survey
    for layer in biasless:
        layer.node.meta["zero_input"] = _zero_input(layer)
    reference, pieces = insert_quant_dequant(module), [each.inputs for each in outputs.checks]
    _record_own_errors(module, LayerErrors(unchanged, reference), look)
    for layer in layers:
        _adopt_rounded_weight(layer)
    tidy(module)
    module.meta["interface"] = with_typical_values(module.meta["interface"], pieces)
    watch_clipping(module, sensitivity, cutter, pieces, goal.floor_db)
    watch_levels(module, unchanged, reference, cutter, batches, pieces, goal.floor_db)
    results: Any = module.graph.output_node().args[0]
    return Refined(module, outputs.checks, tuple(map(cutter.axis, results)))


def _is_biasless(layer: Layer) -> bool:
    """Whether the float model's layer is, whatever bias an earlier `refine` has given it."""
    if layer.node.target is aten.embedding.default:
        return False
    if "zero_input" in layer.node.meta or argument(layer.node, 2) is None:
        return True
    return layer.bias is not None and not layer.bias.any()


def _zero_input(layer: Layer) -> Tensor:
    scaling = rescaling_of(layer.node)
    zero = -scaling.shift / scaling.input_scale
    return rotated(zero) if scaling.is_rotated and zero.any() else zero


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
