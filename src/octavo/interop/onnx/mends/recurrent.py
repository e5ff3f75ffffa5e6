"""LSTM, GRU and plain RNN. torch.onnx would unroll some, and fix the example's sizes in others."""

from typing import Any

import torch
from torch import Tensor

from octavo.interop.onnx.mends.table import mends

# ONNX's op, its order of PyTorch's gates, and its attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


@mends("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def recurrent(op: Any, x: Tensor, state: Any, parameters: list[Tensor], *options: Any) -> Any:
    has_biases, layers, _, _, bidirectional, batch_first = options
    directions, each = 1 + bidirectional, 2 + 2 * has_biases
    if len(parameters) != layers * directions * each:  # ONNX has no projections.
        return op(x, state, parameters, *options)
    states = [state] if isinstance(state, Tensor) else state
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for first in range(0, layers * directions, directions):
        own = parameters[first * each : (first + directions) * each]
        initial = [stacked[first : first + directions] for stacked in states]
        history, *final = _layer(op, x, initial, [own[kind::each] for kind in range(each)])
        x = history.transpose(1, 2).flatten(2)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _layer(op: Any, x: Tensor, initial: list[Tensor], parameters: list[list[Tensor]]) -> Any:
    """`parameters` has the two weights and any two biases, each for every direction."""
    name, order, attributes = _CELLS[op.overloadpacket.__name__]

    def reordered(parameter: Tensor) -> Tensor:
        gates = parameter.chunk(len(order))
        return torch.cat([gates[index] for index in order])

    fed, own, *biases = (torch.stack([*map(reordered, kind)]) for kind in parameters)
    directions, width = own.shape[0], own.shape[-1]
    attributes = {
        key: x * directions if isinstance(x, list) else x for key, x in attributes.items()
    }
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    shape = [directions, x.shape[1], width]
    return torch.onnx.ops.symbolic_multi_out(
        name,
        (x, fed, own, torch.cat(biases, 1) if biases else None, None, *initial),
        attributes | {"hidden_size": width},
        dtypes=[x.dtype] * (1 + len(initial)),
        shapes=[[x.shape[0], *shape], *[shape] * len(initial)],
    )
