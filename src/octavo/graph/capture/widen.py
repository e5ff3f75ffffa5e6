"""Make the floats of a graph that are narrower than float32 that wide."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_aggregate


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in (torch.float64, torch.complex128):
        return dtype
    if dtype.is_complex:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point else dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def widen_graph(module: GraphModule) -> None:
    """Also drops export's fake tensors, which cannot be copied."""
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            setattr(module, node.target, widen(getattr(module, node.target)))
        elif node.op == "call_function":
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _widen_argument)
    drop_needless_casts(module)
    for node in module.graph.nodes:
        node.meta.pop("val", None)
    module.recompile()


def drop_needless_casts(module: GraphModule) -> None:
    node: Any
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default):
        if node.meta["dtype"] == node.args[0].meta["dtype"]:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def _widen_argument(value: Any) -> Any:
    return wide_dtype(value) if isinstance(value, torch.dtype) else value
