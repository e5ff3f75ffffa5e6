"""Stand-ins for `linspace` and `logspace` that let a length or an end be free.

PyTorch's own decompositions round otherwise than its kernels, which shows once the values are cast
to indices.
"""

from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from octavo.graph.capture.stand_ins import _STAND_INS, ATEN_OPS

aten = torch.ops.aten

_SCHEMA = "(Tensor start, Tensor end, SymInt steps) -> Tensor"


def _spaced(start: Tensor, end: Tensor, steps: int) -> Tensor:
    """ATen's op would fix a free length, so for ONNX export its kernel is spelled out."""
    if not isinstance(steps, SymInt):
        return torch.linspace(start, end, steps, dtype=start.dtype, device=start.device)
    first, last = (x if x.is_floating_point() else x.double() for x in (start, end))
    step, place = ((last - first) / torch.sym_max(steps - 1, 1)).double(), torch.arange(steps)
    early, late = first.double() + step * place, last.double() + step * (place - steps + 1)
    return early.where(place < torch.sym_max(steps // 2, 1), late).to(start.dtype)


torch.library.define("octavo::linspace", _SCHEMA)
torch.library.impl("octavo::linspace", "CompositeImplicitAutograd", _spaced)
LINSPACE = torch.ops.octavo.linspace.default  # Its ends have the dtype of its result.

torch.library.define("octavo_capture::linspace", _SCHEMA)
torch.library.register_fake("octavo_capture::linspace", lambda start, _, n: start.new_empty(n))
ATEN_OPS[torch.ops.octavo_capture.linspace.default] = LINSPACE


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    ends = (
        x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)
        for x in (start, end)
    )
    return torch.ops.octavo_capture.linspace.default(*ends, steps)


def _logspace(
    start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **_: Any
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    is_fixed = not any(isinstance(x, SymInt | SymFloat | Tensor) for x in (start, end, steps))
    if is_fixed or dtype is torch.float64 or not dtype.is_floating_point:
        exponents = _linspace(start, end, steps, dtype=torch.float64)
    else:  # Dividing last keeps a whole exponent whole, as PyTorch's float64 does.
        exponents = start + aten.arange(steps) * (end - start) / torch.sym_max(steps - 1, 1)
    return torch.pow(base, exponents).to(dtype)


_STAND_INS.update({torch.linspace: _linspace, torch.logspace: _logspace})
