"""Programs for the tensor functions. Sizes and parameters are inputs, so each compiles once."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from octavo.engines.engine import Engine
from octavo.engines.loading import create_engine
from octavo.engines.vulkan.adapters import is_vulkan
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import Shape, symbol
from octavo.program.expr import Expr, gather, load, select
from octavo.program.interface import Input
from octavo.program.quantization import centred, round_to_grid
from octavo.program.steps import Loop, Store
from octavo.tensor.dtypes import QDType
from octavo.tensor.placement import Data, run
from octavo.tensor.qparams import QParams

_PARAMS = ["float32", "int32"]

Ints = tuple[int, ...]
Spans = tuple[bool, ...]
"""For each axis of the result, whether an operand has it. Along the others it is repeated."""


def run_quantize(x: Data, params: QParams, device: str) -> Data:
    limits = (np.full_like(params.zero_point, limit) for limit in params[3:5])
    vectors = [1 / params.scale, params.zero_point, *limits]
    operands, spans = _by_channel(x, vectors, params.axis)
    return run(quantizer(params.dtype, spans, device), operands).reshape(x.shape)


def run_dequantize(integers: Data, params: QParams, device: str) -> Data:
    operands, spans = _by_channel(integers, params[:2], params.axis)
    return run(_dequantizer(params.dtype, spans, device), operands).reshape(integers.shape)


def run_binary(op: str, a: Data, b: Data, params: Sequence[QParams], device: str) -> Data:
    """The operands broadcast. `params` are per tensor: theirs, then the result's."""
    left, right, result = params
    shape, spans, merged = _broadcasting(a.shape, b.shape)
    tensors = a.reshape(merged[0]), b.reshape(merged[1])
    numbers = (*left[:2], *right[:2], 1 / result.scale, result.zero_point)
    engine = _binary(op, left.dtype, right.dtype, result.dtype, spans, device)
    return run(engine, [*tensors, *(x.reshape(1) for x in numbers)]).reshape(shape)


def run_take(x: Data, places: np.ndarray, axis: int, device: str) -> Data:
    """`np.take`, for places that are in range."""
    if not is_vulkan(device):
        return x.take(places, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    source = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
    result = run(_taker(x.dtype.name, not after, device), [source, places])
    return result.reshape(*before, len(places), *after)


@functools.lru_cache(256)
def _broadcasting(*shapes: Ints) -> tuple[Ints, tuple[Spans, ...], list[Ints]]:
    """The result's shape, then the operands' spans and shapes once like axes are merged."""
    shape = np.broadcast_shapes(*shapes)
    padded = ((1,) * (len(shape) - len(own)) + own for own in shapes)
    axes = [((m == n, k == n), n) for m, k, n in zip(*padded, shape, strict=True) if n != 1]
    groups = itertools.groupby(axes or [((True, True), 1)], operator.itemgetter(0))
    merged = [(has, math.prod(size for _, size in group)) for has, group in groups]
    spans = tuple(zip(*(has for has, _ in merged), strict=True))
    return shape, spans, [tuple(n for has, n in merged if has[i]) or (1,) for i in range(2)]


def _by_channel(
    x: Data, vectors: Sequence[np.ndarray], axis: int | None
) -> tuple[list[Data], Spans]:
    """The operands, and the axes that the vectors have."""
    shape, spans = [x.size], [False]
    if axis is not None:
        inner = math.prod(x.shape[axis + 1 :])
        shape = [math.prod(x.shape[:axis]), x.shape[axis], *[inner] * (inner != 1)]
        spans = [False, True, False][: len(shape)]
    return [x.reshape(shape), *map(np.atleast_1d, vectors)], tuple(spans)


@functools.cache
def quantizer(dtype: QDType, spans: Spans, device: str) -> Engine:
    def quantize(x: Expr, inverse: Expr, zero_point: Expr, low: Expr, high: Expr) -> Expr:
        return _rounded(x * inverse, zero_point, low, high, dtype)

    vectors = [(each, spans) for each in (*_PARAMS, "int32", "int32")]
    return _pointwise(quantize, [("float32", (True,) * len(spans)), *vectors], device)


@functools.cache
def _dequantizer(dtype: QDType, spans: Spans, device: str) -> Engine:
    vectors = [(each, spans) for each in _PARAMS]
    return _pointwise(_value, [(dtype.value, (True,) * len(spans)), *vectors], device)


@functools.cache
def _binary(
    op: str, left: QDType, right: QDType, result: QDType, spans: tuple[Spans, ...], device: str
) -> Engine:
    def compute(a: Expr, b: Expr, *params: Expr) -> Expr:
        exact = getattr(operator, op)(_value(a, *params[:2]), _value(b, *params[2:4]))
        return _rounded(exact * params[4], params[5], result.min, result.max, result)

    numbers = [(each, (False,) * len(spans[0])) for each in _PARAMS * 3]
    return _pointwise(compute, [(left.value, spans[0]), (right.value, spans[1]), *numbers], device)


def _value(integers: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return centred(integers, zero_point) * scale


def _rounded(
    steps: Expr, zero_point: Expr, low: Expr | int, high: Expr | int, dtype: QDType
) -> Expr:
    return round_to_grid(
        select(steps.equals(steps), steps, 0.0), zero_point, low, high, dtype.value
    )


def _pointwise(
    function: Callable[..., Expr], operands: Sequence[tuple[str, Spans]], device: str
) -> Engine:
    """Applies `function` to operands of these dtypes. One that has no axis is one number."""
    shape: Shape = tuple(symbol(f"axis {axis}") for axis in range(len(operands[0][1])))
    builder = ProgramBuilder(
        [
            Input(f"input {number}", dtype, tuple(itertools.compress(shape, spans)) or (1,))
            for number, (dtype, spans) in enumerate(operands)
        ]
    )
    views = []
    for view, (_, spans) in zip(builder.inputs, operands, strict=True):
        own = iter(view.strides)
        views.append(
            replace(view, shape=shape, strides=tuple(next(own) if x else 0 for x in spans))
        )
    return _engine(builder, function.__name__, shape, function(*map(load, views)), device)


@functools.cache
def _taker(dtype: str, is_last: bool, device: str) -> Engine:
    outer, length, count = map(symbol, ("outer", "length", "count"))
    inner = 1 if is_last else symbol("inner")
    specs = [Input("x", dtype, (outer, length, inner)), Input("places", "int64", (count,))]
    builder, shape = ProgramBuilder(specs), (outer, count, inner)
    source, places = builder.inputs
    table = replace(source, shape=(*shape, length), strides=(length * inner, 0, 1, inner))
    index = load(replace(places, shape=shape, strides=(0, 1, 0)))
    return _engine(builder, "take", shape, gather(table, [index]), device)


def _engine(builder: ProgramBuilder, name: str, shape: Shape, value: Expr, device: str) -> Engine:
    result = builder.temporary(value.dtype, shape)
    builder.steps.append(Loop(name, shape, (Store(result, value),)))
    return create_engine(builder.finish([result]), device, exact=True)
