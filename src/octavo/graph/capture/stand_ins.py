"""What a model calls while it is traced, in place of functions that would fix a free size.

PyTorch unrolls recurrent layers over time. They are traced as ops that know only their output
shapes, and get their ATen names back in the finished graph.
"""

import builtins
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_OPTIONS = (
    "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, "
    "bool bidirectional, bool batch_first"
)


def _output_shapes(x: Tensor, state: Tensor | list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    bidirectional, batch_first = options[-2:]
    for each in states:
        torch._check(each.shape[1] == x.shape[0 if batch_first else 1])
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty(*x.shape[:2], width), *(each.new_empty(each.shape) for each in states)


def _define_stand_in(name: str) -> Any:
    state, results = ("Tensor[]", 3) if name == "lstm" else ("Tensor", 2)
    schema = f"(Tensor input, {state} hx, {_OPTIONS}) -> ({', '.join(['Tensor'] * results)})"
    torch.library.define(f"octavo_capture::{name}", schema)
    torch.library.register_fake(f"octavo_capture::{name}", _output_shapes)
    return getattr(torch.ops.octavo_capture, name).default


_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_STAND_INS = {getattr(torch, name): _define_stand_in(name) for name in _NAMES}
ATEN_OPS = {_STAND_INS[getattr(torch, x)]: getattr(torch.ops.aten, x).input for x in _NAMES}


@contextmanager
def stand_ins() -> Iterator[None]:
    """`len` and `math.sqrt` would turn a free size into a plain number."""
    plain_len, plain_sqrt = builtins.len, math.sqrt

    def length(value: Any, /) -> Any:
        is_tensor = issubclass(type(value), Tensor)
        return value.size(0) if is_tensor and value.dim() else plain_len(value)

    def sqrt(value: Any, /) -> Any:
        return value**0.5 if isinstance(value, torch.SymInt | torch.SymFloat) else plain_sqrt(value)

    with patch.object(builtins, "len", length), patch.object(math, "sqrt", sqrt), _Layers():
        yield


class _Layers(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # The overload for packed sequences has its list of weights one place later.
        if func in _STAND_INS and not kwargs and isinstance(args[3], bool):
            return _STAND_INS[func](*args)
        # PyTorch would fold the batch into the channels of a batch norm.
        if func is functional.instance_norm and kwargs["running_mean"] is None:
            affine = kwargs["weight"], kwargs["bias"]
            return torch.group_norm(args[0], int(args[0].shape[1]), *affine, kwargs["eps"])
        return func(*args, **kwargs)
