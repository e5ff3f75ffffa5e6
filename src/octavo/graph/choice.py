"""The record of how a layer is to run, which the passes keep in `node.meta["choice"]`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from octavo.config.agreement import precision_of
from octavo.config.backend import DTypeConfig
from octavo.config.qconfig import QConfig
from octavo.graph.nodes import aten, is_float, is_weighted, op_names, readers, source
from octavo.tensor.qparams import QParams

# Their constant operands are values like any other. Elsewhere they are parameters of the op.
_ARITHMETIC = {"add", "sub", "mul", "div", "cat", "matmul", "bmm", "mm"}

Edge = tuple[Node, Node]
"""A tensor, and a node that reads it."""


class QuantizedWeight(NamedTuple):
    integers: Tensor
    params: QParams


@dataclass(frozen=True, eq=False)
class Choice:
    """Sits on the first node of a pattern of `length` nodes.

    It is immutable and holds no node, so that copies of a graph can share it. `offers` is all
    that the back end lists for the pattern, and `dtypes` the one in use. `fixed` says that the
    user's QConfig decided.
    """

    op: str
    length: int = 1
    dtypes: DTypeConfig = DTypeConfig()  # noqa: RUF009 (it is frozen)
    qconfig: QConfig = QConfig()  # noqa: RUF009
    offers: tuple[DTypeConfig, ...] = ()
    shares_observer: bool = False
    fixed: bool = False
    reason: str = ""
    multiply_adds: int = 0
    sqnr_db: float | None = None
    pinned_weight: QuantizedWeight | None = None
    input_range: tuple[float, float] | None = None

    def in_float(self, reason: str) -> "Choice":
        return replace(self, dtypes=DTypeConfig(), reason=reason, pinned_weight=None)


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes of one pattern, in forward order."""

    nodes: tuple[Node, ...]

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def tail(self) -> Node:
        return self.nodes[-1]

    @property
    def choice(self) -> Choice:
        return self.head.meta["choice"]

    @property
    def precision(self) -> str:
        return precision_of(self.choice.dtypes, is_weighted(self.head))

    @cached_property
    def inputs(self) -> list[Edge]:
        """The float tensors that enter the pattern, but for weights, biases and masks."""
        return [
            (tensor, node)
            for node in self.nodes
            for tensor in dict.fromkeys(map(source, _operands(node)))
            if (is_weighted(node) or is_float(tensor)) and tensor not in self.nodes
        ]


def groups(graph: Graph) -> list[Group]:
    found = []
    for node in graph.nodes:
        if "choice" in node.meta:
            nodes = [node]
            while len(nodes) < node.meta["choice"].length:
                nodes.append(readers(nodes[-1])[0])
            found.append(Group(tuple(nodes)))
    return found


def _operands(node: Node) -> list[Node]:
    operands = node.all_input_nodes
    if node.target is aten.embedding.default:
        return []
    if is_weighted(node):
        return operands[:1]
    if node.target is aten.scaled_dot_product_attention.default:
        return [operand for operand in operands if operand in node.args[:3]]
    if _ARITHMETIC.intersection(op_names(node)):
        return operands
    return [operand for operand in operands if source(operand).op != "get_attr"]
