"""How the outputs of one of Dynamo's regions lie in memory, which the code after it may rely on.

An engine gives each output dense memory of its own.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef


class RegionOutputs:
    def __init__(self, graph: GraphModule) -> None:
        results: Any = graph.graph.output_node().args[0]
        self.inputs = _examples(graph.graph.find_nodes(op="placeholder"))
        self.sharing: dict[StorageWeakRef, list[Tensor]] = defaultdict(list)
        for x in (examples := _examples(results)).values():
            self.sharing[_storage(x)].append(x)
        orders = {place: _axis_order(x) for place, x in examples.items()}
        self.orders = {place: order for place, order in orders.items() if order != sorted(order)}
        reason = getattr(graph, "compile_subgraph_reason", None)
        self.ends_at_a_break = getattr(reason, "graph_break", True)

    def laid_out(self, outputs: Sequence[Any]) -> tuple[Any, ...]:
        """With their axes in PyTorch's order, or else a later `view` could fail."""
        results = list(outputs)
        for place, order in self.orders.items():
            x = results[place]
            results[place] = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)
        return tuple(results)

    def show_an_input(self, data: Container[int]) -> bool:
        """Whether one is a view of float `data`, or at a break of any float input."""
        return any(
            x.is_floating_point() and _storage(x) in self.sharing
            for place, x in self.inputs.items()
            if self.ends_at_a_break or place in data
        )

    def overlap_at_a_break(self) -> bool:
        """Whether some share more memory than could hold them apart, and the model goes on."""
        return self.ends_at_a_break and any(
            sum(_seen(x.numel()) * x.itemsize for x in views)
            > _seen(views[0].untyped_storage().nbytes())
            for views in self.sharing.values()
            if len(views) > 1
        )


def _examples(values: Sequence[Any]) -> dict[int, Tensor]:
    """Dynamo's stand-ins for those that are tensors, by place."""
    found = (isinstance(x, Node) and x.meta.get("example_value") for x in values)
    return {
        place: x
        for place, x in enumerate(found)
        if isinstance(x, Tensor) and x.layout is torch.strided
    }


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _axis_order(x: Tensor) -> list[int]:
    """Outermost first."""
    strides = [*map(_seen, x.stride())]
    return sorted(range(x.ndim), key=lambda axis: -strides[axis])


def _seen(size: int | SymInt) -> int:
    """Its value in the first call. Comparing a free size itself would add to Dynamo's guards."""
    return (size.node.hint or 0) if isinstance(size, SymInt) else size
