"""The stages that `quantize` runs, for those who want to call them one by one.

Each returns a new module that is called like the float model. It is a `torch.fx.GraphModule`
wherever one graph covers the model, and otherwise an `Assembly` of several.
"""

import copy
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from octavo.accuracy.policy import Goal
from octavo.accuracy.running import prefers_channels_last, with_channels_last
from octavo.api.assembly import Assembly, why_not
from octavo.api.batches import Calibration, read_batch
from octavo.api.lowered import LoweredGraph
from octavo.api.pretrained import quantized_model
from octavo.api.quantized import QuantizedModel
from octavo.api.refining import refine_staged
from octavo.api.reporting import Measurement, final_report, measure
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


def refine(
    prepared: Staged, data: Any, min_sqnr_db: float | None = None, *, model: Any = None
) -> Staged:
    """Adjust weights and precisions until the output on `data` is close enough to float.

    Every fourth sample is held out from fitting, to measure on. Given the float `model`, its own
    outputs are the measure. Otherwise those of the captured graph are.
    """
    check_floor(min_sqnr_db)
    return refine_for(
        Goal(min_sqnr_db), prepared, data, None if model is None else as_module(model)
    )


def refine_for(goal: Goal, prepared: Staged, data: Any, model: nn.Module | None) -> Staged:
    require(prepared, "observed")
    if not isinstance(data, Calibration):  # `quantize` has read and copied its batches already.
        data = Calibration(Forward(prepared.meta["forward"]), data)
    with plain_inference():
        if (samples := prepared.meta.get("samples")) and not samples.kept:
            prepared = copy.deepcopy(prepared)
            calibrate(prepared, data.kept)
        return refine_staged(prepared, data.kept, goal, model)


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

    The report's figures are measured on the samples that `refine` checked, or without it on the
    last batches that `prepared` was called with.
    """
    return convert_and_measure(prepared)[0]


def convert_and_measure(
    prepared: Staged | TrainableModel,
) -> tuple[QuantizedModel, Measurement | None]:
    prepared = _after_training(prepared)
    require(prepared, "observed", "reference")
    is_observed = any(stage_of(graph) == "observed" for graph in graphs_of(prepared))
    reference = convert_to_reference(prepared) if is_observed else prepared
    samples = reference.meta.get("samples")
    with plain_inference():
        body = _each_graph(reference, LoweredGraph)
    if isinstance(body, Assembly):
        body.meta.pop("samples", None)
    measured = measure(body, samples.kept if samples else ())
    return quantized_model(body, final_report(body, measured), reference.meta), measured


def check_floor(min_sqnr_db: Any) -> None:
    if min_sqnr_db is not None and (not isinstance(min_sqnr_db, Real) or math.isnan(min_sqnr_db)):
        raise OctavoError(f"min_sqnr_db is {min_sqnr_db!r}, but it must be a number or None.")


def calibrate(prepared: Staged, calls: Iterable[Call]) -> None:
    relaid = isinstance(prepared, CapturedGraph) and prefers_channels_last(prepared)
    for call in calls:
        args, kwargs = call.args, call.kwargs
        with plain_inference():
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


def _close_samples(later: Staged, earlier: Staged) -> None:
    """From here on, outputs are no longer the float model's."""
    if later is not earlier and (samples := copy.deepcopy(earlier.meta.get("samples"))):
        samples.is_open = False
        later.meta["samples"] = samples


def require(staged: Any, *stages: str) -> None:
    for graph in graphs_of(staged):
        require_stage(graph, *stages)
