"""What the rewritten graph calls. These functions are traced by torch.onnx, and never run."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.graph.ops import peak_scales


def emit(
    op: str, inputs: Sequence[Tensor], dtype: torch.dtype, mark: Any = None, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(
        op, inputs, attributes, dtype=dtype, shape=inputs[0].shape, metadata_props=mark
    )


def round_trip(
    x: Tensor, scale: Tensor, zero_point: Tensor, *limits: Tensor, mark: Any = None
) -> Tensor:
    q = emit("QuantizeLinear", (x, scale, zero_point), zero_point.dtype, mark)
    if limits:
        q = emit("Clip", (q, *limits), q.dtype)
    return emit("DequantizeLinear", (q, scale, zero_point), torch.float32)


def dequantize(integers: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return emit("DequantizeLinear", (integers, scales, zero_points), torch.float32, axis=axis)


def folded(integers: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
    """A weight for a float kernel. Runtimes compute this once, but DequantizeLinear every call."""
    values = integers.float()
    return (values if zero_points is None else values - zero_points) * scales


def looked_up(integers: Tensor, scales: Tensor, zero_points: Tensor | None, ids: Tensor) -> Tensor:
    """An embedding that dequantizes only the rows that it reads."""

    def rows(table: Any) -> Any:
        is_shared = table is None or table.ndim < 2 or len(table) == 1
        return table if is_shared else F.embedding(ids, table)

    return folded(rows(integers), rows(scales), rows(zero_points))


def scaled_rows(x: Tensor, quant_max: int) -> tuple[Tensor, Tensor]:
    """Rows that fill the integers up to `quant_max`, and their scales."""
    scales = peak_scales(x, quant_max)
    return x / scales, scales


def product(rows: Tensor, matrix: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    result = rows @ matrix
    result = result if scales is None else result * scales
    return result if bias is None else result + bias


def repeated(x: Tensor, times: int, axis: int, groups: int) -> Tensor:
    """The channels of each group, several times over."""
    if groups == 1:
        return torch.cat([x] * times, axis)
    return torch.cat([x.unflatten(1, (groups, -1))] * times, 2).flatten(1, 2)


def strided(x: Tensor, steps: Sequence[int]) -> Tensor:
    return x[tuple(slice(None, None, step) for step in (1, 1, *steps))]
