"""The gradients of a graph's outputs at its inner values, past ops that have no derivative."""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.accuracy.running import Inputs, run

_NO_DERIVATIVE = re.compile(r"derivative for .* is not implemented|no autograd formula")


class Traced(NamedTuple):
    """A node's arguments and value, and its gradient if any arrives."""

    args: Any
    value: Tensor
    gradient: Tensor | None


class Tracer:
    """`direction` gives the gradient at the output with that number, or None to leave it out."""

    def __init__(
        self, module: GraphModule, direction: Callable[[int, Tensor], Tensor | None]
    ) -> None:
        self.module, self.direction = module, direction
        self._opaque: set[Node] = set()

    def trace(self, piece: Inputs, watched: Container[Node]) -> dict[Node, Traced]:
        seen: dict[Node, tuple[Any, Tensor]] = {}
        entered: list[Node] = []

        def watch(node: Node, args: Any, value: Any) -> Any:
            if node in self._opaque:
                value = tree_map_only(Tensor, Tensor.detach, value)
            for result in tree_leaves(value):
                is_own = isinstance(result, Tensor) and not any(result is x for x in args)
                if is_own and result.grad_fn is not None:
                    result.grad_fn.register_prehook(lambda _: entered.append(node))
            if node in watched:
                # A view is a tensor of its own, so its gradient comes from its own readers only.
                value = value.view_as(value) if value.requires_grad else value.detach()
                seen[node] = args, value.requires_grad_()
            return value

        with torch.enable_grad():
            results = run(self.module, piece, watch)
        try:
            gradients = self._backward(results, [value for _, value in seen.values()])
        except RuntimeError as error:
            if not (_NO_DERIVATIVE.search(str(error)) and set(entered[-1:]) - self._opaque):
                raise
            self._opaque.add(entered[-1])
            return self.trace(piece, watched)
        return {
            node: Traced(args, value.detach(), gradient)
            for (node, (args, value)), gradient in zip(seen.items(), gradients, strict=True)
        }

    def _backward(self, results: list[Tensor], values: list[Tensor]) -> Sequence[Tensor | None]:
        ends = [
            (result, direction)
            for index, result in enumerate(results)
            if result.requires_grad
            and (direction := self.direction(index, result.detach())) is not None
        ]
        if not ends or not values:
            return [None] * len(values)
        outputs, directions = zip(*ends, strict=True)
        return torch.autograd.grad(outputs, values, directions, allow_unused=True)
