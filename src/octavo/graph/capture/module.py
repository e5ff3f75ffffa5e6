"""The GraphModule that capture returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call
from octavo.graph.capture.errors import summary
from octavo.graph.capture.inputs import flat_inputs
from octavo.graph.capture.non_finite import check_masked
from octavo.graph.capture.pickling import pack, unpack
from octavo.graph.capture.subject import describe_value
from octavo.graph.stage import stage_of
from octavo.program.interface import Interface
from octavo.program.signature import Signature

_CAST_BACK = frozenset({"float16", "bfloat16", "float64", "complex128"})


class CapturedGraph(GraphModule):
    """Is called like the model, while `forward` and `graph` take and give flat tensors.

    `meta` holds the `interface`, `notes` for the report, `gaps` (sizes that only the float model
    handles), the float model's `forward` signature, `config` and `traits`, and after `prepare`,
    `samples`.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self.flatten(args, kwargs)
        is_calibrating = stage_of(self) == "observed"
        samples = self.meta.get("samples") if is_calibrating else None
        if is_calibrating:
            inputs = {x.name: t for x, t in zip(self.interface.inputs, tensors, strict=True)}
            check_masked(self, inputs, samples.seen if samples and samples.is_open else None)
        result = model_result(self.interface.signature, self.run_apart(tensors))
        if samples:
            samples.add(Call(args, kwargs), result)
        return result

    @property
    def interface(self) -> Interface:
        return self.meta["interface"]

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        return flat_inputs(self.interface, args, kwargs)

    def run_flat(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        try:
            return tuple(torch.nn.Module.__call__(self, *tensors))
        except (IndexError, RuntimeError) as error:
            raise self._blame_inputs(tensors, error) from error

    def run_apart(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Dense outputs that the caller may write to. `run_flat` can give a view of a weight."""
        return [x.clone(memory_format=torch.contiguous_format) for x in self.run_flat(*tensors)]

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (CapturedGraph, *pack(self))

    def _blame_inputs(self, tensors: Sequence[Tensor], error: Exception) -> OctavoError:
        """Find the node that fails, and name the inputs that reach it."""
        interpreter = _Replay(self)
        try:
            interpreter.run(*tensors)
        except (IndexError, RuntimeError):
            reached = _sources(interpreter.current)
        else:
            raise error
        inputs = zip(self.graph.nodes, self.interface.inputs, tensors, strict=False)
        found = [f"{x.name} is {describe_value(t)}" for node, x, t in inputs if node in reached]
        return OctavoError(
            f"{interpreter.current.meta.get('path') or 'The model'} cannot take this input "
            f"({summary(error)}): {'; '.join(found)}. Check its sizes and indices."
        )


def model_result(signature: Signature, outputs: Sequence[Tensor]) -> Any:
    """Flat outputs in the float model's dtypes, containers and classes."""
    if not _CAST_BACK.isdisjoint(signature.output_dtypes):
        pairs = zip(outputs, signature.output_dtypes, strict=True)
        outputs = [tensor.to(getattr(torch, dtype)) for tensor, dtype in pairs]
    return signature.build(outputs, own_classes=True)


class _Replay(Interpreter):
    """Remembers how far it came."""

    current: Node

    def run_node(self, node: Node) -> Any:
        self.current = node
        return super().run_node(node)


def _sources(node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found
