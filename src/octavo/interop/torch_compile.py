"""`torch.compile(model, backend="octavo")`

Dynamo hands over each region of the model as a graph whose inputs include the weights, and runs one
graph for all modules of a class. So a region is quantized when it is called, once for each set of
weights. With no calibration, only the layers whose scales are chosen as they run become int8.
"""

import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from octavo.api.assembly import why_not
from octavo.api.batches import read_batch
from octavo.api.quantized import QuantizedModel
from octavo.api.stages import calibrate, check_floor, convert
from octavo.config.qconfig import QConfig, QConfigMapping
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.constants import is_random
from octavo.graph.capture.exported import ReplayedModel
from octavo.graph.capture.pipeline import capture_forward
from octavo.graph.insert_observers import insert_observers
from octavo.interop.region_outputs import RegionOutputs
from octavo.observers.min_max import MinMaxObserver
from octavo.observers.uncalibrated import DynamicObserver
from octavo.report.decisions import Report
from octavo.tensor.dtypes import qint8, qint16

_MOST_COMPILATIONS = 8
_FLOOR_DB = 20.0
_WATCHED_VALUES = 16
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


@dataclass
class _Compiled:
    """What has been made for one set of weights, in the `state` that they had then.

    `watchers` drop it when a weight dies. `memory` keeps other tensors off the state's addresses.
    """

    watchers: list[weakref.ref[Tensor]]
    state: Any = None
    memory: list[Tensor] = field(default_factory=list)
    variants: list[QuantizedModel] = field(default_factory=list)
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

    def run(self, *inputs: Any) -> Any:
        data = tuple(inputs[place] for place in self.data)
        if (fast := self._fast(inputs, Call(data, {}))) is None:
            return self.graph(*inputs)
        if torch.is_grad_enabled():
            sources = [x for x in inputs if getattr(x, "requires_grad", False)]
            return _WithoutGradient.apply(lambda: self.outputs.laid_out(fast(*data)), *sources)
        return self.outputs.laid_out(fast(*data))

    def _fast(self, inputs: Sequence[Any], call: Call) -> QuantizedModel | None:
        held = [inputs[place] for place in self.held]
        # A buffer may be a new tensor in each call, so it does not tell one module from another.
        weights = [x for x in held if isinstance(x, nn.Parameter)] or held
        if (key := tuple(map(id, weights))) not in self.compiled:
            drop = partial(self.compiled.pop, key)
            self.compiled[key] = _Compiled([weakref.ref(x, drop) for x in weights])
        compiled = self.compiled[key]
        if compiled.is_refused:
            return None
        numbers = [_plain(inputs[place]) for place in self.numbers]
        state = [(x.data_ptr(), _version(x)) for x in held], numbers
        if state != compiled.state:
            compiled.state, compiled.variants = state, []
            compiled.memory = [x.detach() for x in held]
        fast = next((x for x in compiled.variants if not why_not(x.body, call)), None)
        return fast or self._compile(compiled, inputs, call)

    def _compile(
        self, compiled: _Compiled, inputs: Sequence[Any], call: Call
    ) -> QuantizedModel | None:
        compiled.compilations += 1
        try:
            if compiled.compilations > _MOST_COMPILATIONS:
                raise OctavoError("its weights, sizes or numbers keep changing")
            fast = self._quantize(_Bound(self, inputs), call)
        except OctavoError as error:
            compiled.is_refused, compiled.variants = True, []
            reason = str(getattr(error, "reason", error)).rstrip(".")
            warnings.warn(
                f"A region of the model runs in PyTorch, in float: {reason}.", stacklevel=2
            )
            return None
        compiled.variants.append(fast)
        if self.on_report:
            self.on_report(fast.report)
        return fast

    def _quantize(self, model: "_Bound", call: Call) -> QuantizedModel:
        if torch.is_autocast_enabled("cpu") or not all(x.is_cpu for x in call.tensors()):
            raise OctavoError("it is under autocast, or not on the CPU")
        if self.outputs.show_an_input(self.data):
            raise OctavoError("it returns a view of its input, which later code may write to")
        if self.outputs.overlap_at_a_break():
            raise OctavoError("it returns two views of one tensor, which later code may write to")
        call = read_batch(Forward.of(model), call)
        graph = capture_forward(model, call, "")
        if any(map(is_random, graph.graph.nodes)):
            raise OctavoError("it draws random numbers, as dropout does unless you call eval()")
        # `refine` would fit the weights to this one call, which is often a made-up warm-up.
        for qconfig, target in _LADDER:
            prepared: Any = insert_observers(graph, qconfig, target)
            calibrate(prepared, [call])
            fast = convert(prepared)
            if (reached := fast.report.sqnr_db) is None or reached >= self.min_sqnr_db:
                return fast
        raise OctavoError(f"it reaches {reached:.1f} dB, and min_sqnr_db is {self.min_sqnr_db:g}")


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


def _version(x: Tensor) -> Any:
    """A tensor made in inference mode counts no writes, so some of its values stand in."""
    if x.is_inference():
        return x.reshape(-1)[:: x.numel() // _WATCHED_VALUES + 1].tolist()
    return x._version


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, Tensor) else number
