"""Where a quantized model differs from the float one."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import nn

from octavo.accuracy.layer_errors import LayerError, LayerErrors
from octavo.accuracy.samples import Cutter
from octavo.api.assembly import WHOLE, Assembly
from octavo.api.batches import Calibration
from octavo.api.differences import OutputDifferences
from octavo.api.hosts import open_host, quantized_network
from octavo.api.lowered import LoweredGraph
from octavo.api.quantized import QuantizedModel
from octavo.config.agreement import precision_of
from octavo.engines.engine import Engine
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.pipeline import capture_call, capture_forward
from octavo.graph.capture.subject import (
    as_module,
    plain_inference,
    private_copy,
    run_float,
    without_cache,
)
from octavo.program.input_limits import limits_waived
from octavo.report.comparison import Comparison, LayerComparison
from octavo.report.decisions import Report

_FROM_FILE = (
    "A saved model's steps are fused, so the layers' figures are those recorded when it was "
    "quantized. To measure them on this data, compare the model that `quantize` returns."
)
_IN_PARTS = "The model runs in parts, and accumulated errors start anew with each part."


def compare(model: Any, fast: QuantizedModel | Engine, batches: Any) -> Comparison:
    """Run `model` and its quantized form `fast` on `batches`, which are as for `quantize`.

    Gives the error of each output and of each layer. Inputs that `fast` would refuse for their
    range are run all the same, and noted.
    """
    (model, batches, _), fast = open_host(model, batches), quantized_network(fast)
    if not isinstance(fast, QuantizedModel | Engine):
        raise OctavoError(
            f"The second argument is a {type(fast).__name__}, but compare takes the float model "
            "and then what quantize, convert or load returned."
        )
    model = private_copy(as_module(model))
    data, outputs = Calibration(Forward.of(model), batches), OutputDifferences()
    layers = _Layers(model, fast.body) if isinstance(fast, QuantizedModel) else None
    with plain_inference(), limits_waived() as refusals:
        for call in chain(data.kept, data.rest):
            expected = run_float(model, call.copy())
            if (uncached := without_cache(model, call, expected)) is not call:
                expected = run_float(model, uncached.copy())
            result = layers.run(call) if layers else fast(*call.args, **call.kwargs)
            outputs.add(expected, result)
    notes = [f"The quantized model refuses some of these inputs: {x}" for x in refusals[:1]]
    if layers:
        rows = layers.rows()
        notes += [_IN_PARTS] * layers.is_in_parts
    else:
        rows = _recorded(fast.program.metadata.get("report"))  # type: ignore[union-attr]
        notes.append(_FROM_FILE)
    worst_first = sorted(rows, key=lambda row: math.inf if row.sqnr_db is None else row.sqnr_db)
    return Comparison((*outputs.floats(), *outputs.others()), tuple(worst_first), tuple(notes))


class _Layers:
    """Runs the quantized model, and each of its reference graphs beside a float twin."""

    def __init__(self, model: nn.Module, body: LoweredGraph | Assembly) -> None:
        self.model = model
        self.measured: dict[LoweredGraph, tuple[LayerErrors, Cutter]] = {}
        self.is_in_parts = isinstance(body, Assembly) and not body.is_whole
        self.run: Callable[[Call], Any]
        if isinstance(body, LoweredGraph):
            self.paths = {body: WHOLE}
            self.run = lambda call: self._watch(body, call)
        else:
            parts: Any = body.parts
            self.paths = {variant: part.path for part in parts for variant in part.variants}
            watched = body.watched(self._watch)
            self.run = lambda call: watched(*call.args, **call.kwargs)

    def rows(self) -> list[LayerComparison]:
        return [_row(error) for errors, _ in self.measured.values() for error in errors.layers]

    def _watch(self, graph: LoweredGraph, call: Call) -> Any:
        result = graph(*call.args, **call.kwargs)
        inputs = graph.reference.flatten(call.args, call.kwargs)
        if graph not in self.measured:
            if (path := self.paths[graph]) == WHOLE:
                twin = capture_call(self.model, call)
            else:
                twin = capture_forward(self.model.get_submodule(path), call, path)
            self.measured[graph] = LayerErrors(twin, graph.reference), Cutter(twin, [inputs])
        errors, cutter = self.measured[graph]
        errors.add(cutter.cut([inputs]))
        return result


def _row(error: LayerError) -> LayerComparison:
    meta = error.node.meta
    precision = precision_of(meta["choice"].dtypes, weighted=True)
    figures = error.own.sqnr_db, error.accumulated.sqnr_db, error.clipped / max(1, error.inputs)
    return LayerComparison(meta["path"], meta["choice"].op, precision, *figures)


def _recorded(report: Any) -> list[LayerComparison]:
    layers = Report.from_data(report).layers if report else ()
    measured = (layer for layer in layers if layer.sqnr_db is not None)
    return [LayerComparison(x.name, x.op, x.precision, x.sqnr_db) for x in measured]
