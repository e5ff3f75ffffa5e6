"""Scaled dot-product attention."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.interop.onnx.mends.table import mends


@mends("scaled_dot_product_attention.default")
def attention(
    op: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *rest: Any,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    if scale is not None and scale < 0:  # torch.onnx takes its root.
        query, scale = -query, -scale
    operands, mask = [query, key, value], attn_mask
    rank = max(x.ndim for x in operands)
    # torch.onnx takes four axes only.
    if rank > 4:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in operands))
        operands = [_merged(x, batch) for x in operands]
        mask = mask if mask is None else _merged(mask, batch)
    else:
        operands = [x[(None,) * (4 - x.ndim)] for x in operands]
    result = op(*operands, mask, *rest, scale=scale, **options)
    if mask is not None:  # A query with no key gets zeros. ONNX gives it a mean, or NaN.
        seen = mask if mask.dtype is torch.bool else mask != -math.inf
        result = torch.where(seen.any(-1, keepdim=True), result, 0.0)
    return result.unflatten(0, batch) if rank > 4 else result[(0,) * (4 - rank)]


def _merged(x: Tensor, batch: Any) -> Tensor:
    x = x[(None,) * max(0, 3 - x.ndim)]
    return x.expand(*batch, -1, -1, -1).flatten(0, -4)
