"""Which reads of which tensors are quantized, given each layer's Choice.

A quantized layer reads its input quantized, and a pattern with a quantized output dtype reads
and writes all its tensors so. Other ops that can read integers do so only where that keeps a
tensor in 8 bits between layers:

- One that shares its observer (max pooling, cat) does if all its readers read integers.
- A residual add does if a quantized layer wrote the tensor and no reader needs it in float.

Raising a layer's precision can only take reads away, so the observers that were inserted for
the first choices serve all later ones.
"""

from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from octavo.graph.choice import Choice, Edge, Group, groups
from octavo.graph.nodes import aten, is_layout, is_view, is_weighted, readers, source

_IDLE = "its tensors are in float anyway, so integers would only add error."
# These work value by value too, though ATen does not tag them so.
_UNTAGGED = (aten.batch_norm.default, aten.hardswish.default, aten.prelu.default)


@dataclass(frozen=True)
class Flow:
    """`writes` holds the tensors that are quantized for all readers, float ones included."""

    groups: list[Group]
    required: set[Edge]
    reads: set[Edge]
    writes: set[Node]

    def is_quantized(self, group: Group) -> bool:
        if is_weighted(group.head):
            return group.precision != "float"
        return not self.reads.isdisjoint(group.inputs)

    def outcome(self, group: Group) -> Choice:
        """The group's Choice, or a float one if it could read integers but meets none."""
        if group.precision == "float" or self.is_quantized(group):
            return group.choice
        return group.choice.in_float(_IDLE)


def integer_flow(graph: Graph) -> Flow:
    every = groups(graph)
    required: set[Edge] = set()
    writes: set[Node] = set()
    for group in every:
        dtypes, inputs = group.choice.dtypes, group.inputs
        is_fed = not is_view(group.head) or any(tensor in writes for tensor, _ in inputs)
        if dtypes.output and is_fed and (inputs or is_weighted(group.head)):
            required.update(inputs if dtypes.input and not dtypes.is_dynamic else ())
            writes.add(group.tail)
        if dtypes.input and is_weighted(group.head):
            required.update(inputs[:1])
    return Flow(every, required, required | _optional_reads(graph, every, required), writes)


def _optional_reads(graph: Graph, every: list[Group], required: set[Edge]) -> set[Edge]:
    """Start from every candidate, and drop those that a dropped one leaves without a purpose."""
    static = [each for each in every if each.precision in ("int7", "int8")]
    static = [each for each in static if not each.choice.dtypes.is_dynamic]
    bytes_required = {edge for group in static for edge in group.inputs} & required
    from_layers = _written_by_layers(graph, static)
    sharers = [each for each in static if each.choice.shares_observer]
    sharers = [each for each in sharers if required.isdisjoint(each.inputs)]
    joins = {
        edge: is_weighted(group.head)
        for group in static
        for edge in group.inputs
        if not group.choice.shares_observer and edge not in required and edge[0] in from_layers
    }
    while True:
        firm = bytes_required | {edge for group in sharers for edge in group.inputs}
        reads = firm | joins.keys()
        kept_sharers = [group for group in sharers if all(_read_in(reads, group.tail))]
        # An add that is fused to no layer is not worth a quantize step of its own.
        kept_joins = {
            edge: fused
            for edge, fused in joins.items()
            if all(_read_in(reads, edge[0])) and (fused or any(_read_in(firm, edge[0])))
        }
        if (len(kept_sharers), len(kept_joins)) == (len(sharers), len(joins)):
            return reads
        sharers, joins = kept_sharers, kept_joins


def _read_in(edges: set[Edge], tensor: Node) -> list[bool]:
    return [(tensor, reader) in edges for reader in readers(tensor)]


def _written_by_layers(graph: Graph, static: list[Group]) -> set[Node]:
    """Outputs of static layers, and what is made from them value by value."""
    written = {group.tail for group in static if is_weighted(group.head)}
    passing = {node for group in static for node in group.nodes}
    for node in graph.nodes:
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        passes = is_pointwise or node in passing or node.target in _UNTAGGED or is_layout(node)
        if passes and not written.isdisjoint(map(source, node.all_input_nodes)):
            written.add(node)
    return written
