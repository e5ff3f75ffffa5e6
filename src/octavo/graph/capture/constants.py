"""The constant tensors of a graph under construction."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

_WITH_DROPOUT = ("scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu")


class Constants:
    """Holds the value of each `get_attr` node until the graph gets its module.

    A node's `meta["parameters"]` has the paths of the model's parameters that it comes from.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._values: dict[Node, Tensor] = {}

    def __contains__(self, node: Any) -> bool:
        return isinstance(node, Node) and node in self._values

    def __getitem__(self, node: Any) -> Tensor:
        return self._values[node]

    def add(self, name: str, value: Tensor, meta: dict[str, Any]) -> Node:
        """A new node at the graph's insertion point."""
        node = self.graph.create_node("get_attr", "constant", name=name)
        node.meta = meta | {"val": value}
        self._values[node] = value
        return node

    def fold(self) -> None:
        """Compute every node whose inputs are all constant."""
        others: dict[Node, Any] = {}  # Python numbers, and the results of multi-output ops.
        for node in list(self.graph.nodes):
            sources = node.all_input_nodes
            if not _is_pure(node) or not all(x in self or x in others for x in sources):
                continue
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda x: others[x] if x in others else self[x]
            )
            value = node.target(*args, **kwargs)
            if not isinstance(value, Tensor):
                others[node] = value
                continue
            if "empty" in str(node.target):
                value.zero_()  # Or two captures of a model would differ.
            named = max(filter(self.__contains__, sources), key=self._size, default=node)
            parameters = tuple(path for x in sources for path in x.meta.get("parameters", ()))
            with self.graph.inserting_before(node):
                meta = node.meta | {"parameters": tuple(dict.fromkeys(parameters))}
                node.replace_all_uses_with(self.add(named.name, value, meta))
            self.graph.erase_node(node)
            self._release(sources)
        for node, value in others.items():
            for user in list(node.users) if isinstance(value, int | float) else ():
                user.args, user.kwargs = _substitute((user.args, user.kwargs), node, value)

    def drop_dead_code(self) -> None:
        self.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        self._values = {node: value for node, value in self._values.items() if node.users}

    def holder(self) -> nn.Module:
        """A module with a dense buffer for each constant, named like its node."""
        module = nn.Module()
        while self._values:
            node, value = self._values.popitem()
            node.target = f"{node.name}_" if hasattr(torch.fx.GraphModule, node.name) else node.name
            node.target += "_" * hasattr(module, node.target)
            node.meta["val"] = value = value.contiguous()
            module.register_buffer(node.target, value)
        return module

    def _size(self, node: Node) -> int:
        return self[node].numel()

    def _release(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node in self and not node.users:
                del self._values[node]
                node.meta = {}
                self.graph.erase_node(node)


def is_random(node: Node) -> bool:
    """Attention and the recurrent layers are tagged so for a dropout that eval mode turns off."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and name not in _WITH_DROPOUT


def _is_pure(node: Node) -> bool:
    return node.op == "call_function" and not is_random(node)


def _substitute(arguments: Any, node: Node, value: Any) -> Any:
    return map_arg(arguments, lambda each: value if each is node else each)
