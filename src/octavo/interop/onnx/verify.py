"""Run an export in ONNX Runtime beside the reference graph that it was made from.

The two round activations a little differently, and a deep model makes much of that. So a file may
be as far from the graph as the graph's own rounding explains, and no further.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from octavo.errors import OctavoError
from octavo.graph import ops
from octavo.graph.capture.errors import summary
from octavo.graph.capture.legal_indices import LegalIndices
from octavo.graph.capture.subject import plain_inference
from octavo.interop.onnx.operands import Grid
from octavo.interop.onnx.range_checks import LIMIT
from octavo.interop.onnx.trials import Trial, make_inputs, trials
from octavo.program.interface import Interface

_CLOSE = 10 ** (-35 / 20)
_TIMES_OWN_ERROR = 4
# A near tie may fall either way, so a mismatch counts only if it shows on each of so many inputs.
_DRAWS = 5
_WAY_OUT = (
    "No file was written. Use the model with octavo.load, or for another runtime export with "
    "verify=False (--no-verify) and check the file there."
)


def verify_export(path: Path, graph: GraphModule, interface: Interface, plain: bool) -> None:
    """Raise unless the file gives what `graph` gives."""
    run, was_run = _session(path, interface, plain), False
    with plain_inference():
        for trial in trials(graph, interface):
            was_run |= _try(run, graph, interface, trial)
        if not was_run:  # Zeros are valid as indices and as offsets.
            zeros = trial._replace(flags=lambda shape, _: torch.zeros(shape))
            was_run = _try(run, graph, interface, zeros)
    if not was_run:
        message = "The ONNX file was not run, because the model takes none of the made-up inputs."
        warnings.warn(f"{message} Check it on your own.", stacklevel=3)


def _session(path: Path, interface: Interface, plain: bool) -> Callable[[list[Tensor]], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    if plain:  # Its integer kernels may saturate here, which says nothing of where it will run.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Made-up inputs need not fit the calibrated ranges, and the graph clips as the file then does.
    unlimited = onnxruntime.OrtValue.ortvalue_from_numpy(np.array(np.inf, np.float32))
    options.add_initializer(LIMIT, unlimited)
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower class.
        cause = str(error).rpartition(f"{path} failed:")[2].strip().rstrip(".")[:300]
        raise OctavoError(f"ONNX Runtime cannot load the export: {cause}. {_WAY_OUT}") from error
    taken = {each.name for each in session.get_inputs()}

    def run(inputs: list[Tensor], _borrowed: Any = unlimited) -> list[Tensor]:
        pairs = zip(interface.inputs, inputs, strict=True)
        try:
            outputs = session.run(None, {x.name: t.numpy() for x, t in pairs if x.name in taken})
        except Exception as error:
            raise OctavoError(
                f"ONNX Runtime cannot run the export on {_described(interface, inputs)}: "
                f"{summary(error)}. {_WAY_OUT}"
            ) from error
        return [*map(torch.as_tensor, outputs)]

    return run


def _try(
    run: Callable[[list[Tensor]], Any], graph: GraphModule, interface: Interface, trial: Trial
) -> bool:
    """Whether the model took the trial's inputs."""
    suspects = set(range(len(interface.signature.output_names)))
    for seed in range(_DRAWS):
        try:
            inputs, expected = _made_legal(graph, make_inputs(graph, interface, trial, seed))
        except (IndexError, RuntimeError, OctavoError):  # Such as an index out of range, or a NaN.
            return False
        if not any(map(Tensor.numel, expected)):  # One offset, say, and so no bag.
            return False
        actual, unrounded = run(inputs), cache(partial(_unrounded, graph, inputs))
        suspects = {
            i
            for i in suspects
            if _distance(expected[i], actual[i]) > _allowance(expected[i])
            and _distance(expected[i], actual[i])
            > _TIMES_OWN_ERROR * _distance(expected[i], unrounded()[i])
        }
        if not suspects:
            return True
    first = min(suspects)
    raise OctavoError(
        f"The export is wrong in ONNX Runtime: on {_described(interface, inputs)}, its "
        f"{interface.signature.output_names[first]} {_difference(expected[first], actual[first])}. "
        f"{_WAY_OUT}"
    )


def _made_legal(graph: GraphModule, inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs, with legal offsets where a kernel trusts them, and the graph's outputs.

    ONNX Runtime cannot be given other values halfway, so none may be needed there.
    """
    for _ in range(2):
        own, legal = [x.clone() for x in inputs], LegalIndices()
        with legal:
            outputs = _run(Interpreter(graph), own)
        if not legal.changes:
            return inputs, outputs
        mended = {id(old): new for old, new in legal.changes}
        inputs = [mended.get(id(copy), x) for copy, x in zip(own, inputs, strict=True)]
    raise IndexError("the model computes offsets that are out of range")


def _unrounded(graph: GraphModule, inputs: list[Tensor]) -> list[Tensor]:
    with LegalIndices():
        return _run(_Unrounded(graph), [x.clone() for x in inputs])


def _run(interpreter: Interpreter, inputs: list[Tensor]) -> list[Tensor]:
    return [*map(torch.as_tensor, interpreter.run(*inputs, enable_io_processing=False))]


class _Unrounded(Interpreter):
    """Runs a reference graph with its activations clipped as in an export, but not rounded."""

    def run_node(self, node: Node) -> Any:
        if node.target is ops.quantize_per_row:
            return self.env[node.all_input_nodes[0]], None
        if node.target in ops.QUANTIZE:
            x, grid = self.env[node.all_input_nodes[0]], Grid.of(node)
            return x.clamp(*grid.ends) if grid else x
        if node.target in ops.DEQUANTIZE:
            x = self.env[node.all_input_nodes[0]]
            if x.is_floating_point():
                return x
        return super().run_node(node)


def _distance(expected: Tensor, actual: Tensor) -> float:
    """Euclidean for floats, where the model gives a number. For others, how many differ."""
    if expected.shape != actual.shape:
        return float("inf")
    if not expected.is_floating_point():
        return float((expected != actual).sum())
    differs = (expected != actual) & ~expected.isnan()
    errors = (expected.double() - actual.double())[differs]
    return float(errors.nan_to_num(float("inf"), float("inf"), float("inf")).norm())


def _allowance(expected: Tensor) -> float:
    if not expected.is_floating_point():
        return 0
    return _CLOSE * float(expected[expected.isfinite()].double().norm())


def _difference(expected: Tensor, actual: Tensor) -> str:
    if expected.shape != actual.shape:
        return f"has the shape {list(actual.shape)} in place of {list(expected.shape)}"
    errors = (expected.double() - actual.double()).abs().nan_to_num(float("inf"))
    worst = errors.masked_fill((expected == actual) | expected.isnan(), 0).argmax()
    given, wanted = (x.flatten()[worst].item() for x in (actual, expected))
    return f"holds {given:.4g} where the model gives {wanted:.4g}"


def _described(interface: Interface, inputs: Sequence[Tensor]) -> str:
    pairs = zip(interface.inputs, inputs, strict=True)
    return "made-up " + ", ".join(f"{spec.name} {list(x.shape)}" for spec, x in pairs)
