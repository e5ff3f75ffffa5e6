"""The stages that `quantize` runs, for those who want to call them one by one.

Each returns a new module that is called like the float model. It is a `torch.fx.GraphModule`
wherever one graph covers the model, and otherwise an `Assembly` of several.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from octavo.accuracy.refine import refine_graph
from octavo.accuracy.running import prefers_channels_last, with_channels_last
from octavo.accuracy.samples import set_aside
from octavo.api.assembly import Assembly, why_not
from octavo.api.batches import MEMORY_LIMIT, Calibration, read_batch
from octavo.api.lowered import LoweredGraph
from octavo.api.pretrained import quantized_model
from octavo.api.quantized import QuantizedModel
from octavo.api.reporting import final_report
from octavo.api.splitting import cover
from octavo.api.trainable import TrainableModel, split_off_labels
from octavo.config.backend import BackendConfig
from octavo.config.built_in import get_backend_config
from octavo.config.qconfig import QConfig, QConfigMapping, as_mapping
from octavo.errors import OctavoError
from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.samples import Samples
from octavo.graph.capture.subject import as_module, plain_inference, unwrapped
from octavo.graph.capture.traits import describe_model
from octavo.graph.insert_observers import observe_in_place
from octavo.graph.insert_quant_dequant import insert_quant_dequant
from octavo.graph.requests import check_entries
from octavo.graph.sharing import copy_sharing_constants
from octavo.graph.stage import require_stage, stage_of

Staged: TypeAlias = CapturedGraph | Assembly


def prepare(
    model: Any,
    example_batch: Any,
    qconfig: QConfig | QConfigMapping | None = None,
    backend: str | BackendConfig = "cpu",
    *,
    other_batches: Iterable[Any] = (),
) -> Staged:
    """Capture `model` and insert observers. Then call the result on calibration batches.

    Python arguments are fixed at the example's values. To let one vary, or to capture both sides
    of a branch, give batches that show it as `other_batches`.
    """
    model, mapping, backend = as_module(model), as_mapping(qconfig), get_backend_config(backend)
    forward = Forward.of(model)
    calls = [read_batch(forward, batch) for batch in (example_batch, *other_batches)]
    with plain_inference():
        captured = cover(model, calls)
        check_entries([each.graph for each in graphs_of(captured)], mapping)
        prepared = _each_graph(captured, lambda x: observe_in_place(x, mapping, backend))
    prepared.meta["samples"] = Samples()
    return prepared


def prepare_qat(
    model: Any,
    example_batch: Any = None,
    qconfig: QConfig | QConfigMapping | None = None,
    backend: str | BackendConfig = "cpu",
    *,
    other_batches: Iterable[Any] = (),
) -> TrainableModel:
    """A trainable copy of `model` that rounds as the quantized one will. Train, then `convert`.

    The activations' ranges start from the first training batch, or from the example and
    `other_batches` if those are given. `model` may also be a calibrated result of `prepare` or
    `refine`, with no other argument.
    """
    if isinstance(model, Assembly) or stage_of(model):
        require(model, "observed")
        if example_batch is not None or qconfig or backend != "cpu" or other_batches:
            raise OctavoError("The model is prepared already, so give prepare_qat nothing else.")
        return TrainableModel(copy_sharing_constants(_only_graph(model)), (), is_measured=True)
    if example_batch is None:
        raise OctavoError("prepare_qat needs an example batch to capture the model with. Give one.")
    model = as_module(model)
    calls = [read_batch(Forward.of(model), batch) for batch in (example_batch, *other_batches)]
    traits = describe_model(model, calls)["traits"]
    for call in calls:
        split_off_labels(traits, call.kwargs)
    observed = _only_graph(prepare(model, calls[0], qconfig, backend, other_batches=calls[1:]))
    calibrate(observed, calls)
    parameters = model.named_parameters(remove_duplicate=False)
    frozen = {path for path, parameter in parameters if not parameter.requires_grad}
    return TrainableModel(observed, frozen, is_measured=len(calls) > 1)


def refine(prepared: Staged, data: Any, min_sqnr_db: float | None = None) -> Staged:
    """Adjust weights and precisions until the output on `data` is close enough to float.

    The last quarter of `data` is set aside from fitting, to measure on.
    """
    require(prepared, "observed")
    check_floor(min_sqnr_db)
    if not isinstance(data, Calibration):  # `quantize` has read and copied its batches already.
        data = Calibration(Forward(prepared.meta["forward"]), data)
    calls = data.kept
    with plain_inference():
        if (samples := prepared.meta.get("samples")) and not samples.kept:
            prepared = copy.deepcopy(prepared)
            calibrate(prepared, calls)
        batches = _flat_batches(prepared, calls)
        refined = _each_graph(prepared, lambda x: _refine_graph(x, batches[x], min_sqnr_db))
    _close_samples(refined, prepared)
    if samples := refined.meta.get("samples"):
        samples.keep_last(max(1, set_aside(len(calls))))
    return refined


def convert_to_reference(prepared: Staged | TrainableModel) -> Staged:
    """Replace the observers with quantize and dequantize nodes. The result runs in PyTorch."""
    prepared = _after_training(prepared)
    require(prepared, "observed")
    with plain_inference():
        reference = _each_graph(prepared, insert_quant_dequant)
    _close_samples(reference, prepared)
    return reference


def convert(prepared: Staged | TrainableModel) -> QuantizedModel:
    """Lower a calibrated, trained or reference graph to kernels. No weight or choice changes.

    The report's SQNR is measured on the last batches that `prepared` was called with.
    """
    prepared = _after_training(prepared)
    require(prepared, "observed", "reference")
    is_observed = any(stage_of(graph) == "observed" for graph in graphs_of(prepared))
    reference = convert_to_reference(prepared) if is_observed else prepared
    samples = reference.meta.get("samples")
    with plain_inference():
        body = _each_graph(reference, LoweredGraph)
    if isinstance(body, Assembly):
        body.meta.pop("samples", None)
    report = final_report(body, samples.kept if samples else ())
    return quantized_model(body, report, reference.meta)


def check_floor(min_sqnr_db: Any) -> None:
    if min_sqnr_db is not None and (not isinstance(min_sqnr_db, Real) or math.isnan(min_sqnr_db)):
        raise OctavoError(f"min_sqnr_db is {min_sqnr_db!r}, but it must be a number or None.")


def calibrate(prepared: Staged, calls: Iterable[Call]) -> None:
    relaid = isinstance(prepared, CapturedGraph) and prefers_channels_last(prepared)
    for call in calls:
        args, kwargs = call.args, call.kwargs
        with torch.inference_mode(False), torch.no_grad():
            if relaid:
                args, kwargs = tree_map_only(Tensor, with_channels_last, (args, kwargs))
            prepared(*args, **kwargs)


def takes(prepared: Staged, call: Call) -> bool:
    if isinstance(prepared, Assembly):
        return prepared.takes(call)
    return why_not(prepared, call) is None


def _after_training(prepared: Any) -> Staged:
    inner = unwrapped(prepared)
    return inner.observed() if isinstance(inner, TrainableModel) else prepared


def _only_graph(staged: Staged) -> CapturedGraph:
    if isinstance(staged, Assembly) and staged.layout.obstacles:
        raise OctavoError(
            f"Training needs one graph of the model. {' '.join(staged.layout.obstacles)} "
            "Give prepare_qat the submodules, and put the results in their place."
        )
    return graphs_of(staged)[0]


def graphs_of(staged: Staged) -> list[CapturedGraph]:
    return list(staged.variants()) if isinstance(staged, Assembly) else [staged]


def _each_graph(staged: Staged, change: Callable[[CapturedGraph], Any]) -> Any:
    return staged.map(change) if isinstance(staged, Assembly) else change(staged)


def _refine_graph(
    observed: CapturedGraph, batches: Sequence[list[Tensor]], min_sqnr_db: float | None
) -> Any:
    return refine_graph(observed, batches, min_sqnr_db) if batches else copy.deepcopy(observed)


def _flat_batches(prepared: Staged, calls: list[Call]) -> dict[nn.Module, list[list[Tensor]]]:
    """The inputs that each graph gets when the model runs `calls`."""
    if isinstance(prepared, CapturedGraph):
        return {prepared: [prepared.flatten(call.args, call.kwargs) for call in calls]}
    batches: dict[nn.Module, list[list[Tensor]]] = defaultdict(list)
    graphs = graphs_of(prepared)
    room = {x: MEMORY_LIMIT // (1 if prepared.is_whole else len(graphs)) for x in graphs}

    def keep(variant: Any, call: Call) -> Any:
        if room[variant] > 0:
            own = call.copy()
            batches[variant].append(variant.flatten(own.args, own.kwargs))
            room[variant] -= own.nbytes()
        return variant(*call.args, **call.kwargs)

    calibrate(prepared.watched(keep), calls)
    return batches


def _close_samples(later: Staged, earlier: Staged) -> None:
    """From here on, outputs are no longer the float model's."""
    if later is not earlier and (samples := copy.deepcopy(earlier.meta.get("samples"))):
        samples.is_open = False
        later.meta["samples"] = samples


def require(staged: Any, *stages: str) -> None:
    for graph in graphs_of(staged):
        require_stage(graph, *stages)
