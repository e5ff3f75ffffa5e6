"""What a model calls while it is traced, in place of functions that would fix a free size.

Some are spelled with other ops. Others, such as the recurrent layers that PyTorch would unroll, are
traced as ops that know only their output shapes, and get their ATen names back in the graph.
"""

import builtins
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from octavo.graph.capture.windows import for_each_axis, max_pool1d_at_any_length

aten = torch.ops.aten

ATEN_OPS: dict[Any, Any] = {}
"""The real op for each op that knows only shapes."""


@contextmanager
def stand_ins(watch: Callable[[Any], None]) -> Iterator[None]:
    """`watch` sees the result of each torch function."""
    plain_len, plain_sqrt = builtins.len, math.sqrt

    def length(value: Any, /) -> Any:
        is_tensor = issubclass(type(value), Tensor)
        return value.size(0) if is_tensor and value.dim() else plain_len(value)

    def sqrt(value: Any, /) -> Any:
        return value**0.5 if isinstance(value, SymInt | torch.SymFloat) else plain_sqrt(value)

    with patch.object(builtins, "len", length), patch.object(math, "sqrt", sqrt), _Mode(watch):
        yield


class _Mode(TorchFunctionMode):
    def __init__(self, watch: Callable[[Any], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _STAND_INS[func](*args, **kwargs) if func in _STAND_INS else None
        if result is None:  # A stand-in declines the cases that need none.
            result = func(*args, **kwargs)
        self.watch(result)
        return result


def _shape_only(op: Any, shapes: Callable[..., Any]) -> Any:
    name = op.overloadpacket.__name__
    schema = str(op._schema)
    torch.library.define(f"octavo_capture::{name}", schema[schema.index("(") :])
    torch.library.register_fake(f"octavo_capture::{name}", shapes)
    stand_in = getattr(torch.ops.octavo_capture, name).default
    ATEN_OPS[stand_in] = op
    return stand_in


def _recurrent_shapes(x: Tensor, state: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    bidirectional, batch_first = options[-2:]
    for each in states:
        torch._check(each.shape[1] == x.shape[0 if batch_first else 1])
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty(*x.shape[:2], width), *(each.new_empty(each.shape) for each in states)


def _recurrent(op: Any, *args: Any, **kwargs: Any) -> Any:
    # The overload for packed sequences has its list of weights one place later.
    return op(*args) if not kwargs and isinstance(args[3], bool) else None


_MAX_POOL1D = _shape_only(aten.max_pool1d.default, max_pool1d_at_any_length)


def _max_pool(
    count: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    is_dense = for_each_axis(dilation, count) == [1] * count
    if is_dense and (axes := _whole_axes(count, input, kernel_size, stride, padding)):
        return input.amax(axes, keepdim=True)
    if count == 1:
        window = (
            for_each_axis(x, 1) for x in (kernel_size, stride or kernel_size, padding, dilation)
        )
        return _MAX_POOL1D(input, *window, ceil_mode)
    return None


def _average_pool(
    count: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    axes = _whole_axes(count, input, kernel_size, stride, padding)
    return input.mean(axes, keepdim=True) if axes and not divisor_override else None


def _whole_axes(count: int, x: Tensor, kernel: Any, stride: Any, padding: Any) -> list[int]:
    """The pooled axes, if the window is as large as a free size and so pools them whole."""
    kernel = for_each_axis(kernel, count)
    if (
        not any(isinstance(size, SymInt) for size in kernel)
        or for_each_axis(padding, count) != [0] * count
    ):
        return []
    strides = kernel if stride is None else for_each_axis(stride, count)
    axes = []
    for axis, size, step in zip(range(-count, 0), kernel, strides or kernel, strict=True):
        if statically_known_true(size == x.shape[axis]):
            axes.append(axis)
        elif not (statically_known_true(size == 1) and statically_known_true(step == 1)):
            return []
    return axes


def _adaptive_max_pool(count: int, input: Tensor, output_size: Any, **_: Any) -> Tensor | None:
    is_global = for_each_axis(output_size, count) == [1] * count
    return input.amax(list(range(-count, 0)), keepdim=True) if is_global else None


def _adaptive_average_pool1d(input: Tensor, output_size: Any) -> Tensor | None:
    (size,) = for_each_axis(output_size, 1)
    if not isinstance(size, SymInt):
        return None
    return aten.adaptive_avg_pool2d(input.unsqueeze(-2), [1, size]).squeeze(-2)


def _interpolate(x: Tensor, *, size: Any, scale_factor: Any, mode: str, **_: Any) -> Tensor | None:
    if mode != "area" or x.ndim != 3:
        return None
    if size is None:
        size = torch.sym_int(x.shape[2] * for_each_axis(scale_factor, 1)[0])
    return _adaptive_average_pool1d(x, size)


def _transposed_convolution(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    """`output_size` makes the output's padding a formula. Pad by the most, and cut off the rest."""
    wanted = for_each_axis(output_padding, count)
    if not any(isinstance(extra, SymInt) for extra in wanted):
        return None
    limits = map(max, for_each_axis(stride, count), for_each_axis(dilation, count))
    used = [
        limit - 1 if isinstance(extra, SymInt) and not extra.node.expr.is_number else int(extra)
        for extra, limit in zip(wanted, limits, strict=True)
    ]
    convolve = getattr(torch, f"conv_transpose{count}d")
    result = convolve(input, weight, bias, stride, padding, used, groups, dilation)
    for axis, extra, most in zip(range(-count, 0), wanted, used, strict=True):
        if not 0 <= extra <= most:  # Capture keeps this test as a condition on the sizes.
            raise ValueError("the output size does not suit the input")
        if not statically_known_true(extra == most):
            result = result.narrow(axis, 0, result.shape[axis] - most + extra)
    return result


def _instance_norm(
    x: Tensor, *, running_mean: Any, weight: Any, bias: Any, eps: float, **_: Any
) -> Tensor | None:
    """PyTorch would fold the batch into the channels of a batch norm."""
    if running_mean is not None:
        return None
    return torch.group_norm(x, int(x.shape[1]), weight, bias, eps)


def _dropout(x: Tensor, *, training: bool, **_: Any) -> Tensor | None:
    """Export would make a copy, and so lose a later write to the result."""
    return None if training else x


_STAND_INS: dict[Any, Callable[..., Any]] = {
    functional.adaptive_avg_pool1d: _adaptive_average_pool1d,
    functional.dropout: _dropout,
    functional.instance_norm: _instance_norm,
    functional.interpolate: _interpolate,
}
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _op = _shape_only(getattr(aten, _name).input, _recurrent_shapes)
    _STAND_INS[getattr(torch, _name)] = partial(_recurrent, _op)
for _count in (1, 2, 3):
    _STAND_INS |= {
        getattr(torch, f"max_pool{_count}d"): partial(_max_pool, _count),
        getattr(torch, f"conv_transpose{_count}d"): partial(_transposed_convolution, _count),
        getattr(functional, f"max_pool{_count}d"): partial(_max_pool, _count),
        getattr(functional, f"avg_pool{_count}d"): partial(_average_pool, _count),
        getattr(functional, f"adaptive_max_pool{_count}d"): partial(_adaptive_max_pool, _count),
    }
