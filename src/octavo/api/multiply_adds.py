"""Count the multiply-adds of whatever PyTorch runs in this thread."""

from typing import Any

import torch
from torch import Tensor

from octavo.graph.capture.scopes import LocalDispatchMode


class MultiplyAdds(LocalDispatchMode):
    """`torch.utils.flop_counter` misses the CPU's attention and LSTM, and hooks all threads."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # Only then do `linear` and the like arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        result = func(*args, **kwargs or {})
        self.total += _count(func.overloadpacket.__name__.strip("_"), args, result)
        return result


def _count(name: str, args: Any, result: Any) -> int:
    match name:
        case "mm" | "bmm" | "mv" | "dot" | "vdot" | "int_mm":
            return _product(*args[:2])
        case "addmm" | "baddbmm" | "addbmm" | "addmv":
            return _product(*args[1:3])
        case "convolution":
            x, weight, is_transposed = args[0], args[1], args[6]
            return (x if is_transposed else result).numel() * weight.shape[1:].numel()
        case "scaled_dot_product_flash_attention_for_cpu":
            query, key = args[:2]
            return (query.numel() + result[0].numel()) * key.shape[-2]
        case "mkldnn_rnn_layer":
            return _rows(args[0]) * (args[1].numel() + args[2].numel())
        case "trilinear":
            return _rows(args[0]) * args[1].numel()
        case "euclidean_dist":
            return result.numel() * args[0].shape[-1]
    return 0


def _product(left: Tensor, right: Tensor) -> int:
    return left.numel() * (right.shape[-1] if right.ndim > 1 else 1)


def _rows(x: Tensor) -> int:
    return x.shape[:-1].numel()
