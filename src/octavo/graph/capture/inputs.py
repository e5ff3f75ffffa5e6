"""Check the tensors that are given to a captured graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.errors import OctavoError
from octavo.graph.capture.values import as_tensor, dtype_name
from octavo.graph.capture.widen import widen
from octavo.program.input_sizes import read_sizes
from octavo.program.interface import Interface


def flat_inputs(
    interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Tensor]:
    """The tensors of a call as the graph takes them: on the CPU, with floats in float32."""
    leaves = interface.signature.bind(args, kwargs)
    tensors = [graph_input(interface, index, leaf) for index, leaf in enumerate(leaves)]
    read_sizes(interface, [tensor.shape for tensor in tensors])
    return tensors


def graph_input(interface: Interface, index: int, value: Any, device: Any = "cpu") -> Tensor:
    """An input may have the float model's dtype, or the graph's. Float32 may stand for float64."""
    expected, own_dtypes = interface.inputs[index], interface.signature.input_dtypes
    if not isinstance(tensor := as_tensor(value), Tensor):
        raise OctavoError(f"{expected.name} must be a tensor, but it is a {type(value).__name__}.")
    wanted = own_dtypes[index] if own_dtypes else expected.dtype
    if (tensor.dtype, expected.dtype) == (torch.float32, "float64"):
        tensor = tensor.double()
    if (given := dtype_name(tensor.dtype)) not in (wanted, expected.dtype):
        raise OctavoError(
            f"{expected.name} has dtype {given}, but the model takes {wanted}. Convert it first."
        )
    return widen(tensor.to(device))
