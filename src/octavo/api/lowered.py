"""A reference graph after lowering: one Program, or several with PyTorch ops between them."""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from octavo.engines.loading import create_engine
from octavo.engines.recomputing import OutOfRange
from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.inputs import flat_inputs, graph_input
from octavo.graph.capture.module import model_result
from octavo.graph.decisions import build_report
from octavo.graph.sharing import copy_sharing_constants
from octavo.graph.watches import with_float_activations
from octavo.lowering.context import Unsupported
from octavo.lowering.lower import lower
from octavo.lowering.segments import lower_in_segments
from octavo.program.encoding import decode, encode
from octavo.program.file import FORMAT_VERSION
from octavo.program.input_limits import check_limits, has_limits
from octavo.program.program import Program
from octavo.program.steps import Attention
from octavo.report.decisions import Report

_INTEGER_SCORES = "only its {} are products of int16, as its result is quantized next."
_KEPT_FACTS = ("interface", "recomputation", "sample_size")


class ProgramRunner(nn.Module):
    """Runs a Program on flat tensors. A copy or a pickle holds the Program, not the engine."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.engine = create_engine(program)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        outputs = self.engine.run([tensor.numpy(force=True) for tensor in tensors])
        return [torch.from_numpy(output) for output in outputs]

    def get_extra_state(self) -> dict[str, Any]:
        """The Program as tensors and text, or `state_dict` would hold nothing."""
        program = self.engine.program
        constants = {name: torch.tensor(array) for name, array in program.constants.items()}
        return {
            "version": FORMAT_VERSION,
            "program": json.dumps(encode(program)),
            "constants": constants,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        constants = {name: tensor.numpy().copy() for name, tensor in state["constants"].items()}
        self.engine = create_engine(decode(json.loads(state["program"]), constants))

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramRunner, (self.engine.program,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProgramRunner":
        return ProgramRunner(self.engine.program)


class LoweredGraph(nn.Module):
    """Is called like the graph that it was lowered from. `obstacles` name its PyTorch ops.

    That graph is kept as `reference`, for `compare`.
    """

    runner: ProgramRunner | CapturedGraph
    reference: CapturedGraph

    def __init__(self, reference: CapturedGraph) -> None:
        super().__init__()
        self.interface, self.report = reference.interface, build_report(reference)
        self.obstacles: tuple[str, ...] = ()
        # Not as a child, and without the calibration samples: it is no part of what runs.
        vars(self)["reference"] = kept = copy_sharing_constants(reference)
        kept.meta = {key: reference.meta.get(key) for key in _KEPT_FACTS}
        try:
            self.runner = ProgramRunner(lower(reference))
        except Unsupported as failure:
            self.runner, foreign = lower_in_segments(reference, failure, ProgramRunner)
            notes = (
                f"{op} in {path or 'the model itself'} runs in PyTorch: {reason.rstrip('.')}."
                for path, op, reason in foreign
            )
            self.obstacles = tuple(dict.fromkeys(notes))
        self.report = _with_integer_scores(self.report, self.runner)
        self._dtypes = [getattr(torch, each.dtype) for each in self.interface.inputs]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runner, signature = self._modules["runner"], self.interface.signature
        if isinstance(runner, CapturedGraph):
            inputs = flat_inputs(self.interface, args, kwargs)
            with torch.no_grad():
                try:
                    outputs = runner.run_apart(inputs)
                except OutOfRange:
                    outputs = self._recompute_in_pytorch(inputs)
            return model_result(signature, outputs)
        tensors = signature.bind(args, kwargs)
        for index, dtype in enumerate(self._dtypes):
            if getattr(tensors[index], "dtype", None) is not dtype:
                tensors[index] = graph_input(self.interface, index, tensors[index])
        return model_result(signature, runner.forward(*tensors))  # type: ignore[union-attr]

    def _recompute_in_pytorch(self, inputs: list[Tensor]) -> list[Tensor]:
        """Integers cross from one segment to the next, so no segment can do it by itself."""
        for spec, tensor in zip(self.reference.meta["recomputation"], inputs, strict=True):
            if has_limits(spec):
                check_limits(spec, tensor.numpy())
        if "_recomputing" not in vars(self):
            vars(self)["_recomputing"] = with_float_activations(self.reference)
        return vars(self)["_recomputing"].run_apart(inputs)


def _with_integer_scores(report: Report, runner: nn.Module) -> Report:
    """Lowering decides that, so the graph does not show it."""
    programs = (x.engine.program for x in runner.modules() if isinstance(x, ProgramRunner))
    steps = (step for program in programs for step in program.steps)
    reasons = {
        step.name: _INTEGER_SCORES.format("scores and sums" if step.integer_values else "scores")
        for step in steps
        if isinstance(step, Attention) and step.integer
    }
    layers = (
        replace(x, reason=reasons[x.name]) if x.name in reasons and "dot_product" in x.op else x
        for x in report.layers
    )
    return replace(report, layers=tuple(layers))
