"""Functions for which ONNX Runtime has no float64 kernel, spelled with those that it has."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.interop.onnx.mends.table import mends


def _erf(x: Tensor) -> Tensor:
    """It has only float32's digits."""
    return x.float().erf().double()


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    return x * (1 + _erf(x * math.sqrt(0.5))) / 2


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * x.where(x > 0, alpha * ((x * input_scale).exp() - 1))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.where(x * beta > threshold, (1 + (x * beta).exp()).log() / beta)


def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return x.where(x > 0, x * slope)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) / 6


_SPELLINGS: dict[str, Callable[..., Tensor]] = {
    "erf": _erf,
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).tanh(),
    "leaky_relu": _leaky_relu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "sinh": lambda x: x.tanh() * (x.exp() + (-x).exp()) / 2,
}


@mends(" ".join(f"{name}.default" for name in _SPELLINGS))
def spelled(op: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    function = _SPELLINGS[op.overloadpacket.__name__] if x.dtype is torch.float64 else op
    return function(x, *args, **options)
