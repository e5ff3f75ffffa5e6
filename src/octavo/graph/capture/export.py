"""Trace a model with torch.export, and keep what the trace assumed about sizes."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim as ExportDim
from torch.export import ExportedProgram

from octavo.graph.capture.decompose import decompose
from octavo.graph.capture.errors import NotCapturable, summary
from octavo.graph.capture.formulas import Translator
from octavo.graph.capture.resize import Axis
from octavo.graph.capture.stand_ins import stand_ins
from octavo.graph.capture.subject import Subject, plain_inference
from octavo.graph.capture.tracing import is_tracing, quiet
from octavo.graph.capture.values import describe
from octavo.program import dims
from octavo.program.dims import Condition, Dim, Shape
from octavo.program.structure import Structure

_TORCH_FOLDER = os.path.join(Path(torch.__file__).parent, "")
_MOST_TERMS = 64


@dataclass(frozen=True)
class Assumptions:
    """What a trace took for granted about the input sizes.

    `branches` were tested by the model's own Python code. `guards` were tested by PyTorch, mostly
    to choose a kernel or a memory layout. Both also assume that no free size is 0 or 1.
    """

    shapes: tuple[Shape, ...]
    sizes: dict[str, int]
    branches: tuple[Condition, ...]
    guards: tuple[Condition, ...]
    translator: Translator


class Trace:
    """A decomposed program over flat tensors. Its root holds the model as `model`."""

    def __init__(self, subject: Subject, tensors: Sequence[Tensor]) -> None:
        self._names = subject.signature.input_names
        self._example_shapes = [tuple(tensor.shape) for tensor in tensors]
        self._branches: dict[Any, str] = {}
        self.output: Structure
        self.held: set[Axis] = set()
        """Axes that were fixed on purpose, to keep the trace quick."""
        try:
            with quiet(), plain_inference():
                self.program = decompose(self._export(subject, tensors))
        except NotCapturable:
            raise
        except Exception as error:
            raise NotCapturable(_why(error)) from error
        inputs = set(self.program.graph_signature.user_inputs)
        self._shapes = [x.meta["val"].shape for x in self.program.graph.nodes if x.name in inputs]

    def assumptions(self, known: Mapping[str, Dim]) -> Assumptions:
        """Each symbol is named after its first axis. `known` replaces some of them."""
        symbols: dict[Any, Dim] = {}
        sizes: dict[str, int] = {}
        environment = None
        for name, shape, example in zip(
            self._names, self._shapes, self._example_shapes, strict=True
        ):
            for axis, size in enumerate(shape):
                if isinstance(size, torch.SymInt):
                    environment = size.node.shape_env
                    if size.node.expr.is_Symbol and size.node.expr not in symbols:
                        label = f"{name}.shape[{axis}]"
                        symbols[size.node.expr] = known.get(label, dims.symbol(label))
                        if label not in known:
                            sizes[label] = example[axis]
        translator = Translator(symbols, sizes)

        def conditions(facts: Mapping[Any, str]) -> tuple[Condition, ...]:
            found: dict[tuple[Dim, str], Condition] = {}
            for fact, source in facts.items():
                fact = environment.replace(fact) if environment else sympy.true
                if fact.free_symbols <= symbols.keys():
                    for each in translator.conditions(fact, source):
                        found.setdefault((each.left - each.right, each.relation), each)
            return tuple(each for each in found.values() if not each.always_holds())

        try:
            shapes = tuple(
                tuple(x if isinstance(x, int) else translator.dim(x.node.expr) for x in shape)
                for shape in self._shapes
            )
        except (KeyError, ValueError) as error:
            raise NotCapturable(f"the sizes of its inputs are tied by {error}") from error
        guards = (
            {x.expr: "an op was traced for such sizes" for x in environment.guards}
            if environment
            else {}
        )
        return Assumptions(
            shapes, sizes, conditions(self._branches), conditions(guards), translator
        )

    def _export(self, subject: Subject, tensors: Sequence[Tensor]) -> ExportedProgram:
        trace = self

        class Root(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = subject.model

            def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
                call = subject.call_with(flat)
                with stand_ins(partial(_check_formulas, flat)), _recording(trace._branches):
                    result = self.model(*call.args, **call.kwargs)
                outputs: list[Tensor] = []
                trace.output = describe(result, outputs, objects=True)
                return tuple(outputs)

        while True:
            free = tuple(
                {axis: ExportDim.AUTO for axis in range(x.ndim) if (index, axis) not in self.held}
                for index, x in enumerate(tensors)
            )
            copies = tuple(tensor.clone() for tensor in tensors)
            try:
                return torch.export.export(Root(), copies, dynamic_shapes=(free,), strict=False)
            except _TooIntricate as error:
                self.held |= {axis for axis in error.axes if axis[1]} or error.axes
                self._branches.clear()


class _TooIntricate(BaseException):
    """Not an Exception, so that neither the model nor export swallows it."""

    def __init__(self, axes: set[Axis]) -> None:
        self.axes = axes


def _check_formulas(inputs: Sequence[Any], result: Any) -> None:
    """Windows that are padded and cut apart nest their sizes until each op takes sympy seconds."""
    for size in result.shape if isinstance(result, Tensor) else ():
        if isinstance(size, torch.SymInt) and _term_count(size.node.expr) > _MOST_TERMS:
            axes = {
                (index, axis)
                for index, tensor in enumerate(inputs)
                for axis, own in enumerate(tensor.shape)
                if isinstance(own, torch.SymInt) and own.node.expr in size.node.expr.free_symbols
            }
            if axes:
                raise _TooIntricate(axes)


def _term_count(expression: Any) -> int:
    return 1 + sum(map(_term_count, expression.args))


@contextmanager
def _recording(branches: dict[Any, str]) -> Iterator[None]:
    """Note each test of a size that is made outside PyTorch, with the line that made it."""
    decide = torch.SymBool.__bool__

    def record(test: Any) -> bool:
        fact, outcome = test.node.expr, decide(test)
        if not is_tracing():
            return outcome
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename == torch.__file__:  # SymInt.__bool__, or torch._assert.
            frame = frame.f_back
        if not (file := frame.f_code.co_filename).startswith(_TORCH_FOLDER):
            source = f"it branches on this at {Path(file).name}:{frame.f_lineno}"
            branches.setdefault(fact if outcome else sympy.Not(fact), source)
        return outcome

    with patch.object(torch.SymBool, "__bool__", record):
        yield


def _why(error: Exception) -> str:
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return "its Python code depends on the values in a tensor"
    return f"torch.export raised {summary(error)}"
