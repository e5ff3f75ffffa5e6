"""LSTM, GRU and plain RNN. The inputs of all times are projected at once, ahead of the loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules import layout
from octavo.lowering.rules.products import linear
from octavo.lowering.values import Lazy
from octavo.program.expr import Expr, fma, maximum, total
from octavo.program.functions import sigmoid, tanh
from octavo.program.steps import Recurrence, Store

# From the input's gates, the hidden state's gates and the old states, to the new states.
Cell: TypeAlias = Callable[[list[Expr], list[Expr], list[Expr]], list[Expr]]


def _lstm(fed: list[Expr], own: list[Expr], states: list[Expr]) -> list[Expr]:
    admit, forget, fresh, emit = (a + b for a, b in zip(fed, own, strict=True))
    memory = fma(sigmoid(forget), states[1], sigmoid(admit) * tanh(fresh))
    return [sigmoid(emit) * tanh(memory), memory]


def _gru(fed: list[Expr], own: list[Expr], states: list[Expr]) -> list[Expr]:
    fresh = tanh(fma(sigmoid(fed[0] + own[0]), own[2], fed[2]))
    return [fma(sigmoid(fed[1] + own[1]), states[0] - fresh, fresh)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda fed, own, _: [tanh(fed[0] + own[0])],
    "rnn_relu": lambda fed, own, _: [maximum(0.0, fed[0] + own[0])],
}


def recur(
    c: Context, cell: str, fed: Any, initial: Sequence[Any], weight: Any, bias: Any, backwards: bool
) -> list[Lazy]:
    """Each state at each time, given the projected inputs `fed`, [time, batch, gates * H]."""
    if not isinstance(weight, np.ndarray):
        raise c.unsupported("its recurrent weight depends on the input")
    width, fed = weight.shape[1], c.settled(fed)
    shape, starts = (*fed.shape[:2], width), range(0, len(weight), width)
    inputs = [c.narrow(fed, 2, start, width).expr for start in starts]
    own = [total("float32", number) for number in range(len(starts))]
    if bias is not None:
        offsets = (c.expand(c.narrow(bias, 0, start, width), shape).expr for start in starts)
        own = [gate + offset for gate, offset in zip(own, offsets, strict=True)]
    old = [total("float32", len(starts) + number) for number in range(len(initial))]
    stores = [Store(c.temporary("float32", shape), x) for x in _CELLS[cell](inputs, own, old)]
    views = tuple(c.store(c.expand(state, shape[1:])) for state in initial)
    c.steps.append(
        Recurrence(c.name, views, str(c.constant(weight).buffer), tuple(stores), backwards)
    )
    return [Lazy.of(store.view) for store in stores]


def _layers(
    cell: str,
    c: Context,
    x: Any,
    state: Any,
    parameters: Sequence[Any],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Lazy, ...]:
    states, directions, each = (
        state if cell == "lstm" else [state],
        1 + bidirectional,
        2 + 2 * has_biases,
    )
    if len(parameters) != layers * directions * each or (train and dropout):
        raise c.unsupported("there is no step for a recurrent layer with projections or dropout")
    x = c.permute(x, (1, 0, 2)) if batch_first else x
    finals = []
    for layer in range(layers):
        x, outputs = c.settled(x), []
        for direction in range(directions):
            number = layer * directions + direction
            first, second, *biases = parameters[number * each : (number + 1) * each]
            fed_bias, own_bias = biases or (None, None)
            initial = [layout.select(c, stacked, 0, number) for stacked in states]
            history = recur(
                c, cell, linear(c, x, first, fed_bias), initial, second, own_bias, direction == 1
            )
            finals.append([c.narrow(h, 0, 0 if direction else x.shape[0] - 1, 1) for h in history])
            outputs.append(history[0])
        x = layout.cat(c, outputs, 2) if bidirectional else outputs[0]
    x = c.permute(x, (1, 0, 2)) if batch_first else x
    return x, *(layout.cat(c, parts) for parts in zip(*finals, strict=True))


for _cell in _CELLS:
    lowers(getattr(torch.ops.aten, _cell).input)(functools.partial(_layers, _cell))
