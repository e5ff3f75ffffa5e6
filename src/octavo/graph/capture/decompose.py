"""Bring an exported program down to functional Core ATen, but for the ops that stay whole.

PyTorch does this by tracing the program twice more, which is half of a convolutional net's capture
time. A program that needs only a few ops renamed is spared that.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.fx import Node

from octavo.graph.capture.stand_ins import ATEN_OPS

aten = torch.ops.aten

_WHOLE_NAMES = """
    linear.default matmul.default layer_norm.default group_norm.default rms_norm.default
    scaled_dot_product_attention.default embedding.default softmax.int log_softmax.int
    gelu.default silu.default mish.default hardswish.default hardsigmoid.default hardtanh.default
    leaky_relu.default elu.default prelu.default softplus.default
    max_pool1d.default max_pool2d.default max_pool3d.default
    avg_pool1d.default avg_pool2d.default avg_pool3d.default
    adaptive_avg_pool1d.default adaptive_avg_pool2d.default adaptive_avg_pool3d.default
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_linear1d.vec
    upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    pad.default constant_pad_nd.default pixel_shuffle.default pixel_unshuffle.default
    tril.default triu.default unfold.default
"""
_WHOLE = {operator.attrgetter(name)(aten) for name in _WHOLE_NAMES.split()}
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_OUT_OF_PLACE = {
    operator.attrgetter(name)(aten): operator.attrgetter(name.replace("_.", "."))(aten)
    for name in (
        "add_.Tensor",
        "mul_.Tensor",
        "relu_.default",
        "hardtanh_.default",
        "hardswish_.default",
        "leaky_relu_.default",
        "silu_.default",
    )
}
# Their results share memory with no other tensor.
_FRESH = {*_CONVOLUTIONS, aten.batch_norm.default, aten.linear.default}
_FRESH |= set(_OUT_OF_PLACE.values())


def decompose(program: ExportedProgram) -> ExportedProgram:
    table: Any = torch.export.default_decompositions()
    for op in _WHOLE:
        if op in table:
            table.pop(op)
    table.update(get_decompositions([aten.grid_sampler_2d.default]))  # Core ATen stops short of it.
    table[aten.index_put.default] = _masked_assignment
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    renamed = {node: _renamed(node, table) for node in calls}
    if None in renamed.values():
        return program.run_decompositions(table)
    for node, (target, args) in renamed.items():
        node.target, node.args = target, args
    return program


def _renamed(node: Any, decomposed: Container[Any]) -> Any:
    """The op and arguments that decomposing `node` would give, or None if that is not plain."""
    op, args = node.target, node.args
    if op in _WHOLE or op in ATEN_OPS:
        return op, args
    if not isinstance(op, torch._ops.OpOverload) or node.kwargs:
        return None
    full = (*args, *(each.default_value for each in op._schema.arguments[len(args) :]))
    if op in _CONVOLUTIONS and args[0].meta["val"].ndim == args[1].meta["val"].ndim:
        return aten.convolution.default, (*full[:6], False, [0], full[6])
    if op is aten.batch_norm.default and not full[5]:
        return op, args
    if op is aten.flatten.using_ints and full[1:] == (1, -1):
        width = node.meta["val"].shape[1]
        return (aten.view.default, (args[0], [-1, width])) if isinstance(width, int) else None
    if op in _OUT_OF_PLACE and _writes_unseen(node):
        return _OUT_OF_PLACE[op], args
    is_plain = torch.Tag.core in op.tags and not op._schema.is_mutable and op not in decomposed
    return (op, args) if is_plain else None


def _writes_unseen(node: Any) -> bool:
    """Whether nothing but its own result shows that an op wrote to its first argument."""
    written: Node = node.args[0]
    is_fresh = written.target in _FRESH or written.target in _OUT_OF_PLACE
    dtypes = {getattr(each.meta["val"], "dtype", None) for each in node.all_input_nodes}
    return is_fresh and len(written.users) == 1 and len(dtypes) == 1


def _masked_assignment(x: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` is pointwise."""
    mask, *others = indices
    if others or accumulate or value.ndim or mask is None or mask.dtype != torch.bool:
        return NotImplemented
    return torch.where(mask[(..., *[None] * (x.ndim - mask.ndim))], value.to(x.dtype), x)
