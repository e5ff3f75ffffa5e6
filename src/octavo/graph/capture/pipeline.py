"""The steps of capture, in order."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from octavo.graph.capture import spacing as spacing  # Importing it adds its stand-ins.
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.canonical import canonical_graph
from octavo.graph.capture.errors import NotCapturable, summary
from octavo.graph.capture.export import Trace
from octavo.graph.capture.free_sizes import FreeSizes, settle_sizes
from octavo.graph.capture.module import CapturedGraph
from octavo.graph.capture.narrow import narrow_graph
from octavo.graph.capture.probes import Prober
from octavo.graph.capture.resize import Axis, axes_of, grow_single_axes, resized
from octavo.graph.capture.shapes import record_dims, record_shapes
from octavo.graph.capture.side_effects import run_checking_purity
from octavo.graph.capture.subject import (
    Subject,
    as_module,
    plain_inference,
    private_copy,
    run_float,
    without_cache,
)
from octavo.graph.capture.traits import describe_model
from octavo.graph.capture.values import dtype_name
from octavo.graph.capture.whole_sizes import make_sizes_whole
from octavo.graph.capture.widen import wide_dtype, widen, widen_graph
from octavo.program import dims
from octavo.program.interface import Input, Interface

_NO_CACHE = "The model was captured with use_cache=False, so it returns no past_key_values."


def capture(model: Any, example_batch: Any) -> CapturedGraph:
    """Capture `model` in eval mode as a graph that is called like it.

    Its floats are float32, but for the float64 ones whose extra digits can matter.
    Every input dimension that the model lets vary stays free. The model and the batch are left as
    they are. Raises `NotCapturable` if no single graph computes what the model does.
    """
    model = as_module(model)
    return capture_call(model, Forward.of(model).read(example_batch))


def capture_call(model: nn.Module, call: Call) -> CapturedGraph:
    with plain_inference():
        model, call = private_copy(model), call.copy()
        result = run_float(model, call)
        if (uncached := without_cache(model, call, result)) is not call:
            result = run_float(model, uncached)
        graph = _capture(model, uncached, result, path="")
    if uncached is not call:
        _allow_omitting(graph, "use_cache")
        graph.meta["notes"] += (_NO_CACHE,)
    return graph


def capture_forward(module: nn.Module, call: Call, path: str) -> CapturedGraph:
    """A graph that can replace `module.forward` inside a model that runs in PyTorch."""
    with plain_inference():
        module = private_copy(module)
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
        return _capture(module, call.copy(), run_checking_purity(module, call), path)


def _capture(model: nn.Module, call: Call, result: Any, path: str) -> CapturedGraph:
    subject = Subject(model, call)
    if not subject.example:
        raise NotCapturable("it takes no tensor")
    grown = grow_single_axes(subject)
    while not isinstance(graph := _attempt(subject, result, grown, path), CapturedGraph):
        grown = graph
    graph.meta.update(describe_model(model, [call]))
    return graph.eval()


def _attempt(
    subject: Subject, result: Any, grown: dict[Axis, int], path: str
) -> CapturedGraph | dict[Axis, int]:
    """The graph, or fewer axes to grow if it would be wrong for the example itself."""
    trace = Trace(subject, resized(subject.example, grown))
    graph = canonical_graph(trace.program, subject.model, subject.signature.input_names, path)
    prober = Prober(subject, graph, trace.output)
    free = settle_sizes(trace, prober)
    if misfits := _misfits(free, subject.example) & grown.keys():
        sizes = {grown[axis] for axis in misfits}
        return {axis: size for axis, size in grown.items() if size not in sizes}
    try:
        with plain_inference():
            outputs = record_shapes(graph, subject.example)
    except Exception as error:
        if grown:
            return {}
        raise NotCapturable(f"its graph raised {summary(error)}") from error
    # `result` is from the first eager run, so state in plain attributes shows as a difference.
    if not prober.matches(result, outputs):
        if grown:
            return {}
        raise NotCapturable("its result changes from call to call, or when it is traced")
    if not outputs:
        raise NotCapturable("it returns no tensor")
    make_sizes_whole(graph, free.shapes, free.translator)
    record_dims(graph, free.translator)
    widen_graph(graph)
    with plain_inference():
        notes = narrow_graph(graph, [*map(widen, subject.example)])
    graph.meta["interface"] = _interface(subject, trace, free, outputs)
    graph.meta["gaps"], graph.meta["notes"] = free.gaps, (*free.gaps, *notes)
    return graph


def _misfits(free: FreeSizes, example: list[Tensor]) -> set[Axis]:
    """The axes at which the example is outside the sizes that the graph is right for."""
    actual = axes_of(example)
    traced = {(index, axis): free.shapes[index][axis] for index, axis in actual}
    sizes = {name: actual[x] for x, dim in traced.items() if (name := dims.symbol_name(dim))}
    failed = (x.left - x.right for x in free.conditions if not x.holds(sizes))
    blamed = {name for gap in failed for name in dims.symbols(gap)}
    return {
        axis
        for axis, dim in traced.items()
        if dims.evaluate(dim, sizes) != actual[axis] or dims.symbols(dim) & blamed
    }


def _interface(
    subject: Subject, trace: Trace, free: FreeSizes, outputs: tuple[Tensor, ...]
) -> Interface:
    signature = replace(
        subject.signature,
        output=trace.output,
        output_dtypes=tuple(dtype_name(tensor.dtype) for tensor in outputs),
        input_dtypes=tuple(dtype_name(tensor.dtype) for tensor in subject.example),
    )
    inputs = tuple(
        Input(name, dtype_name(wide_dtype(x.dtype)), shape)
        for name, x, shape in zip(signature.input_names, subject.example, free.shapes, strict=True)
    )
    return Interface(inputs, free.conditions, signature)


def _allow_omitting(graph: CapturedGraph, name: str) -> None:
    signature = graph.interface.signature
    parameters = tuple(
        replace(p, optional=True) if p.name == name else p for p in signature.parameters
    )
    signature = replace(signature, parameters=parameters)
    graph.meta["interface"] = replace(graph.interface, signature=signature)
