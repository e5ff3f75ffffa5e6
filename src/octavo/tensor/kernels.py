"""Programs for the tensor functions. Sizes and parameters are inputs, so each compiles once."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.engine import Engine
from octavo.engines.loading import create_engine
from octavo.program.builder import ProgramBuilder
from octavo.program.dims import Shape, symbol
from octavo.program.expr import Expr, load, select
from octavo.program.interface import Input
from octavo.program.quantization import centred, round_to_grid
from octavo.program.steps import Loop, Store
from octavo.tensor.dtypes import QDType
from octavo.tensor.qparams import QParams

_OUTER, _CHANNELS, _INNER = map(symbol, ("outer", "channels", "inner"))
_PARAMS = ["float32", "int32"]


def run_quantize(x: np.ndarray, params: QParams, device: str) -> np.ndarray:
    limits = np.int32(params.quant_min), np.int32(params.quant_max)
    engine = _quantizer(params.dtype, _is_channels_last(x, params.axis), device)
    return _run(engine, [x], [1 / params.scale, params.zero_point, *limits], params.axis)


def run_dequantize(integers: np.ndarray, params: QParams, device: str) -> np.ndarray:
    engine = _dequantizer(params.dtype, _is_channels_last(integers, params.axis), device)
    return _run(engine, [integers], params[:2], params.axis)


def run_binary(
    op: str, operands: Sequence[np.ndarray], params: Sequence[QParams], device: str
) -> np.ndarray:
    """`operands` have one shape. `params` are per tensor: theirs, then the result's."""
    a, b, result = params
    engine = _binary(op, a.dtype, b.dtype, result.dtype, device)
    return _run(engine, operands, [*a[:2], *b[:2], 1 / result.scale, result.zero_point], None)


def _run(
    engine: Engine, tensors: Sequence[np.ndarray], params: Sequence[object], axis: int | None
) -> np.ndarray:
    shape = tensors[0].shape
    folded = (1, 1, tensors[0].size)
    if axis is not None:
        folded = (int(np.prod(shape[:axis])), shape[axis], int(np.prod(shape[axis + 1 :])))
    vectors = [np.full(folded[1], each) for each in params]
    (result,) = engine.run([*(x.reshape(folded) for x in tensors), *vectors])
    return result.reshape(shape)


def _is_channels_last(x: np.ndarray, axis: int | None) -> bool:
    return axis is not None and all(size == 1 for size in x.shape[axis + 1 :])


@functools.cache
def _quantizer(dtype: QDType, channels_last: bool, device: str) -> Engine:
    def quantize(x: Expr, inverse: Expr, zero_point: Expr, low: Expr, high: Expr) -> Expr:
        return _rounded(x * inverse, zero_point, low, high, dtype)

    return _pointwise(quantize, ["float32"], [*_PARAMS, "int32", "int32"], device, channels_last)


@functools.cache
def _dequantizer(dtype: QDType, channels_last: bool, device: str) -> Engine:
    return _pointwise(_value, [dtype.value], _PARAMS, device, channels_last)


@functools.cache
def _binary(op: str, left: QDType, right: QDType, result: QDType, device: str) -> Engine:
    def compute(a: Expr, b: Expr, *params: Expr) -> Expr:
        exact = getattr(operator, op)(_value(a, *params[:2]), _value(b, *params[2:4]))
        return _rounded(exact * params[4], params[5], result.min, result.max, result)

    return _pointwise(compute, [left.value, right.value], _PARAMS * 3, device)


def _value(integers: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return centred(integers, zero_point) * scale


def _rounded(
    steps: Expr, zero_point: Expr, low: Expr | int, high: Expr | int, dtype: QDType
) -> Expr:
    return round_to_grid(
        select(steps.equals(steps), steps, 0.0), zero_point, low, high, dtype.value
    )


def _pointwise(
    function: Callable[..., Expr],
    tensors: Sequence[str],
    vectors: Sequence[str],
    device: str,
    channels_last: bool = False,
) -> Engine:
    """Applies `function` to tensors [outer, channels, inner] and vectors [channels], by dtype."""
    shape: Shape = (_OUTER, _CHANNELS, 1 if channels_last else _INNER)
    specs = [(dtype, shape) for dtype in tensors] + [(dtype, (_CHANNELS,)) for dtype in vectors]
    builder = ProgramBuilder([Input(f"input {i}", *spec) for i, spec in enumerate(specs)])
    columns = [
        view.expand((1, _CHANNELS)).permute((1, 0)) for view in builder.inputs[len(tensors) :]
    ]
    views = [*builder.inputs[: len(tensors)], *(column.expand(shape) for column in columns)]
    value = function(*map(load, views))
    result = builder.temporary(value.dtype, shape)
    builder.steps.append(Loop(function.__name__, shape, (Store(result, value),)))
    return create_engine(builder.finish([result]), device)
