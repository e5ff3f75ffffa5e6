"""Which function is traced in place of which op."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch.fx import Node

from octavo.graph.nodes import aten

MENDS: dict[Any, Callable[..., Any]] = {}
WITH_NODE: dict[Any, Callable[[Node], dict[str, Any]]] = {}
"""More keyword arguments, for a mend that depends on its place in the graph."""


def mends(
    names: str, with_node: Callable[[Node], dict[str, Any]] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function that takes one of the named ATen overloads, and then its arguments."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            op = attrgetter(name)(aten)
            MENDS[op] = _bound(function, op)
            if with_node:
                WITH_NODE[op] = with_node
        return function

    return register


def _bound(function: Callable[..., Any], op: Any) -> Callable[..., Any]:
    def mended(*args: Any, **kwargs: Any) -> Any:
        return function(op, *args, **kwargs)

    return mended
