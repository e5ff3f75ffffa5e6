"""`torch.compile(model, backend="octavo")`

Dynamo hands over each region of the model as a graph whose inputs include the weights, and runs one
graph for all modules of a class. So a region is quantized when it is called, once for each set of
weights. With no calibration, only the layers whose scales are chosen as they run become int8.
"""

import math
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from octavo.api.assembly import why_not
from octavo.api.batches import read_batch
from octavo.api.quantized import QuantizedModel
from octavo.api.stages import calibrate, check_floor, convert
from octavo.config.qconfig import QConfig, QConfigMapping
from octavo.errors import OctavoError
from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.constants import is_random
from octavo.graph.capture.exported import ReplayedModel
from octavo.graph.capture.pipeline import capture_forward
from octavo.graph.insert_observers import insert_observers
from octavo.interop.region_checks import Checks, Miss
from octavo.interop.region_outputs import RegionOutputs
from octavo.interop.weight_watch import WeightWatch
from octavo.observers.min_max import MinMaxObserver
from octavo.observers.uncalibrated import DynamicObserver
from octavo.report.decisions import Report
from octavo.tensor.dtypes import qint8, qint16

_MOST_COMPILATIONS = 8
_FLOOR_DB = 20.0
_WIDE_ROWS = QConfig(
    activation=DynamicObserver(dtype=qint16),
    weight=MinMaxObserver(dtype=qint8, symmetric=True, axis=0),
)
_DYNAMIC, _WIDE = (
    QConfigMapping(object_type={"convolution": None, **linear}, allow_absent_types=True)
    for linear in ({}, {"linear": _WIDE_ROWS})
)
_LADDER = ((_DYNAMIC, "cpu"), (_DYNAMIC, "unbounded"), (_WIDE, "cpu"))
"""QConfigs and back ends, from the fastest to the most accurate."""
_OPTIONS = ("min_sqnr_db", "on_report")


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may have `min_sqnr_db`, and `on_report`: a function that gets each new report."""
    if unknown := [*(set(options or ()) - set(_OPTIONS)), *([f"mode={mode}"] if mode else [])]:
        raise OctavoError(
            f"The back end octavo does not know {unknown[0]}. Its options are "
            f"{' and '.join(_OPTIONS)}."
        )
    _use_module_paths(graph)
    region = _Region(graph, example_inputs, **options or {})
    has_matrix = any(example_inputs[place].ndim > 1 for place in region.held)
    return region.run if has_matrix and region.data else graph.forward


@dataclass(eq=False)
class _Variant:
    """A region quantized at one `rung` of the ladder. `shapes` are the last that it took."""

    fast: QuantizedModel
    rung: int
    checks: Checks
    watch: WeightWatch
    numbers: list[Any]
    shapes: list[torch.Size]
    graph: CapturedGraph | None
    """Is kept for the next rung until the first call is over."""


def _taking(variants: list[_Variant], data: tuple[Tensor, ...]) -> _Variant | None:
    shapes = [x.shape for x in data]
    for variant in variants:
        if shapes == variant.shapes or not why_not(variant.fast.body, Call(data, {})):
            variant.shapes = shapes
            return variant
    return None


@dataclass
class _Compiled:
    """What has been made for one set of weights. `references` drop it when a weight dies."""

    references: list[weakref.ref[Tensor]]
    variants: list[_Variant] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)
    compilations: int = 0
    is_refused: bool = False


class _Region:
    """Sorts the graph's inputs, by place, into `held` tensors, `data`, its `sizes`, and numbers."""

    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[Any],
        min_sqnr_db: float | None = None,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        check_floor(min_sqnr_db)
        self.graph, self.outputs, self.on_report = graph, RegionOutputs(graph), on_report
        self.min_sqnr_db = _FLOOR_DB if min_sqnr_db is None else min_sqnr_db
        inputs = graph.graph.find_nodes(op="placeholder")
        tensors = [i for i, x in enumerate(examples) if _is_tensor(inputs[i], x)]
        self.held = [place for place in tensors if _is_held(examples[place])]
        self.data = [place for place in tensors if place not in self.held]
        axes = {
            size.node.expr: (place, axis)
            for place in self.data
            for axis, size in enumerate(inputs[place].meta["example_value"].shape)
            if isinstance(size, torch.SymInt)
        }
        self.sizes = {
            place: axes[x.node.expr]
            for place, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and x.node.expr in axes
        }
        self.numbers = sorted({*range(len(examples))} - {*tensors, *self.sizes})
        self.compiled: dict[tuple[int, ...], _Compiled] = {}
        # A buffer may be a new tensor in each call, so it does not tell one module from another.
        self.weights = [x for x in self.held if isinstance(examples[x], nn.Parameter)] or self.held

    def run(self, *inputs: Any) -> Any:
        if (outputs := self._quantized_outputs(inputs)) is None:
            return self.graph(*inputs)
        if torch.is_grad_enabled():
            sources = [x for x in inputs if getattr(x, "requires_grad", False)]
            return _WithoutGradient.apply(lambda: self.outputs.laid_out(outputs), *sources)
        return self.outputs.laid_out(outputs)

    def _quantized_outputs(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """None if PyTorch must answer this call."""
        compiled = self._compiled_for([inputs[place] for place in self.weights])
        data = tuple([inputs[place] for place in self.data])
        missed: tuple[_Variant, Miss] | None = None
        while not compiled.is_refused:
            variant = None if missed else _taking(self._current(compiled.variants, inputs), data)
            if not (variant := variant or self._compile(compiled, inputs, data, missed)):
                break
            start, missed = perf_counter(), None
            outputs = variant.fast.body.forward(*data)
            if variant.watch.finds_change(perf_counter() - start):
                continue
            if (sketches := variant.checks.due(data, outputs)) is None:
                return outputs
            with torch.no_grad():
                miss = variant.checks.judge(sketches, self.graph(*inputs), outputs)
            if miss and variant.watch.finds_change(math.inf):
                continue
            if miss and miss.is_conclusive:
                missed = variant, miss
                continue
            with compiled.lock:
                is_new, variant.graph = variant.graph is not None, None
            if is_new and self.on_report:
                self.on_report(variant.fast.report)
            return None if miss else outputs
        return None

    def _compiled_for(self, weights: list[Tensor]) -> _Compiled:
        if (compiled := self.compiled.get(key := tuple(map(id, weights)))) is not None:
            return compiled
        drop = partial(self.compiled.pop, key)
        return self.compiled.setdefault(key, _Compiled([weakref.ref(x, drop) for x in weights]))

    def _current(self, variants: list[_Variant], inputs: Sequence[Any]) -> list[_Variant]:
        """All of them or none, since they share their weights and numbers."""
        if not variants or variants[0].numbers != self._numbers(inputs):
            return []
        return [] if variants[0].watch.shows_change([inputs[x] for x in self.held]) else variants

    def _numbers(self, inputs: Sequence[Any]) -> list[Any]:
        return [_plain(inputs[place]) for place in self.numbers]

    def _compile(
        self,
        compiled: _Compiled,
        inputs: Sequence[Any],
        data: tuple[Tensor, ...],
        missed: tuple[_Variant, Miss] | None,
    ) -> _Variant | None:
        """A new variant, or one in the place of that which `missed`."""
        with compiled.lock:
            current = self._current(compiled.variants, inputs)
            compiled.variants = [x for x in current if not missed or x is not missed[0]]
            # Another thread may have been here first.
            if (variant := _taking(compiled.variants, data)) or compiled.is_refused:
                return variant
            try:
                variant = self._quantize(compiled, inputs, Call(data, {}), missed)
            except OctavoError as error:
                compiled.is_refused, compiled.variants = True, []
                reason = str(getattr(error, "reason", error)).rstrip(".")
                warnings.warn(
                    f"A region of the model runs in PyTorch, in float: {reason}.", stacklevel=2
                )
                return None
            compiled.variants = [*compiled.variants, variant]
            return variant

    def _quantize(
        self,
        compiled: _Compiled,
        inputs: Sequence[Any],
        call: Call,
        missed: tuple[_Variant, Miss] | None,
    ) -> _Variant:
        held = [inputs[place] for place in self.held]
        self._check_fit([*held, *call.args])
        if not missed:
            compiled.compilations += 1
            if compiled.compilations > _MOST_COMPILATIONS:
                raise OctavoError("its weights, sizes or numbers keep changing")
            watch = compiled.variants[0].watch if compiled.variants else WeightWatch(held)
            rung, graph = 0, None
        else:
            watch, rung, graph = missed[0].watch, missed[0].rung + 1, missed[0].graph
            if rung == len(_LADDER):
                raise OctavoError(missed[1].reason)
        model = _Bound(self, inputs)
        call = read_batch(Forward.of(model), call)
        graph = graph or capture_forward(model, call, "")
        if any(map(is_random, graph.graph.nodes)):
            raise OctavoError("it draws random numbers, as dropout does unless you call eval()")
        # `refine` would fit the weights to this one call, which is often a made-up warm-up.
        prepared: Any = insert_observers(graph, *_LADDER[rung])
        calibrate(prepared, [call])
        checks, shapes = Checks(self.min_sqnr_db), [x.shape for x in call.args]
        fast = convert(prepared)
        return _Variant(fast, rung, checks, watch, self._numbers(inputs), shapes, graph)

    def _check_fit(self, tensors: Sequence[Tensor]) -> None:
        if torch.is_autocast_enabled("cpu") or not all(x.is_cpu for x in tensors):
            raise OctavoError("it is under autocast, or not on the CPU")
        if any(x.layout is not torch.strided or is_traceable_wrapper_subclass(x) for x in tensors):
            raise OctavoError("it takes a tensor that is sparse, or that wraps others")
        if self.outputs.show_an_input(self.data):
            raise OctavoError("it returns a view of its input, which later code may write to")
        if self.outputs.overlap_at_a_break():
            raise OctavoError("it returns two views of one tensor, which later code may write to")


class _Bound(ReplayedModel):
    """A region as an ordinary module, which holds its weights and takes only its data."""

    def __init__(self, region: _Region, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.data, self.sizes = region.data, region.sizes
        self.numbers = {place: _plain(inputs[place]) for place in region.numbers}
        self.boxed = {place for place in region.numbers if isinstance(inputs[place], Tensor)}
        names = [node.name for node in region.graph.graph.find_nodes(op="placeholder")]
        self.held, self.graph = {x: f"_{names[x]}" for x in region.held}, _Shared(region.graph)
        for place, name in self.held.items():
            self.register_buffer(name, inputs[place].detach())

    def forward(self, *data: Tensor) -> Any:
        values: dict[int, Any] = self.numbers | dict(zip(self.data, data, strict=True))
        values |= {place: getattr(self, name) for place, name in self.held.items()}
        values |= {place: values[x].shape[axis] for place, (x, axis) in self.sizes.items()}
        values |= {place: _Boxed(values[place]) for place in self.boxed}
        return self.replay(self.graph.module, [values[place] for place in sorted(values)])


@dataclass
class _Shared:
    """Capture copies its model, and Dynamo's graph holds what cannot be copied."""

    module: GraphModule

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


@dataclass
class _Boxed:
    """Dynamo passes a Python float as a tensor, and calls `item` on it."""

    number: float

    def item(self) -> float:
        return self.number


class _WithoutGradient(torch.autograd.Function):
    """Or else a backward pass would silently skip the region."""

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *sources: Tensor) -> Any:
        return run()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise OctavoError(
            "The back end octavo is for inference, and has no gradients. Train the model without "
            "it, or with octavo.prepare_qat."
        )


def _use_module_paths(graph: GraphModule) -> None:
    """Dynamo's paths are Python expressions, such as `L['self']._modules['head']`."""
    for node in graph.graph.nodes:
        stack = {"": ("", "")}
        for key, (source, kind) in node.meta.get("nn_module_stack", {}).items():
            names = re.findall(r"\w+", re.sub(r"\b(getattr|_modules)\b", "", source))[2:]
            stack[key] = ".".join(names), f"{kind.__module__}.{kind.__qualname__}"
        node.meta["nn_module_stack"] = stack


def _is_tensor(node: Node, example: Any) -> bool:
    is_boxed = all(user.target == "item" for user in node.users)
    return isinstance(example, Tensor) and not (is_boxed and example.dtype is torch.float64)


def _is_held(example: Tensor) -> bool:
    return isinstance(example, nn.Parameter) or hasattr(example, "_dynamo_static_input_type")


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, Tensor) else number
