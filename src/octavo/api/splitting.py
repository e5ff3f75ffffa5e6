"""Cover a model with as few graphs as its calibration calls allow.

A module gets one graph for each *variant* of its calls: a Python flag, another rank, the other side
of a branch on a size. Where that fails, it stays in Python and its children are tried in turn.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from octavo.api.assembly import WHOLE, Assembly, Layout, own_forward, why_not
from octavo.api.quantized import QuantizedModel
from octavo.api.survey import agrees_with_float, weigh
from octavo.api.trainable import TrainableModel
from octavo.errors import OctavoError
from octavo.graph.capture import CapturedGraph, NotCapturable
from octavo.graph.capture.calls import Call, Forward, with_signature
from octavo.graph.capture.pipeline import capture_call, capture_forward
from octavo.graph.capture.subject import copy_module, private_copy, run_float
from octavo.graph.capture.traits import describe_model
from octavo.program.signature import Parameter
from octavo.program.structure import Constant, Group, Structure

MOST_VARIANTS = 4
_MOST_RECORDED = 16


def cover(model: nn.Module, calls: Sequence[Call]) -> CapturedGraph | Assembly:
    """One graph if it does all that the float model does, and otherwise an assembly."""
    if isinstance(model, QuantizedModel):
        raise OctavoError("The model is quantized already. Give the float model that it came from.")
    if isinstance(model, TrainableModel):
        raise OctavoError("The model comes from prepare_qat. Give it to octavo.convert.")
    try:
        graphs = _capture_variants(model, calls, WHOLE)
    except NotCapturable as error:
        return _around_children(model, calls, error.reason)
    if len(graphs) == 1 and not graphs[0].meta["gaps"]:
        return graphs[0]
    obstacles = []
    if len(graphs) > 1:
        obstacles.append(
            f"The model's own forward chooses among {len(graphs)} graphs, because the calibration "
            f"batches differ in {_difference(model, calls) or 'a size that it branches on'}."
        )
    assembly = _assemble(private_copy(model), calls, {WHOLE: graphs}, obstacles)
    if len(graphs) > 1:
        weigh(assembly, calls)
    return assembly


def _around_children(model: nn.Module, calls: Sequence[Call], reason: str) -> Assembly:
    model = private_copy(model)
    # A parent may steer a child by setting its attributes. PyTorch's own layers are safe from that.
    for layers_only in (False, True):
        obstacles = [_runs_in_python(WHOLE, model, reason)]
        variants = _capture_children(model, calls, obstacles, layers_only)
        assembly = _assemble(model, calls, variants, obstacles)
        if agrees_with_float(assembly, calls):
            weigh(assembly, calls)
            return assembly
    raise OctavoError(
        f"The model cannot be captured whole ({reason}), and it gives other results once its "
        "layers are captured one by one, so it must change them as it runs. Quantize the "
        "submodules that it leaves alone, and put the results in their place."
    )


def _assemble(
    model: nn.Module,
    calls: Sequence[Call],
    variants: dict[str, list[CapturedGraph]],
    obstacles: list[str],
) -> Assembly:
    forward = Forward.of(model)
    types = {path: type(module) for path, module in model.named_modules()}
    for graph in (graph for graphs in variants.values() for graph in graphs):
        graph.meta["module_types"] = types | graph.meta["module_types"]  # Those around a part too.
    layout = Layout(model, _steady_arguments(forward, calls), tuple(obstacles))
    return Assembly(layout, variants, describe_model(model, calls))


def _capture_children(
    model: nn.Module, calls: Sequence[Call], obstacles: list[str], layers_only: bool
) -> dict[str, list[CapturedGraph]]:
    """Go down one level at a time, so that only one level's inputs are held."""
    variants: dict[str, list[CapturedGraph]] = {}
    paths = {module: path for path, module in model.named_modules()}
    seen, parents = {model}, [model]
    while level := [x for parent in parents for x in _weighted_children(parent, seen)]:
        try:
            shell, recorded = _record(model, calls, [paths[module] for module in level])
        except OctavoError as error:
            for call in calls:  # Raises if a batch is at fault.
                run_float(copy_module(model, share_parameters=True), call)
            raise OctavoError(
                "The model cannot be captured whole, and it fails once its children are replaced. "
                "If it uses torch.cond or torch.while_loop, write a Python `if` or `while` instead."
            ) from error
        parents = []
        for module in level:
            path = paths[module]
            if recorded[path] and not (layers_only and any(_weighted_children(module, set()))):
                try:
                    ran = shell.get_submodule(path)
                    variants[path] = _capture_variants(ran, recorded[path], path)
                    continue
                except NotCapturable as error:
                    obstacles.append(_runs_in_python(path, module, error.reason))
            parents.append(module)
    return variants


def _weighted_children(parent: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    for child in parent.children():
        if child not in seen and any(x.ndim > 1 for x in child.parameters()):
            seen.add(child)
            yield child


def _record(
    model: nn.Module, calls: Sequence[Call], paths: list[str]
) -> tuple[nn.Module, dict[str, list[Call]]]:
    """Run a copy of the model, and keep one call of each form and shape for each of `paths`."""
    shell = copy_module(model, share_parameters=True)
    recorded: dict[str, dict[Any, Call]] = {path: {} for path in paths}
    modules = {path: shell.get_submodule(path) for path in paths}
    originals = {path: vars(module).get("forward") for path, module in modules.items()}

    def recorder(module: nn.Module, kept: dict[Any, Call]) -> Any:
        forward, run = Forward.of(module), own_forward(module)

        def record(*args: Any, **kwargs: Any) -> Any:
            call = Call(args, kwargs)
            try:
                form: Any = _form(forward, call)
            except NotCapturable:
                form = None
            key = form, tuple(tensor.shape for tensor in call.tensors())
            is_new_form = all(form != other for other, _ in kept)
            if key not in kept and len(kept) < _MOST_RECORDED * (1 + is_new_form):
                kept[key] = call.copy()
            return run(*args, **kwargs)

        return with_signature(record, forward.signature)

    for path, module in modules.items():
        vars(module)["forward"] = recorder(module, recorded[path])
    for call in calls:
        run_float(shell, call)
    for path, module in modules.items():
        del vars(module)["forward"]
        if originals[path]:
            vars(module)["forward"] = originals[path]
    return shell, {path: list(kept.values()) for path, kept in recorded.items()}


def _capture_variants(module: nn.Module, calls: Sequence[Call], path: str) -> list[CapturedGraph]:
    forward = Forward.of(module)
    forms = {_form(forward, call) for call in calls}
    numbers = {tuple(_numbers(parameters)) for parameters, _ in forms}
    if len(forms) > MOST_VARIANTS or len({x for x in numbers if x}) > 1:
        raise NotCapturable(f"its calls differ in {_difference(module, calls)}")
    graphs: list[CapturedGraph] = []
    pending = sorted(calls, key=_cost_as_example)
    while pending:
        if len(graphs) == MOST_VARIANTS:
            raise NotCapturable("it takes too many different paths for different sizes")
        example, *pending = pending
        graph = capture_forward(module, example, path) if path else capture_call(module, example)
        pending = [call for call in pending if why_not(graph, call)]
        for call in pending:
            if _form(forward, call) == _form(forward, example):
                _check_fixed_sizes(graph, module, call)
        graphs.append(graph)
    return graphs


def _check_fixed_sizes(graph: CapturedGraph, module: nn.Module, call: Call) -> None:
    """A size that the graph fixes but the calls vary would need a variant for each value."""
    tensors = graph.interface.signature.bind(call.args, call.kwargs)
    for expected, tensor in zip(graph.interface.inputs, tensors, strict=True):
        for axis, (dim, size) in enumerate(zip(expected.shape, tensor.shape, strict=True)):
            if isinstance(dim, int) and dim not in (1, size):
                run_float(private_copy(module), call)  # Or else the batch is simply wrong.
                raise NotCapturable(
                    f"a graph would fix {expected.name}.shape[{axis}], which varies"
                )


def _cost_as_example(call: Call) -> tuple[int, int]:
    """An axis of size 1 says little about the model, and a small example is quick."""
    tensors = call.tensors()
    return sum(x.shape.count(1) for x in tensors), call.nbytes()


def _form(forward: Forward, call: Call) -> tuple[frozenset[Parameter], tuple[Any, ...]]:
    """All that a graph fixes of a call, whatever its sizes."""
    tensors: list[Tensor] = []
    parameters = forward.parameters(call, tensors)
    return frozenset(parameters), tuple((x.dtype, x.ndim) for x in tensors)


def _numbers(parameters: frozenset[Parameter]) -> Iterator[Any]:
    """A number that varies can take any value later, so no list of variants would do."""

    def walk(structure: Structure) -> Iterator[Any]:
        if isinstance(structure, Group):
            for item in structure.items:
                yield from walk(item)
        elif isinstance(structure, Constant) and type(structure.value) in (int, float):
            yield structure.value

    for parameter in sorted(parameters, key=lambda p: p.name):
        yield from walk(parameter.structure)


def _difference(module: nn.Module, calls: Sequence[Call]) -> str:
    forms = [_form(Forward.of(module), call) for call in calls]
    parameters = [each for each, _ in forms]
    varying = frozenset.union(*parameters) - frozenset.intersection(*parameters)
    if varying:
        return f"the argument {', '.join(sorted({p.name for p in varying}))}"
    return "the rank or dtype of an input" if len(set(forms)) > 1 else ""


def _steady_arguments(forward: Forward, calls: Sequence[Call]) -> dict[str, Constant]:
    defaults = {name: p.default for name, p in forward.named.items()}
    first, *others = (defaults | forward.by_name(call) for call in calls)
    return {
        name: Constant(value)
        for name, value in first.items()
        if isinstance(value, None | bool | int | float | str)
        and all(Constant(value).matches(x.get(name, inspect.Parameter.empty)) for x in others)
    }


def _runs_in_python(path: str, module: nn.Module, reason: str) -> str:
    name = f"{path} ({type(module).__name__})" if path else f"{type(module).__name__}.forward"
    return f"{name} runs in PyTorch, because {reason}."
