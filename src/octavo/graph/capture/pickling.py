"""Pickle a GraphModule node by node. torch.fx would trace its code again, and lose all meta."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg


@dataclass(frozen=True)
class _NodeName:
    name: str


@dataclass(frozen=True)
class _OpName:
    name: str


def _name_of(node: Node) -> Any:
    return _NodeName(node.name)


def pack(module: GraphModule) -> tuple[Any, ...]:
    nodes, attributes = [], {}
    for node in module.graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload)
        target = _OpName(str(node.target)) if is_op else node.target
        arguments = map_arg((node.args, node.kwargs), _name_of)
        nodes.append((node.op, target, arguments, node.name, node.meta))
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = _as_array(reduce(getattr, node.target.split("."), module))
    return nodes, attributes, module.meta


def _as_array(value: Any) -> Any:
    """Between processes, torch would keep a file open for each tensor, and run out of them."""
    return value.numpy() if type(value) is torch.Tensor and value.is_cpu else value


def _as_tensor(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray)
    return torch.from_numpy(np.require(value, requirements="W")) if is_array else value


def unpack(
    cls: type[GraphModule], nodes: list[Any], attributes: dict[str, Any], meta: dict[str, Any]
) -> GraphModule:
    graph = Graph()
    made: dict[_NodeName, Node] = {}
    for op, target, arguments, name, node_meta in nodes:
        if isinstance(target, _OpName):
            target = reduce(getattr, target.name.split("."), torch.ops)
        args, kwargs = map_aggregate(
            arguments, lambda x: made[x] if isinstance(x, _NodeName) else x
        )
        made[_NodeName(name)] = node = graph.create_node(op, target, args, kwargs, name)
        node.meta = node_meta
    module = cls({name: _as_tensor(x) for name, x in attributes.items()}, graph, cls.__name__)
    module.meta = meta
    return module
