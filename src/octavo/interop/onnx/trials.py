"""Made-up inputs on which to try an export, since no model keeps its calibration data."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.graph.nodes import aten, constant
from octavo.interop.onnx.operands import Grid
from octavo.program import dims
from octavo.program.input_sizes import read_sizes
from octavo.program.interface import Input, Interface

_MOST_SAMPLES = 4
_NUMBERS = 256
# These keep the values that they are given.
_LAYOUT_OPS = {aten.view, aten.reshape, aten.permute, aten.unsqueeze, aten.clone, aten._to_copy}


class Trial(NamedTuple):
    """`flags` makes the zeros and ones of an input that may be a mask."""

    sizes: Mapping[str, int]
    flags: Callable[[list[int], torch.Generator], Tensor]
    is_positive: bool = False


def traced_sizes(graph: GraphModule, interface: Interface) -> dict[str, int]:
    """Those of the example. Tracing would fix a size of 1, so those grow where they may."""
    shapes = [node.meta["shape"] for node in graph.graph.find_nodes(op="placeholder")]
    return _changed(interface, read_sizes(interface, shapes), lambda size: [max(size, 2)])


def shape_at(spec: Input, sizes: Mapping[str, int]) -> list[int]:
    return [dims.evaluate(dim, sizes) for dim in spec.shape]


def trials(graph: GraphModule, interface: Interface) -> list[Trial]:
    """At the example's sizes, at others, and with one sample."""
    sizes = traced_sizes(graph, interface)
    firsts = {dims.symbol_name(x.shape[0]) for x in interface.inputs if x.shape}

    def with_samples(sizes: dict[str, int], count: int) -> dict[str, int]:
        return _changed(interface, sizes, lambda _: [count], firsts)

    other = _changed(interface, sizes, lambda n: [n - 1, n - 2, n * 3 // 4, n // 2, n + 1, 2 * n])
    return [
        Trial(with_samples(sizes, _MOST_SAMPLES), _any_flags),
        Trial(with_samples(other, _MOST_SAMPLES - 1), _last_sample_empty),
        Trial(with_samples(sizes, 1), lambda shape, _: torch.ones(shape), is_positive=True),
    ]


def make_inputs(graph: GraphModule, interface: Interface, trial: Trial, seed: int) -> list[Tensor]:
    random, inputs = torch.Generator().manual_seed(seed), []
    for node, spec in zip(graph.graph.find_nodes(op="placeholder"), interface.inputs, strict=True):
        shape, dtype = shape_at(spec, trial.sizes), getattr(torch, spec.dtype)
        if dtype.is_floating_point:
            values = _floats(node, spec, shape, random)
            values = values.abs() if trial.is_positive else values
        elif count := _rows_looked_up(graph, node) or (_NUMBERS if dtype is torch.uint8 else 0):
            values = torch.randint(count, shape, generator=random)
        else:
            values = trial.flags(shape, random)
        inputs.append(values.to(dtype))
    return inputs


def _changed(
    interface: Interface,
    sizes: dict[str, int],
    options: Callable[[int], list[int]],
    only: Any = None,
) -> dict[str, int]:
    """Each size takes the first of its options that the model allows: all at once, or in turn."""
    names = [name for name in sizes if only is None or name in only]
    start = sizes
    for group in (names, *([name] for name in names)):
        for values in zip(*(options(start[name]) for name in group), strict=True):
            tried = sizes | dict(zip(group, values, strict=True))
            if min(values) > 0 and all(x.holds(tried) for x in interface.conditions):
                sizes = tried
                break
    return sizes


def _any_flags(shape: list[int], random: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=random) < 0.75


def _last_sample_empty(shape: list[int], random: torch.Generator) -> Tensor:
    flags = _any_flags(shape, random)
    torch.atleast_1d(flags)[-1] = False
    return flags


def _floats(node: Node, spec: Input, shape: list[int], random: torch.Generator) -> Tensor:
    """Normal, and within the range that calibration saw where the graph shows it."""
    values = torch.randn(shape, generator=random)
    ranges = [grid.ends for user in _readers(node) if (grid := Grid.of(user))]
    low, high = ranges[0] if ranges else (spec.lowest, spec.highest)
    if not math.isfinite(high - low):
        return spec.mean + spec.deviation * values.double()
    return (low + high) / 2 + (high - low) / 8 * values.clamp(-4, 4)


def _rows_looked_up(graph: GraphModule, ids: Node) -> int:
    """The length of the shortest table that an input indexes, or 0."""
    lengths = []
    for user in _readers(ids):
        if user.target is aten.embedding.default:
            table: Any = user.args[0]
            stored = constant(graph, table if table.op == "get_attr" else table.args[0])
            lengths += [] if stored is None else [len(stored)]
    return min(lengths, default=0)


def _readers(node: Node) -> list[Node]:
    found = []
    for user in node.users:
        is_layout = getattr(user.target, "overloadpacket", None) in _LAYOUT_OPS
        found += _readers(user) if is_layout else [user]
    return found
