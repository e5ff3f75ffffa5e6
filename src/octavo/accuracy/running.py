"""Running a graph node by node, with its observers idle."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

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


def run(module: GraphModule, inputs: Inputs, visit: Visitor | None = None) -> list[Tensor]:
    return list(_Visiting(module, visit).run(*inputs))


def run_as_far_as(last: Node, module: GraphModule, inputs: Inputs, visit: Visitor) -> None:
    skipped: dict[Node, Any] = {}
    while (last := last.next).op != "root":
        skipped[last] = None
    _Visiting(module, visit).run(*inputs, initial_env=skipped)


class _Visiting(Interpreter):
    def __init__(self, module: GraphModule, visit: Visitor | None) -> None:
        super().__init__(module)
        self.visit, self.extra_traceback = visit, False
        # PyTorch's convolutions are faster with channels last, and pass that layout on.
        self.channels_last = _MIND_LAYOUT.isdisjoint(node.target for node in self.graph.nodes)

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if self.channels_last and node.target is aten.convolution.default and args[0].dim() == 4:
            args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
        value = args[0] if is_observer(node) else getattr(self, node.op)(node.target, args, kwargs)
        return self.visit(node, args, value) if self.visit else value
