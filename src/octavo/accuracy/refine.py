"""The accuracy passes, in order."""

from collections.abc import Sequence

from torch.fx import GraphModule

from octavo.accuracy.costs import BOUNDED, INT8, layer_time, rung_of
from octavo.accuracy.equalization import equalize
from octavo.accuracy.guard import guard
from octavo.accuracy.input_limits import set_input_limits
from octavo.accuracy.layer_errors import LayerErrors
from octavo.accuracy.outputs import Outputs, scores_exposed
from octavo.accuracy.ranges import choose_ranges
from octavo.accuracy.running import Inputs
from octavo.accuracy.samples import Cutter
from octavo.accuracy.smoothing import smooth
from octavo.accuracy.survey import Survey, take_survey
from octavo.accuracy.tables import find_heads, quantize_tables, share_integers
from octavo.accuracy.units import TableUnit, Unit, layer_units
from octavo.graph.layers import Layer, weighted_layers
from octavo.graph.nodes import tidy
from octavo.graph.sharing import copy_sharing_constants


def refine_graph(
    observed: GraphModule, batches: Sequence[Inputs], min_sqnr_db: float | None = None
) -> GraphModule:
    """A copy of a calibrated graph, changed so that it loses less once it is converted."""
    module = copy_sharing_constants(observed)
    layers = weighted_layers(module)
    quantize_tables(layers)
    _drop_idle_bounds(layers)
    cutter = Cutter(module, batches)
    fitting, checking = cutter.share_out(batches)
    with scores_exposed(module):
        outputs = Outputs(module, checking)
        quantized = [layer for layer in layers if layer.precision != "float"]
        survey = take_survey(module, quantized, fitting, outputs)
        reference = guard(module, _fit(module, survey), outputs, min_sqnr_db)
        _record_own_errors(module, reference, outputs.pieces[:1])
        if not all(site.fixed or site.is_dynamic for site in survey.sites):
            set_input_limits(module, reference, batches, cutter.cut(outputs.pieces[:1], 1)[0])
    tidy(module)
    return module


def _drop_idle_bounds(layers: list[Layer]) -> None:
    """Some kernels are no faster with the accumulator bounds."""
    for layer in layers:
        is_open = rung_of(layer) == BOUNDED and not layer.fixed and layer.can_run_as("int8")
        if is_open and layer_time(layer, INT8) <= layer_time(layer, BOUNDED):
            layer.set_precision("int8", "")


def _fit(module: GraphModule, survey: Survey) -> list[Unit]:
    heads = find_heads(survey)
    equalize(module, survey)
    smooth(module, survey)
    choose_ranges(survey)
    units: list[Unit] = [*layer_units(survey)]
    noise = sum(next(iter(unit.noises.values())) for unit in units)
    for table, head in heads.items():
        share_integers(module, table, head, noise)
    tidy(module)
    return [*units, *map(TableUnit, survey.tables)]


def _record_own_errors(module: GraphModule, reference: GraphModule, pieces: list[Inputs]) -> None:
    errors = LayerErrors(module, reference)
    errors.add(pieces)
    own = {error.node.name: error.own for error in errors.layers}
    for layer in weighted_layers(module):
        if layer.precision != "float":
            layer.set_sqnr_db(own[layer.node.name].sqnr_db)
