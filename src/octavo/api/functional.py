"""Linear and convolution on quantized tensors.

Each lowers a reference graph of one layer, so it has the kernels and the bits of a whole model.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from octavo.engines.engine import Engine
from octavo.engines.loading import create_engine
from octavo.engines.vulkan.adapters import is_vulkan
from octavo.errors import OctavoError
from octavo.graph import ops
from octavo.graph.nodes import aten
from octavo.lowering.lower import lower
from octavo.program.dims import Shape, symbol
from octavo.program.interface import Input, Interface
from octavo.program.signature import Signature
from octavo.tensor.arrays import from_numpy, to_numpy
from octavo.tensor.placement import Data, require_one_place, run, to_host
from octavo.tensor.pointwise import require_per_tensor
from octavo.tensor.qparams import QParams, as_integer, per_tensor_qparams
from octavo.tensor.qtensor import QTensor

# For each weight, the settings of its last call and the engine that holds it packed.
_ENGINES: WeakKeyDictionary[QTensor, tuple[Any, Engine]] = WeakKeyDictionary()


def linear(
    x: QTensor,
    weight: QTensor,
    bias: Any = None,
    scale: float | None = None,
    zero_point: int | None = None,
) -> Any:
    """`x @ weight.T + bias`, summed exactly in integers.

    `bias` is floats or a QTensor. The result is quantized to `scale` and `zero_point` in the
    dtype of `x`, or is float32 without them.
    """
    _check_operands(x, weight, rank=2)
    if x.shape[-1:] != weight.shape[1:]:
        raise OctavoError(f"x has shape {x.shape}, but its last axis must be {weight.shape[1]}.")
    rows = x.reshape(-1, weight.shape[1])
    output = _output_params(x, scale, zero_point)
    shape = symbol("rows"), weight.shape[1]
    result = _run(aten.linear.default, (), rows, shape, weight, _bias(bias, len(weight)), output)
    return _wrap(result.reshape(*x.shape[:-1], len(weight)), x, output)


def conv2d(
    x: QTensor,
    weight: QTensor,
    bias: Any = None,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    """PyTorch's conv2d on `[batch, channels, height, width]`, with the conventions of `linear`."""
    _check_operands(x, weight, rank=4)
    settings = (*_window(stride, padding, dilation), False, (0, 0), _groups(groups, weight, "out"))
    return _convolve(x, weight, bias, _output_params(x, scale, zero_point), settings)


def conv_transpose2d(
    x: QTensor,
    weight: QTensor,
    bias: Any = None,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    """PyTorch's conv_transpose2d. `weight` is `[inputs, outputs / groups, height, width]`."""
    _check_operands(x, weight, rank=4, axis=1)
    window, extra = _window(stride, padding, dilation), _pair(output_padding, "output_padding", 0)
    if any(more >= max(step, gap) for step, _, gap, more in zip(*window, extra, strict=True)):
        raise OctavoError(
            f"output_padding is {output_padding}, but must be less than the stride or the dilation."
        )
    settings = (*window, True, extra, _groups(groups, weight, "in"))
    return _convolve(x, weight, bias, _output_params(x, scale, zero_point), settings)


def _convolve(
    x: QTensor, weight: QTensor, bias: Any, output: QParams | None, settings: tuple[Any, ...]
) -> Any:
    *_, is_transposed, _, groups = settings
    columns, channels = len(weight), weight.shape[1] * groups
    if is_transposed:
        columns, channels = channels, columns
    if x.ndim != 4 or x.shape[1] != channels:
        raise OctavoError(f"x has shape {x.shape}, but must be (batch, {channels}, height, width).")
    shape = symbol("x.shape[0]"), channels, symbol("x.shape[2]"), symbol("x.shape[3]")
    result = _run(
        aten.convolution.default, settings, x, shape, weight, _bias(bias, columns), output
    )
    return _wrap(result, x, output)


def _window(stride: Any, padding: Any, dilation: Any) -> tuple[tuple[int, ...], ...]:
    return _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1)


def _groups(groups: int, weight: QTensor, side: str) -> int:
    if as_integer(groups, "groups") < 1 or len(weight) % groups:
        raise OctavoError(f"groups is {groups}, but must divide {len(weight)} {side}put channels.")
    return int(groups)


def _check_operands(x: QTensor, weight: QTensor, rank: int, axis: int = 0) -> None:
    """`axis` has the weight's output channels. A weight on the host goes to the device of `x`."""
    require_per_tensor(x, "x")
    if not isinstance(weight, QTensor) or weight.ndim != rank or not weight.numel():
        given = f"of shape {weight.shape}" if isinstance(weight, QTensor) else "not quantized"
        raise OctavoError(f"weight is {given}, but must be a full QTensor of {rank} dimensions.")
    if x.dtype.bits > 16 or weight.dtype.bits > 8 or weight.params.axis not in (None, axis):
        raise OctavoError(
            f"x is {x.dtype} and weight {weight.dtype} (axis={weight.params.axis}). Integer sums "
            "need at most 16 bits for x, and 8 for a weight quantized per tensor or along axis "
            f"{axis}."
        )
    if is_vulkan(weight.device):
        require_one_place({"weight": weight.device, "x": x.device})


def _pair(value: int | Sequence[int], name: str, least: int) -> tuple[int, ...]:
    both = value if isinstance(value, Sequence) else (value, value)
    if len(both) != 2 or min(as_integer(each, name) for each in both) < least:
        raise OctavoError(f"{name} is {value}, but must be one or two integers from {least} up.")
    return tuple(map(int, both))


def _output_params(x: QTensor, scale: float | None, zero_point: int | None) -> QParams | None:
    if scale is None and zero_point is None:
        return None
    if scale is None or zero_point is None:
        raise OctavoError("Give both scale and zero_point, or neither for a float result.")
    return per_tensor_qparams(scale, zero_point, x.dtype)


def _wrap(result: Data, x: QTensor, output: QParams | None) -> Any:
    if output is None:
        return from_numpy(to_host(result), x.as_torch)
    return QTensor(result, output, x.as_torch, x.device)


def _bias(bias: Any, columns: int) -> np.ndarray | None:
    if bias is None:
        return None
    bias = to_numpy(bias.dequantize() if isinstance(bias, QTensor) else bias, "bias")
    bias = bias.astype(np.float32)
    if bias.shape != (columns,):
        raise OctavoError(f"bias has shape {bias.shape}, but must have ({columns},).")
    if not np.isfinite(bias).all():
        raise OctavoError("bias holds inf or NaN, but must be finite.")
    return bias


def _run(
    op: Any,
    settings: tuple[Any, ...],
    x: QTensor,
    shape: Shape,
    weight: QTensor,
    bias: np.ndarray | None,
    output: QParams | None,
) -> Data:
    key = settings, x.params, output, None if bias is None else bias.tobytes(), x.device
    cached = _ENGINES.get(weight)
    if cached is None or cached[0] != key:
        reference = _reference(op, settings, x.params, weight, bias, output)
        inputs = (Input("x", x.dtype.value, shape),)
        reference.meta["interface"] = Interface(inputs, (), Signature.positional(["x"], 1))
        cached = _ENGINES[weight] = key, create_engine(lower(reference), x.device, exact=True)
    return run(cached[1], [x.data])


def _reference(
    op: Any,
    settings: tuple[Any, ...],
    x: QParams,
    weight: QTensor,
    bias: np.ndarray | None,
    output: QParams | None,
) -> GraphModule:
    holder, graph = nn.Module(), Graph()

    def constant(name: str, array: np.ndarray) -> Node:
        holder.register_buffer(name, torch.tensor(np.ascontiguousarray(array)))
        return graph.get_attr(name)

    def dequantized(integers: Node, params: QParams) -> Node:
        if params.axis is None:
            arguments: Any = (integers, *ops.per_tensor_arguments(params)[:2])
            return graph.call_function(ops.dequantize_per_tensor, arguments)
        vectors = constant("scales", params.scale), constant("zero_points", params.zero_point)
        return graph.call_function(ops.dequantize_per_channel, (integers, *vectors, params.axis))

    operands = (
        dequantized(graph.placeholder("x"), x),
        dequantized(constant("weight", weight.integers), weight.params),
        None if bias is None else constant("bias", bias),
    )
    result = graph.call_function(op, (*operands, *settings))
    if output is not None:
        arguments = (result, *ops.per_tensor_arguments(output))
        result = graph.call_function(ops.quantize_per_tensor, arguments)
    graph.output((result,))
    return GraphModule(holder, graph)
