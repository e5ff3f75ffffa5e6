"""The settings of pooling windows, in the forms that PyTorch takes."""

from typing import Any

import torch
from torch import Tensor


def for_each_axis(setting: Any, count: int) -> list[Any]:
    """One number stands for every axis."""
    values = list(setting) if isinstance(setting, tuple | list) else [setting]
    return values * count if len(values) == 1 else values


def max_pool1d_at_any_length(
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    """Tracing the op itself would fix the length."""
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return torch.ops.aten.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)
