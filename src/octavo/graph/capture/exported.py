"""A torch.export.ExportedProgram as an ordinary module, so that it is captured like one."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node, traceback
from torch.utils import _pytree as pytree

from octavo.graph.capture.calls import with_signature
from octavo.graph.capture.tracing import is_tracing

_ORIGIN = "octavo_module_stack"


class ReplayedModel(nn.Module):
    """Runs a graph that was traced before, and passes its module paths on to the next trace."""

    def replay(self, graph: nn.Module, values: Sequence[Any]) -> Any:
        if not is_tracing():  # The annotations are global, and another thread may be tracing.
            return Interpreter(graph).run(*values)
        with traceback.preserve_node_meta():
            return _Annotating(graph).run(*values)


class ExportedModel(ReplayedModel):
    """Takes arguments by position or name, and keeps the module paths that the program recorded."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program = program.module()
        call: Any = program.module_call_graph[0].signature
        args, kwargs = pytree.tree_unflatten([None] * call.in_spec.num_leaves, call.in_spec)
        names = call.forward_arg_names or [*(f"input_{i}" for i in range(len(args))), *kwargs]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        self.keywords = list(kwargs)
        self.ranges = _size_ranges(program)
        vars(self)["forward"] = with_signature(self._run, self.signature)

    def train(self, mode: bool = True) -> "ExportedModel":
        """A program stays in the mode that it was exported in."""
        self.training = mode
        return self

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        given = self.signature.bind(*args, **kwargs).arguments
        positional = [value for name, value in given.items() if name not in self.keywords]
        values = [*positional, *map(given.get, self.keywords)]
        leaves = pytree.tree_leaves(values)
        for (index, axis), (lowest, highest) in self.ranges.items():
            size = leaves[index].shape[axis]
            if size < lowest or (highest is not None and size > highest):
                raise ValueError(f"the size {size} is outside the range that was exported")
        return self.replay(self.program, values)


def _size_ranges(program: ExportedProgram) -> dict[tuple[int, int], tuple[int, int | None]]:
    """By input and axis. Export starts each range at 2 by convention, which is no real bound."""
    signature, ranges = program.graph_signature, {}
    pairs = zip(program.graph.nodes, signature.input_specs, strict=False)
    inputs = [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]
    for index, value in enumerate(inputs):
        for axis, size in enumerate(getattr(value, "shape", ())):
            if not isinstance(size, int) and (
                span := program.range_constraints.get(size.node.expr)
            ):
                highest = int(span.upper) if span.upper.is_Integer else None
                ranges[index, axis] = int(span.lower) if span.lower > 2 else 0, highest
    return ranges


def exported_stack(node: Node) -> dict[str, tuple[str, str]]:
    """The paths and class names that the first export recorded for a node of the second."""
    stack = node.meta.get("custom", {}).get(_ORIGIN) or node.meta.get("nn_module_stack") or {}
    is_new = any(
        issubclass(class_named(name) or object, ReplayedModel) for _, name in stack.values()
    )
    return {} if is_new else stack


def class_named(name: Any) -> type | None:
    """The class that a program names, if it is loaded already."""
    module, _, attribute = str(name).rpartition(".")
    found = getattr(sys.modules.get(module), attribute, None)
    return found if isinstance(found, type) else None


class _Annotating(Interpreter):
    def run_node(self, node: Node) -> Any:
        with traceback.annotate({_ORIGIN: node.meta.get("nn_module_stack")}):
            return super().run_node(node)
