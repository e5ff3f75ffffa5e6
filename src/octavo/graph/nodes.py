"""Reading and editing the nodes of a captured graph. Queries look through observers."""

import operator
import re
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from octavo.config.operators import find_op_name
from octavo.observers.base import Observer
from octavo.program.dims import Shape, symbol_name

aten = torch.ops.aten

_WEIGHTED = (aten.linear.default, aten.convolution.default, aten.embedding.default)
_LAYOUT = {
    *("cat", "flip", "pad", "pixel_shuffle", "pixel_unshuffle", "repeat", "reshape", "roll"),
    *("slice_scatter", "select_scatter", "copy", "_to_copy", "full_like", "getitem"),
}
_ORIGIN = ("path", "module_type", "call_index")
_SHAPES = ("shape", "dims")


def op_names(node: Node) -> tuple[str, ...]:
    """The names by which a pattern or a mapping can mean this node, the most exact first."""
    if node.op != "call_function":
        return ()
    if node.target is aten.convolution.default:
        kind = "conv_transpose" if is_transposed(node) else "conv"
        return f"{kind}{len(argument(node, 3))}d", "convolution"
    if node.target is aten.hardtanh.default and node.args[1:] == (0, 6):
        return "relu6", "hardtanh"
    name = find_op_name(node.target) or getattr(node.target, "__name__", "").partition(".")[0]
    return (name, "interpolate") if name.startswith("upsample_") else (name,)


def op_label(node: Node) -> str:
    """The op as the report shows it: its torch.nn class where it has one."""
    names = op_names(node)
    if is_weighted(node):
        return re.sub(r"(?:^|_)([a-z])", lambda match: match[1].upper(), names[0])
    module_type = node.meta.get("module_type")
    return module_type.__name__ if module_type and find_op_name(module_type) in names else names[0]


def describe(node: Node) -> str:
    return f"{node.meta.get('path') or 'the model'} ({op_label(node)})"


def argument(node: Node, index: int) -> Any:
    """A positional argument, or None where it was left out."""
    return node.args[index] if index < len(node.args) else None


def is_weighted(node: Node) -> bool:
    return node.target in _WEIGHTED


def is_transposed(node: Node) -> bool:
    return node.target is aten.convolution.default and bool(node.args[6])


def weight_index(node: Node) -> int:
    return 0 if node.target is aten.embedding.default else 1


def is_float(node: Node) -> bool:
    return node.meta.get("dtype") is torch.float32


def axis_of(dims: Shape, symbol: str | None) -> int | None:
    """The axis whose size is that symbol, if there is just one."""
    axes = [axis for axis, dim in enumerate(dims) if symbol and symbol_name(dim) == symbol]
    return axes[0] if len(axes) == 1 else None


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def is_layout(node: Node) -> bool:
    """Whether the node only moves values."""
    return is_view(node) or not _LAYOUT.isdisjoint(op_names(node))


def gives_floats(node: Node) -> bool:
    """Whether a float tensor is its result, or among its results."""
    parts = (user for user in node.users if user.target is operator.getitem)
    return is_float(node) or any(map(is_float, parts))


def is_observer(node: Node) -> bool:
    return "observes" in node.meta


def source(node: Node) -> Node:
    """The tensor that `node` is, or that it observes."""
    while is_observer(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> list[Node]:
    """The nodes that read the tensor's values. Asking for its size is not reading."""
    found = []
    for user in node.users:
        if is_observer(user):
            found += readers(user)
        elif user.target is not aten.sym_size.int:
            found.append(user)
    return found


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def constant(module: GraphModule, node: Any) -> Tensor | None:
    """The value of a constant node, or None for any other argument."""
    if not isinstance(node, Node) or source(node).op != "get_attr":
        return None
    return reduce(getattr, str(source(node).target).split("."), module)  # type: ignore[return-value]


def observer_at(module: GraphModule, node: Any) -> Observer | None:
    if not (isinstance(node, Node) and is_observer(node)):
        return None
    observer = module.get_submodule(str(node.target))
    assert isinstance(observer, Observer)
    return observer


def tag(node: Node, like: Node, dtype: torch.dtype | None) -> Node:
    """Give a new node the origin of `like`, and also its shape if the node is a tensor."""
    keys = _ORIGIN + _SHAPES if dtype else _ORIGIN
    node.meta.update({key: like.meta[key] for key in keys if key in like.meta})
    if dtype:
        node.meta["dtype"] = dtype
    return node


def add_constant(module: GraphModule, name: str, value: Tensor, before: Node) -> Node:
    name = _unused_name(module, name)
    module.register_buffer(name, value.detach().contiguous())
    with module.graph.inserting_before(before):
        node = tag(module.graph.get_attr(name), before, value.dtype)
    node.meta.update(dict.fromkeys(_SHAPES, tuple(value.shape)))
    return node


def add_observer(module: GraphModule, observer: Observer, tensor: Node, role: str) -> Node:
    """A node that nothing reads yet. `role` is "input", "output" or "weight"."""
    children = module.named_children()
    name = next((name for name, child in children if child is observer), None)
    if name is None:
        name = _unused_name(module, f"{source(tensor).name}_observer")
        module.add_module(name, observer)
    position = tensor
    while position.next.op == "placeholder":
        position = position.next
    with module.graph.inserting_after(position):
        node = module.graph.call_module(name, (tensor,))
    node.meta["observes"] = role
    return tag(node, tensor, torch.float32)


def set_argument(node: Node, index: int, value: Any) -> None:
    arguments = [*node.args, *[None] * (index + 1 - len(node.args))]
    arguments[index] = value
    node.args = tuple(arguments)


def tidy(module: GraphModule) -> None:
    """Drop the constants and observers that nothing reads, and regenerate the code."""
    for node in reversed(module.graph.nodes):
        if not node.users and (node.op == "get_attr" or is_observer(node)):
            module.graph.erase_node(node)
    used = {node.target for node in module.graph.nodes}
    for name in [*module._buffers, *module._modules]:
        if name not in used and isinstance(getattr(module, name), Tensor | Observer):
            delattr(module, name)
    module.recompile()


def _unused_name(module: nn.Module, name: str) -> str:
    candidate, count = name, 0
    while hasattr(module, candidate):
        count += 1
        candidate = f"{name}_{count}"
    return candidate
