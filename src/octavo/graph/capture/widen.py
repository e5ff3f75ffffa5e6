"""Make every float in a graph float32."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

_LARGEST = torch.finfo(torch.float32).max


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point else dtype


def widen(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float64:  # A mask of finfo.min must stay finite.
        tensor = tensor.clamp(-_LARGEST, _LARGEST).where(tensor.isfinite(), tensor)
    return tensor.to(wide_dtype(tensor.dtype))


def widen_graph(module: GraphModule) -> None:
    """Also drops export's fake tensors, which cannot be copied."""
    for node in list(module.graph.nodes):
        if node.op == "get_attr":
            setattr(module, node.target, widen(getattr(module, node.target)))
        elif node.op == "call_function":
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _widen_argument)
            if _is_needless_cast(node):
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)
    for node in module.graph.nodes:
        node.meta.pop("val", None)
    module.recompile()


def _widen_argument(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return wide_dtype(value)
    if isinstance(value, float) and _LARGEST < abs(value) < float("inf"):
        return _LARGEST if value > 0 else -_LARGEST
    return value


def _is_needless_cast(node: Any) -> bool:
    is_cast = node.target is torch.ops.aten._to_copy.default
    return is_cast and node.meta["dtype"] == node.args[0].meta["dtype"]
