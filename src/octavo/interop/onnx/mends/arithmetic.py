"""Pointwise ops."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from octavo.graph.nodes import aten
from octavo.interop.onnx.mends.table import mends
from octavo.interop.onnx.mends.wide_floats import arctangent, as_dtype, with_exact_numbers
from octavo.interop.onnx.operators import emit


def _promoted(a: Any, b: Any) -> list[Tensor]:
    return [as_dtype(x, torch.result_type(a, b)) for x in (a, b)]


def whole_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Of integers, towards zero. torch.onnx would go through float32."""
    x, y = torch.broadcast_tensors(a.long(), b.long())
    return emit("Div", (x, y), torch.int64).to(a.dtype)


@mends("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(_: Any, a: Any, b: Any) -> Tensor:
    a, b = _promoted(a, b)
    if not a.is_floating_point():
        return a % b
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@mends("div.Tensor_mode div.Scalar_mode")
def divide(op: Any, a: Any, b: Any, *, rounding_mode: str | None) -> Tensor:
    is_float = torch.result_type(a, b).is_floating_point
    if rounding_mode is None or (is_float and rounding_mode == "trunc"):
        return with_exact_numbers(op, a, b, rounding_mode=rounding_mode)
    a, b = _promoted(a, b)
    if is_float:
        quotient = (a - remainder(None, a, b)) / b
        return torch.where(quotient.isnan(), (a / b).floor(), quotient.round())
    if rounding_mode == "trunc":
        return whole_quotient(a, b)
    return whole_quotient(a.long() - a.long() % b.long(), b).to(a.dtype)


@mends("floor.default ceil.default round.default trunc.default")
def to_whole(op: Any, x: Tensor) -> Tensor:
    return op(x) if x.is_floating_point() else x.clone()


@mends("neg.default")
def negate(op: Any, x: Tensor) -> Tensor:
    return op(x.int()).to(x.dtype) if x.dtype is torch.uint8 else op(x)


@mends("add.Tensor")
def add(op: Any, a: Any, b: Any, **options: Any) -> Tensor:
    if all(getattr(x, "dtype", None) is torch.bool for x in (a, b)):
        return a | b
    return with_exact_numbers(op, a, b, **options)


@mends("where.self")
def where(op: Any, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if torch.result_type(a, b) is torch.bool:
        return (condition & a) | (~condition & b)
    return op(condition, a, b)


@mends("sign.default")
def sign(op: Any, x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else op(x)


@mends("atan2.default")
def angle(_: Any, y: Tensor, x: Tensor) -> Tensor:
    y, x = (each if each.is_floating_point() else each.float() for each in _promoted(y, x))
    below, left = ((each < 0) | (1 / each < 0) for each in (y, x))  # The sign of a zero counts.
    slope = arctangent(torch.where(y == 0, y, y / x))
    half_turn = as_dtype(math.pi, slope.dtype)
    return torch.where(left, torch.where(below, slope - half_turn, slope + half_turn), slope)


@mends("expm1.default log1p.default")
def near_zero(op: Any, x: Tensor) -> Tensor:
    """ONNX has only exp(x) - 1 and log(1 + x), which lose a small x. A series keeps it."""
    if not x.is_floating_point():
        return op(x)
    a, b, c = (2, 6, 24) if op is aten.expm1.default else (-2, 3, -4)
    series = x * (1 + x * (1 / a + x * (1 / b + x / c)))
    return torch.where(x.abs() < torch.finfo(x.dtype).eps ** 0.2, series, op(x))


def _is_gate(node: Node) -> dict[str, bool]:
    return {"is_gate": all(user.target is aten.mul.Tensor for user in node.users)}


@mends("sigmoid.default", _is_gate)
def sigmoid(op: Any, x: Tensor, is_gate: bool) -> Tensor:
    """ONNX Runtime's gives 0 for any probability under about 1e-7. A gate can bear that."""
    return op(x) if is_gate or not x.is_floating_point() else 1 / (1 + (-x).exp())


@mends("arange.start_step")
def steps(op: Any, start: Any, end: Any, step: Any = 1, **options: Any) -> Tensor:
    """PyTorch counts the steps in float64."""
    if not any(isinstance(x, float | torch.SymFloat) for x in (start, end, step)):
        return op(start, end, step, **options)
    first, last, size = (as_dtype(x, torch.float64) for x in (start, end, step))
    count = op(start, end, step).shape[0]
    values = torch.onnx.ops.symbolic(
        "Range", (first, last, size), dtype=torch.float64, shape=[count]
    )
    return values.to(options.get("dtype") or torch.float32)


def floor_of_sizes(a: Any, b: Any) -> Any:
    """For torch.onnx's table, which rounds a negative quotient of sizes towards zero."""
    from onnxscript import opset20 as op

    return op.Div(op.Sub(a, op.Mod(a, b)), b)
