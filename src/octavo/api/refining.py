"""Refining each graph of a staged model, and choosing the calls that the result is measured on."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from octavo.accuracy.policy import LARGE_WEIGHTS, Goal
from octavo.accuracy.refine import refine_graph
from octavo.accuracy.running import Inputs
from octavo.accuracy.samples import HELD_OUT_EVERY, digest
from octavo.api.assembly import Assembly
from octavo.api.batches import MEMORY_LIMIT
from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.calls import Call
from octavo.graph.capture.samples import Sample, Samples, output_tensors
from octavo.graph.capture.subject import copy_module, private_copy, run_float, without_cache
from octavo.graph.capture.values import own_copy

_MOST_MEASURED = 8  # Calls of a model in parts: that many held out, and as many others.
_MORE_IF_SMALL = 16


def refine_staged(
    prepared: CapturedGraph | Assembly, calls: Sequence[Call], goal: Goal, model: nn.Module | None
) -> CapturedGraph | Assembly:
    """The result keeps the samples that `convert` is to measure it on."""
    samples: list[Sample] = []
    refined: CapturedGraph | Assembly
    if isinstance(prepared, CapturedGraph):
        refined = _refine(prepared, calls, goal, model and _scratch_copy(model), samples)
    elif prepared.is_whole:
        own, model = _calls_by_graph(prepared, calls, ()), _scratch_copy(prepared.layout.model)
        refined = prepared.map(lambda x: _refine(x, own[x], goal, model, samples))
    else:
        held_out, others = _share_out(calls)
        own = _calls_by_graph(prepared, calls, held_out)
        refined = prepared.map(lambda x: _refine(x, own[x], goal, None, []))
        # In their own order and from the first state, as the model may keep one.
        model = _scratch_copy(prepared.layout.model)
        is_small = sum(x.numel() for x in model.parameters()) < LARGE_WEIGHTS
        most = _MOST_MEASURED * (_MORE_IF_SMALL if is_small else 1)
        samples = [
            Sample(calls[number], _float_outputs(model, calls[number]), number in held_out)
            for number in sorted(held_out[:most] + others[:most])
        ]
    if "samples" in prepared.meta:
        refined.meta["samples"] = Samples.closed(samples)
    return refined


def _refine(
    graph: CapturedGraph,
    calls: Sequence[Call],
    goal: Goal,
    model: nn.Module | None,
    samples: list[Sample],
) -> Any:
    """Appends to `samples` those that the guard has checked."""
    if not calls:
        return copy.deepcopy(graph)
    as_call = partial(_as_call, graph, calls[0].copy())
    truth = None if model is None else lambda piece: _float_outputs(model, as_call(piece))
    batches = [graph.flatten(call.args, call.kwargs) for call in calls]
    refined, checks, axes = refine_graph(graph, batches, goal, truth)
    for inputs, expected, is_held_out in checks:
        samples.append(Sample(as_call(inputs), expected[: len(axes)], is_held_out, axes))
    return refined


def _as_call(graph: CapturedGraph, template: Call, inputs: Inputs) -> Call:
    """`template` with these tensors, in the model's own dtypes."""
    leaves = graph.interface.signature.bind(template.args, template.kwargs)
    places = {id(leaf): x.to(leaf.dtype) for leaf, x in zip(leaves, inputs, strict=True)}
    return template.map(lambda leaf: places.get(id(leaf), leaf))


def _scratch_copy(model: nn.Module) -> nn.Module:
    if all(parameter.is_cpu for parameter in model.parameters()):
        return copy_module(model, share_parameters=True).eval()
    return private_copy(model)


def _float_outputs(model: nn.Module, call: Call) -> list[Tensor]:
    result = run_float(model, call)
    if (uncached := without_cache(model, call, result)) is not call:
        result = run_float(model, uncached)
    return [*map(own_copy, output_tensors(result))]


def _share_out(calls: Sequence[Call]) -> tuple[list[int], list[int]]:
    """The numbers of the distinct calls that are held out, and of the others."""
    marks = {digest(call.tensors()): number for number, call in reversed([*enumerate(calls)])}
    numbers = [marks[mark] for mark in sorted(marks)]
    held_out = numbers[::HELD_OUT_EVERY] if len(numbers) > 1 else []
    return held_out, [number for number in numbers if number not in held_out]


def _calls_by_graph(
    assembly: Assembly, calls: Sequence[Call], held_out: Sequence[int]
) -> dict[nn.Module, list[Call]]:
    """What each graph is given while the model runs those of `calls` that are not held out.

    A graph that only held-out calls reach gets those.
    """
    given: dict[tuple[nn.Module, bool], list[Call]] = defaultdict(list)
    graphs, marks = list(assembly.variants()), {digest(calls[x].tensors()) for x in held_out}
    room = dict.fromkeys(graphs, MEMORY_LIMIT // (1 if assembly.is_whole else len(graphs)))

    def keep(graph: Any, call: Call) -> Any:
        if room[graph] > 0 and not (is_held_out and given[graph, False]):
            given[graph, is_held_out].append(call.copy())
            room[graph] -= call.nbytes() * (not is_held_out)
        return graph(*call.args, **call.kwargs)

    watched = assembly.watched(keep)
    for call in calls:
        is_held_out = bool(marks) and digest(call.tensors()) in marks
        watched(*call.args, **call.kwargs)
    return {graph: given[graph, False] or given[graph, True] for graph in graphs}
