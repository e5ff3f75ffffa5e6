"""Running a graph node by node, with its observers idle."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from octavo.graph.capture.noise import repeatable_noise
from octavo.graph.nodes import aten, is_observer

Inputs = Sequence[Tensor]
Visitor = Callable[[Node, tuple[Any, ...], Any], Any]
"""Gets a node, its arguments and its value, and returns the value that its readers get."""

_MIND_LAYOUT = {
    aten.as_strided.default,
    aten.view_as_complex.default,
    aten.max_pool3d.default,
    aten.max_pool3d_with_indices.default,
    aten.avg_pool3d.default,
    aten.adaptive_avg_pool3d.default,
}


def prefers_channels_last(module: GraphModule) -> bool:
    """PyTorch's convolutions are faster with channels last, and pass that layout on."""
    targets = {node.target for node in module.graph.nodes}
    return aten.convolution.default in targets and _MIND_LAYOUT.isdisjoint(targets)


def with_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def run(module: GraphModule, inputs: Inputs, visit: Visitor | None = None) -> list[Tensor]:
    """A model that draws noise draws the same in each run."""
    tags = (tag for node in module.graph.nodes for tag in getattr(node.target, "tags", ()))
    with repeatable_noise() if torch.Tag.nondeterministic_seeded in tags else nullcontext():
        return list(_Visiting(module, visit).run(*inputs))


def run_as_far_as(last: Node, module: GraphModule, inputs: Inputs, visit: Visitor) -> None:
    skipped: dict[Node, Any] = {}
    while (last := last.next).op != "root":
        skipped[last] = None
    _Visiting(module, visit).run(*inputs, initial_env=skipped)


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU, PyTorch reports that as a plain RuntimeError."""
    pattern = "out of memory|allocate memory|not enough memory|bad_alloc"
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search(pattern, str(error)))


class _Visiting(Interpreter):
    def __init__(self, module: GraphModule, visit: Visitor | None) -> None:
        super().__init__(module)
        self.visit, self.extra_traceback = visit, False
        self.channels_last = prefers_channels_last(module)

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if self.channels_last and node.target is aten.convolution.default:
            args = (with_channels_last(args[0]), *args[1:])
        value = args[0] if is_observer(node) else getattr(self, node.op)(node.target, args, kwargs)
        return self.visit(node, args, value) if self.visit else value
