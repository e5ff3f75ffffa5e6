"""Turn an exported program into a graph with one spelling for each thing that passes look for."""

import operator
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from octavo.graph.capture.constants import Constants
from octavo.graph.capture.errors import NotCapturable
from octavo.graph.capture.exported import ReplayedModel, class_named, exported_stack
from octavo.graph.capture.layouts import keep_layouts, traced_layouts, traced_size
from octavo.graph.capture.module import CapturedGraph
from octavo.graph.capture.products import make_linear
from octavo.graph.capture.stand_ins import ATEN_OPS

aten = torch.ops.aten

_IDENTITIES = (
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
)
# Without the clones, a view could meet strides that it cannot handle.
_RENAMED = ATEN_OPS | dict.fromkeys(
    (aten.view.default, aten._unsafe_view.default), aten.reshape.default
)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
_TO_THE_END = 2**63 - 1


def canonical_graph(
    program: ExportedProgram, model: nn.Module, input_names: tuple[str, ...], prefix: str
) -> CapturedGraph:
    """`prefix` is the path of `model` within the whole. Nodes keep export's `val` for now."""
    constants = _copy_graph(program, model, input_names, prefix)
    graph = constants.graph
    layouts = traced_layouts(graph)
    for node in list(graph.nodes):
        if node.op == "call_function":
            _simplify(node)
    keep_layouts(layouts)
    constants.drop_dead_code()
    constants.fold()
    constants.drop_dead_code()
    make_linear(constants)
    module = CapturedGraph(constants.holder(), graph, "CapturedGraph")
    module.meta["module_types"] = _module_types(program, model, prefix)
    return module


def _module_types(program: ExportedProgram, model: nn.Module, prefix: str) -> dict[str, Any]:
    """The class at each module path. A model that was exported before has only their names."""
    types: dict[str, type | None]
    if isinstance(model, ReplayedModel):
        stacks = map(exported_stack, program.graph.nodes)
        types = {path: class_named(name) for stack in stacks for path, name in stack.values()}
    else:
        types = {path: type(module) for path, module in model.named_modules(remove_duplicate=False)}
    return {_joined(prefix, path): kind for path, kind in types.items() if kind}


def _joined(prefix: str, path: str) -> str:
    return ".".join(filter(None, (prefix, path)))


def _copy_graph(
    program: ExportedProgram, model: nn.Module, input_names: tuple[str, ...], prefix: str
) -> Constants:
    """Inputs stay placeholders, and the model's tensors become constants."""
    constants = Constants(graph := Graph())
    signature, state = program.graph_signature, program.state_dict | program.constants
    old_inputs = list(zip(program.graph.nodes, signature.input_specs, strict=False))
    user_inputs = [old for old, spec in old_inputs if spec.kind is InputKind.USER_INPUT]
    new: dict[Node, Node] = {}
    for old, name in zip(user_inputs, input_names, strict=True):
        new[old] = node = graph.placeholder(re.sub(r"\W+", "_", name).strip("_") or "input")
        node.target, node.meta = node.name, _origin(old, model, prefix)
    held: dict[str, Node] = {}
    for old, spec in old_inputs:
        if spec.kind is not InputKind.USER_INPUT:
            if not isinstance(value := state.get(spec.target), Tensor):
                raise NotCapturable(f"it uses {spec.target or old.name}, which is not a tensor")
            name = str(spec.target).removeprefix("model.").replace(".", "_")
            name = f"layer_{name}" if name[0].isdigit() else name
            new[old] = constants.add(name, value.detach(), _origin(old, model, prefix))
            held[str(spec.target)] = new[old]
            if spec.kind is InputKind.PARAMETER:
                new[old].meta["parameters"] = (str(spec.target).removeprefix("model."),)
    for old in program.graph.nodes:
        if old.op == "get_attr":
            raise NotCapturable("it uses control flow such as torch.cond")
        if old.op == "call_function":
            new[old] = graph.node_copy(old, new.__getitem__)
            new[old].meta = _origin(old, model, prefix)

    _credit_uncalled_layers(held, model, prefix)

    results = list(zip(program.graph.output_node().args[0], signature.output_specs, strict=True))
    outputs = tuple(new[old] for old, spec in results if spec.kind is OutputKind.USER_OUTPUT)
    graph.output(outputs).meta = _origin(program.graph.output_node(), model, prefix)
    constants.drop_dead_code()
    for _, spec in results:
        if spec.target in held and held[spec.target].users:
            raise NotCapturable(f"it keeps state in {spec.target.removeprefix('model.')}")
    return constants


def _credit_uncalled_layers(held: dict[str, Node], model: nn.Module, prefix: str) -> None:
    """A parent may apply a Linear's weight without calling it, as attention does `out_proj`."""
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and (weight := held.get(f"model.{path}.weight")):
            parent = _joined(prefix, path.rpartition(".")[0])
            for user in weight.users:
                if user.target is aten.linear.default and user.meta["path"] == parent:
                    user.meta |= {"path": _joined(prefix, path), "module_type": type(layer)}


def _origin(node: Node, model: nn.Module, prefix: str) -> dict[str, Any]:
    """The innermost module that ran `node`, and which of its calls that was."""
    if isinstance(model, ReplayedModel) and (stack := exported_stack(node)):
        key, (path, class_name) = next(reversed(stack.items()))
        module_type = class_named(class_name)
    else:
        stack = node.meta.get("nn_module_stack") or {"": ("model", None)}
        key, (path, _) = next(reversed(stack.items()))
        path = path.removeprefix("model").removeprefix(".")
        try:
            module_type = type(model.get_submodule(path))
        except AttributeError:
            module_type = None
    repeat = re.search(r"@(\d+)$", key)
    return {
        "path": _joined(prefix, path),
        "module_type": module_type,
        "call_index": int(repeat[1]) if repeat else 0,
        "val": None if node.op == "output" else node.meta.get("val"),
    }


def _simplify(node: Any) -> None:
    node.target = _RENAMED.get(node.target, node.target)
    _make_positional(node)
    if node.target in _SQUEEZES:
        _fix_squeeze(node)
    if _is_identity(node):
        node.replace_all_uses_with(node.args[0])
    elif node.target is aten._native_batch_norm_legit_no_training.default:
        _join_batch_norm(node)
    elif node.target is aten.convolution.default:
        _spell_out_convolution(node)


def _is_identity(node: Any) -> bool:
    if node.target is aten._to_copy.default:
        return bool(node.meta["val"].dtype == node.args[0].meta["val"].dtype)
    if node.target is aten.slice.Tensor:
        start, end, step = (*node.args[2:], None, None, None)[:3]
        return start in (None, 0) and end in (None, _TO_THE_END) and step in (None, 1)
    return node.target in _IDENTITIES or (node.target is aten.squeeze.dims and not node.args[1])


def _make_positional(node: Any) -> None:
    if not node.kwargs or not hasattr(node.target, "_schema"):
        return
    rest = [x for x in node.target._schema.arguments[len(node.args) :] if not x.kwarg_only]
    while rest and rest[-1].name not in node.kwargs:
        rest.pop()
    kwargs = dict(node.kwargs)
    node.args = (*node.args, *(kwargs.pop(x.name, x.default_value) for x in rest))
    node.kwargs = kwargs


def _fix_squeeze(node: Any) -> None:
    """Name the axes that were squeezed, so that a free size of 1 cannot change the rank."""
    shape = node.args[0].meta["val"].shape
    asked = node.args[1] if len(node.args) > 1 else range(len(shape))
    axes = [asked] if isinstance(asked, int) else asked
    traced = list(map(traced_size, shape))
    ones = sorted(axis % len(shape) for axis in axes if shape and traced[axis] == 1)
    node.target, node.args = aten.squeeze.dims, (node.args[0], ones)


def _join_batch_norm(node: Any) -> None:
    if all(user.target is operator.getitem and user.args[1] == 0 for user in node.users):
        *tensors, momentum, eps = node.args
        node.target, node.args = aten.batch_norm.default, (*tensors, False, momentum, eps, False)
        node.meta["val"] = node.meta["val"][0]
        for user in list(node.users):
            user.replace_all_uses_with(node)


def _spell_out_convolution(node: Any) -> None:
    """ATen lets one number stand for every spatial axis."""
    axes = node.args[1].meta["val"].ndim - 2
    for index in (3, 4, 5, 7):
        if len(sizes := node.args[index]) == 1:
            node.update_arg(index, list(sizes) * axes)
