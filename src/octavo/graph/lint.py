"""Finding quantize/dequantize pairs that lowering left behind: they add error and save no time."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.fx import GraphModule

from octavo.errors import OctavoError
from octavo.graph import ops
from octavo.program.program import Program
from octavo.program.steps import Loop, expressions, reads, writes

_FIX = "Lower the ops that read it to integer kernels, or take their pattern out of the back end."


def lint(lowered: Any) -> list[str]:
    """One sentence for each pair, so an empty list is a pass.

    Takes a reference graph as a back end has rewritten it, a quantized model or a loaded engine.
    """
    if hasattr(lowered, "program"):
        programs = getattr(lowered, "programs", [lowered.program])
        return [finding for program in programs for finding in _in_program(program)]
    modules = lowered.modules() if isinstance(lowered, nn.Module) else ()
    graphs = [module for module in modules if isinstance(module, GraphModule)]
    if not graphs:
        raise OctavoError(
            f"lint was given a {type(lowered).__name__}, but needs a torch.fx graph, "
            "a quantized model or a loaded engine."
        )
    return [finding for graph in graphs for finding in _in_graph(graph)]


def _in_graph(module: GraphModule) -> Iterator[str]:
    for node in module.graph.nodes:
        if node.target not in ops.DEQUANTIZE or not node.users:
            continue
        origin = node.args[0]
        origin = origin.args[0] if origin.target is operator.getitem else origin
        if origin.target in ops.QUANTIZE:
            names = ", ".join(user.meta.get("path") or user.name for user in node.users)
            yield f"{origin.name} is undone by {node.name}, and {names} reads floats. {_FIX}"


def _in_program(program: Program) -> Iterator[str]:
    """A step that only quantizes, and whose integers are read only by steps that give floats."""
    for step in program.steps:
        quantizes = any(node.op == "check_number" for node in expressions(step))
        if not (isinstance(step, Loop) and quantizes):
            continue
        buffers = {view.buffer for view in writes(step) if view.dtype != "float32"}
        users = [each for each in program.steps if buffers & {x.buffer for x in reads(each)}]
        if users and all(
            isinstance(user, Loop) and all(view.dtype == "float32" for view in writes(user))
            for user in users
        ):
            names = ", ".join(user.name or "the model" for user in users)
            writer = step.name or "The model"
            yield f"{writer} quantizes a tensor that {names} reads as floats. {_FIX}"
