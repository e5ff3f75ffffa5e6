"""`octavo.export_onnx`"""

import json
import operator
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from octavo.api.assembly import Assembly
from octavo.api.hosts import network_for_file
from octavo.api.quantized import QuantizedModel, obstacles
from octavo.api.stored_reference import read_reference
from octavo.engines.engine import Engine
from octavo.errors import OctavoError
from octavo.graph.capture.errors import summary
from octavo.graph.capture.export import quiet
from octavo.graph.capture.subject import plain_inference
from octavo.graph.stage import stage_of
from octavo.interop.extras import require_extra
from octavo.interop.onnx.file import replacing_export
from octavo.interop.onnx.level_checks import insert_level_checks
from octavo.interop.onnx.mends.arithmetic import floor_of_sizes
from octavo.interop.onnx.mends.reductions import squeeze_after_reducing
from octavo.interop.onnx.range_checks import insert_range_checks
from octavo.interop.onnx.rewrite import in_onnx_terms
from octavo.interop.onnx.size_checks import insert_size_checks
from octavo.interop.onnx.trials import shape_at, traced_sizes
from octavo.interop.onnx.verify import verify_export
from octavo.program import dims
from octavo.program.file import read_program
from octavo.program.interface import Interface
from octavo.program.program import Program
from octavo.writing import check_path

OPSET = 20  # The first with Gelu.
_FACTS = ("source", "labels")


def export_onnx(
    model: Any, path: str | os.PathLike[str], *, plain: bool = False, verify: bool = True
) -> None:
    """Write a quantized model as standard ONNX, in which its free sizes stay free.

    `model` is what `quantize`, `convert`, `convert_to_reference` or `load` returned, or the path
    of a saved model. Needs the extra `onnx`.

    Some layers are respelled for ONNX Runtime's kernels, and for x86 CPUs without VNNI. With
    `plain`, each is a bare Q/DQ pattern, which such CPUs can get wrong. Nor does the file then
    fail on sizes that Octavo refuses, or on a sample far louder or fainter than calibration.

    Where ONNX Runtime is installed, the file is run against the model first, and on a mismatch
    none is written. `verify=False` leaves that out.
    """
    require_extra("onnx", "onnxscript", "ONNX export")
    check_path(path)
    both_exist = isinstance(model, str | os.PathLike) and all(map(os.path.exists, (model, path)))
    if both_exist and os.path.samefile(model, path):
        raise OctavoError(f"{path} is the model to export. Choose another name.")
    reference, interface, metadata = _reference_of(network_for_file(model))
    import onnx

    with _as_refusal():
        exported = _translate(in_onnx_terms(reference, interface, plain), interface, metadata)
        if not plain:
            insert_size_checks(exported.model.graph, interface)
            insert_level_checks(exported.model.graph, reference)
        with replacing_export(path, exported) as draft:
            onnx.checker.check_model(draft)
            if verify and find_spec("onnxruntime"):
                verify_export(draft, reference, interface, plain)


def _reference_of(model: Any) -> tuple[GraphModule, Interface, Mapping[str, Any]]:
    if isinstance(model, str | os.PathLike | Engine):
        program = model.program if isinstance(model, Engine) else read_program(model)
        return read_reference(program), _whole_interface(program), program.metadata
    if stage_of(model) == "reference":
        return model, model.interface, {}
    if not isinstance(model, QuantizedModel):
        raise OctavoError(
            f"The model is a {type(model).__name__}, but export_onnx takes what quantize, convert "
            "or load returned. Quantize it first."
        )
    model.check_is_all()
    if isinstance(model.body, Assembly) and model.body.layout.obstacles:
        raise OctavoError(
            f"The model cannot be exported, because ONNX needs one graph. "
            f"{' '.join(obstacles(model.body))} Move that out of the model and quantize again."
        )
    interface = _whole_interface(model.program) if model.program else model.reference.interface
    return model.reference, interface, model.metadata


def _whole_interface(program: Program) -> Interface:
    """With what the layers need of the sizes, too."""
    conditions = (*program.interface.conditions, *program.conditions)
    return replace(program.interface, conditions=conditions)


def _translate(graph: GraphModule, interface: Interface, metadata: Mapping[str, Any]) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    with quiet(), plain_inference():
        exported: Any = torch.onnx.export(
            graph.eval(),
            _example(graph, interface),
            input_names=[each.name for each in interface.inputs],
            output_names=_output_names(interface),
            dynamic_shapes=tuple(_free_axes(each.shape) for each in interface.inputs),
            opset_version=OPSET,
            custom_translation_table={operator.floordiv: floor_of_sizes},
            verbose=False,
        )
    squeeze_after_reducing(exported.model.graph)
    insert_range_checks(exported.model.graph)
    _name_sizes(exported.model.graph, interface)
    ClearMetadataAndDocStringPass()(exported.model)  # Tracebacks, with this machine's paths.
    for name in _FACTS:
        if fact := metadata.get(name):
            text = fact if isinstance(fact, str) else json.dumps(fact)
            exported.model.metadata_props[name] = text
    return exported


@contextmanager
def _as_refusal() -> Iterator[None]:
    import onnx

    try:
        yield
    except (torch.onnx.OnnxExporterError, onnx.checker.ValidationError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OctavoError(
            f"The model cannot be written as ONNX: {summary(cause)}. "
            "Move that op out of the model, and quantize again."
        ) from error


def _example(graph: GraphModule, interface: Interface) -> tuple[Tensor, ...]:
    """Inputs that are only traced."""
    sizes = traced_sizes(graph, interface)
    return tuple(
        torch.zeros(shape_at(x, sizes), dtype=getattr(torch, x.dtype)) for x in interface.inputs
    )


def _free_axes(shape: dims.Shape) -> dict[int, Any]:
    """Tracing may still fix one, such as the channels that only a later layer asks for."""
    return {axis: torch.export.Dim.AUTO for axis, x in enumerate(shape) if not isinstance(x, int)}


def _name_sizes(graph: Any, interface: Interface) -> None:
    """A size is named after its first axis: `input_ids.shape[1]` becomes `input_ids_1`."""
    import onnx_ir

    names: dict[str, str] = {}
    for value, spec in zip(graph.inputs, interface.inputs, strict=True):
        for traced, size in zip(value.shape, spec.shape, strict=True):
            if not isinstance(traced, int) and (name := dims.symbol_name(size)):
                names.setdefault(str(traced), re.sub(r"(\.shape|\W)+", "_", name).strip("_"))

    def renamed(size: Any) -> Any:
        text = getattr(size, "value", None)
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text) if text else size

    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([*map(renamed, value.shape)])


def _output_names(interface: Interface) -> list[str]:
    taken = {each.name for each in interface.inputs}
    return [f"output.{x}" if x in taken else x for x in interface.signature.output_names]
