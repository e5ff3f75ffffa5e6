"""Record the shape of each tensor node: on the example, and as a formula of the input sizes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from octavo.graph.capture.formulas import Translator
from octavo.graph.capture.widen import wide_dtype
from octavo.program.dims import Dim, symbol


def record_shapes(module: GraphModule, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run the graph, leave `shape` and `dtype` in each tensor node's meta, and give its outputs."""

    class Recorder(Interpreter):
        def run_node(self, node: Node) -> Any:
            if isinstance(value := super().run_node(node), Tensor):
                node.meta.update(shape=tuple(value.shape), dtype=wide_dtype(value.dtype))
            return value

    return tuple(Recorder(module).run(*tensors))


def record_dims(module: GraphModule, translator: Translator) -> None:
    """Leave `dims` in meta. A size that depends on the data gets a symbol of its own."""

    @cache
    def dim(expression: Any) -> Dim:
        try:
            return translator.dim(expression)
        except (KeyError, ValueError):
            return symbol(f"<{expression}>")

    for node in module.graph.nodes:
        if isinstance(value := node.meta.get("val"), Tensor):
            sizes: Any = value.shape
            node.meta["dims"] = tuple(x if isinstance(x, int) else dim(x.node.expr) for x in sizes)
