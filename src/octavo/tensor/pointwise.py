"""Arithmetic between quantized tensors.

Each result has the bits of dequantizing both operands, computing in float32 and quantizing to
`scale` and `zero_point`, in the first operand's dtype. Operands broadcast.
"""

import numpy as np

from octavo.errors import OctavoError
from octavo.tensor.kernels import run_binary
from octavo.tensor.placement import require_one_place
from octavo.tensor.qparams import per_tensor_qparams
from octavo.tensor.qtensor import QTensor


def add(a: QTensor, b: QTensor, scale: float, zero_point: int) -> QTensor:
    """`a + b`, quantized to `scale` and `zero_point`."""
    return _binary("add", a, b, scale, zero_point)


def sub(a: QTensor, b: QTensor, scale: float, zero_point: int) -> QTensor:
    """`a - b`, quantized to `scale` and `zero_point`."""
    return _binary("sub", a, b, scale, zero_point)


def mul(a: QTensor, b: QTensor, scale: float, zero_point: int) -> QTensor:
    """`a * b`, quantized to `scale` and `zero_point`."""
    return _binary("mul", a, b, scale, zero_point)


def div(a: QTensor, b: QTensor, scale: float, zero_point: int) -> QTensor:
    """`a / b`, quantized. Dividing by zero saturates, and 0 / 0 gives the zero point."""
    return _binary("truediv", a, b, scale, zero_point)


def require_per_tensor(value: object, name: str) -> None:
    if not isinstance(value, QTensor) or value.is_per_channel:
        kind = "quantized per channel" if isinstance(value, QTensor) else type(value).__name__
        raise OctavoError(f"{name} is {kind}, but must come from octavo.quantize_per_tensor.")


def _binary(op: str, a: QTensor, b: QTensor, scale: float, zero_point: int) -> QTensor:
    require_per_tensor(a, "a")
    require_per_tensor(b, "b")
    require_one_place({"a": a.device, "b": b.device})
    params = per_tensor_qparams(scale, zero_point, a.dtype)
    try:
        np.broadcast_shapes(a.shape, b.shape)
    except ValueError as error:
        raise OctavoError(f"The shapes {a.shape} and {b.shape} do not broadcast.") from error
    integers = run_binary(op, a.data, b.data, (a.params, b.params, params), a.device)
    return QTensor(integers, params, a.as_torch, a.device)
