"""Turn samples into the batches that a model's `forward` takes."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from octavo.errors import OctavoError
from octavo.graph.capture.calls import Forward
from octavo.graph.capture.subject import as_module
from octavo.interop.calibration.columns import find_columns
from octavo.interop.calibration.encoders import Encoder
from octavo.interop.models.source import ModelSource

BATCH_SIZE = 8
Batch = dict[str, Tensor] | tuple[Tensor, ...]
_UNNAMED = re.compile(r"arr_\d+")  # What numpy.savez calls its positional arguments.


def make_batches(source: ModelSource, encoder: Encoder, count: int) -> Iterator[Batch]:
    """Batches of the `count` samples. A model with a fixed batch size gets only full ones."""
    model, fixed = as_module(source.model), source.fixed_size(0)
    size = fixed or BATCH_SIZE
    if fixed and count < fixed:
        raise OctavoError(
            f"{source.name} takes batches of exactly {fixed} samples, but there are {count}. "
            "Give more samples, or export it with a dynamic batch size."
        )
    floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    float_dtype = next(floats, torch.float32)
    for start in range(0, count - count % (fixed or 1), size):
        arrays = encoder.encode(slice(start, start + size))
        tensors = {name: _to_tensor(array, float_dtype) for name, array in arrays.items()}
        yield _arguments(model, tensors, encoder)


def _to_tensor(array: np.ndarray, float_dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    return tensor.to(float_dtype) if tensor.is_floating_point() else tensor


def _arguments(model: nn.Module, tensors: Mapping[str, Tensor], encoder: Encoder) -> Batch:
    """Match by name. Tensors with other names fill, in order, what `forward` still needs.

    Those that the user chose fill its optional parameters too.
    """
    forward, names = Forward.of(model), list(tensors)
    # Given labels, a hub model would add its loss to the outputs.
    skipped = {"labels"} if hasattr(model, "config") and not encoder.is_chosen else set()
    found = {name: find_columns(names, [name]) for name in forward.named if name not in skipped}
    homes = {names[at[0]]: name for name, at in found.items() if at}
    homes |= {name: name for name in names if name in found}
    named = {homes[name]: tensors[name] for name in names if name in homes}
    others = [name for name in names if name not in homes]
    needed = [name for name, p in forward.named.items() if p.default is p.empty]
    unfilled = [x for x in (forward.named if encoder.is_chosen else needed) if x not in named]
    if named and named.keys() >= set(needed) and not (encoder.is_chosen and others):
        return named
    is_ordered = encoder.is_ordered or len(names) == 1 or all(map(_UNNAMED.fullmatch, others))
    takes_any = forward.rest and not named
    if not is_ordered or (encoder.is_chosen and len(others) > len(unfilled) and not takes_any):
        raise OctavoError(
            f"The arrays are named {', '.join(names)}, but the model takes "
            f"{', '.join(forward.signature.parameters)}. Rename them, or choose those in that "
            "order with --column."
        )
    if takes_any or not (named or (encoder.is_chosen and len(others) > len(needed))):
        return tuple(tensors.values())
    return named | {name: tensors[other] for name, other in zip(unfilled, others, strict=False)}
