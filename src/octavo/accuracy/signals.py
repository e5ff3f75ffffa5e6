"""The tensors whose level a new sample can change: inputs, and a few inside the model."""

from collections.abc import Container, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.graph import ops
from octavo.graph.nodes import aten, is_float, is_layout, op_names

_SMALLEST_INTEGER_PEAK = 16  # Smaller integers are flags or counts, and not a signal.
_MOST_INNER = 4
_REDUCTIONS = {"sum", "mean", "cumsum", "linalg_vector_norm"}
_REDUCTIONS |= {f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)}
_PRODUCTS = {"matmul", "bmm", "mm"}
_AFFINE = {"add", "sub", "mul", "div", "batch_norm"}
_NORMS = {"layer_norm", "group_norm", "instance_norm", "rms_norm"}


def upstream_of(reference: GraphModule, targets: Container[object]) -> dict[Node, None]:
    """The nodes whose values reach one of those ops, last first."""
    found: set[Node] = set()
    for node in reversed(reference.graph.nodes):
        if node.target is not aten.sym_size.int and (node in found or node.target in targets):
            found.update(node.all_input_nodes)
    return dict.fromkeys(node for node in reversed(reference.graph.nodes) if node in found)


def is_signal(node: Node, seen: list[Tensor]) -> bool:
    """Whether an input with these values has a level. Masks, ids and indices have none."""
    if not seen or seen[0].dtype == torch.bool or seen[0].is_complex():
        return False
    if seen[0].is_floating_point():
        return all(x.nan_to_num(0.0).min() > -1e30 for x in seen)
    peak = max(float(x.double().abs().max()) for x in seen)
    return peak >= _SMALLEST_INTEGER_PEAK and any(_as_floats(node))


def inner_signals(reference: GraphModule, names: Container[str]) -> list[Node]:
    """Of the nodes with those names: what a front end computes, and reductions over a free size.

    The level of the first need not follow the input's, and that of the second follows its length.
    """
    static = upstream_of(reference, {ops.quantize_per_tensor})
    reductions = [
        node
        for node in upstream_of(reference, ops.QUANTIZE)
        if node.name in names and _reduces_a_free_size(node, node in static)
    ]
    if len(reductions) > _MOST_INNER:  # Those of repeated blocks are much alike.
        reductions = [reductions[0], reductions[-1]]
    return [*dict.fromkeys([*_front_ends(reference, names)][:_MOST_INNER] + reductions)]


def _front_ends(reference: GraphModule, names: Container[str]) -> Iterator[Node]:
    """What the first static range on each path reads, unless that is an input or a norm."""
    behind: set[Node] = set()
    for node in reference.graph.nodes:
        if not behind.isdisjoint(node.all_input_nodes) and node.target is not aten.sym_size.int:
            behind.add(node)
        elif node.target is ops.quantize_per_tensor:
            behind.add(node)
            origin = node.all_input_nodes[0]
            while origin.name not in names or _keeps_level(origin):
                origin = _operands(origin)[0]
            is_computed = origin.op == "call_function" and is_float(origin)
            if is_computed and _NORMS.isdisjoint(op_names(origin)):
                yield origin


def _keeps_level(node: Node) -> bool:
    is_plain = is_layout(node) or not _AFFINE.isdisjoint(op_names(node))
    return is_plain and len(_operands(node)) == 1


def _operands(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if x.op != "get_attr" and "dtype" in x.meta]


def _reduces_a_free_size(node: Node, feeds_a_static_range: bool) -> bool:
    """Attention is a product too, but what it feeds is scaled by row."""
    names = op_names(node)
    kinds = _REDUCTIONS | _PRODUCTS if feeds_a_static_range else _REDUCTIONS
    if kinds.isdisjoint(names) or not is_float(node):
        return False
    before, after = node.all_input_nodes[0].meta.get("dims", ()), node.meta.get("dims", ())
    free = [size for size in before if not isinstance(size, int)]
    return len(free) > (1 if "cumsum" in names else sum(size in free for size in after))


def _as_floats(node: Node) -> Iterator[bool]:
    """For each use of these integers, whether it takes them for amounts."""
    for user in node.users:
        dtype, tags = user.meta.get("dtype"), getattr(user.target, "tags", ())
        is_amount = user.all_input_nodes[0] is node or torch.Tag.pointwise in tags
        if is_amount and dtype not in (None, torch.bool):
            yield from [True] if user.meta["dtype"].is_floating_point else _as_floats(user)
