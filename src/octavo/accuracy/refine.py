"""The accuracy passes, in order."""

from collections.abc import Sequence

from torch.fx import GraphModule

from octavo.accuracy.attention_scores import note_integer_scores
from octavo.accuracy.density import note_densities
from octavo.accuracy.equalization import equalize
from octavo.accuracy.guard import guard
from octavo.accuracy.idle_bounds import drop_idle_bounds, drop_idle_norms
from octavo.accuracy.input_limits import with_input_limits
from octavo.accuracy.layer_errors import LayerErrors
from octavo.accuracy.outputs import Outputs, scores_exposed
from octavo.accuracy.ranges import choose_ranges
from octavo.accuracy.rotation import rotate
from octavo.accuracy.running import Inputs
from octavo.accuracy.samples import ONE_LOOK, Cutter
from octavo.accuracy.smoothing import smooth
from octavo.accuracy.survey import Survey, take_survey
from octavo.accuracy.tables import quantize_tables, share_integers
from octavo.accuracy.units import TableUnit, Unit, layer_units
from octavo.graph.layers import Layer, weighted_layers
from octavo.graph.nodes import tidy
from octavo.graph.sharing import copy_sharing_constants
from octavo.graph.weights import dequantize


def refine_graph(
    observed: GraphModule, batches: Sequence[Inputs], min_sqnr_db: float | None = None
) -> GraphModule:
    """A copy of a calibrated graph, changed so that it loses less once it is converted."""
    module = copy_sharing_constants(observed)
    layers = weighted_layers(module)
    quantize_tables(layers)
    drop_idle_bounds(layers)
    cutter = Cutter(module, batches)
    shares = cutter.share_out(batches)
    note_integer_scores(module, cutter.within(ONE_LOOK, cutter.cut(shares.checking, 1)))
    with scores_exposed(module):
        exact, outputs = copy_sharing_constants(module), Outputs(module, shares.checking)
        quantized = [layer for layer in layers if layer.precision != "float"]
        survey = take_survey(module, quantized, shares, outputs)
        has_own_ranges = not all(site.fixed or site.is_dynamic for site in survey.sites)
        reference = guard(module, *_fit(module, survey), outputs, min_sqnr_db)
        del survey
        samples = cutter.cut(outputs.pieces, 1)
        _record_own_errors(module, LayerErrors(exact, reference), cutter.within(ONE_LOOK, samples))
        if has_own_ranges:
            module.meta["interface"] = with_input_limits(exact, reference, batches, samples[0])
    for layer in layers:
        _adopt_rounded_weight(layer)
    tidy(module)
    return module


def _fit(module: GraphModule, survey: Survey) -> tuple[list[Unit], float]:
    """The units, and the noise that rotating has saved."""
    equalize(module, survey)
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
