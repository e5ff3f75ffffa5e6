"""Elementwise ops, each a line that builds an expression."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from octavo.lowering.context import Context, lowers
from octavo.lowering.values import Lazy, Scaled
from octavo.program import angles
from octavo.program import functions as f
from octavo.program.dims import is_nonnegative
from octavo.program.expr import Expr, apply, const, fma, load, maximum, minimum, select
from octavo.program.views import FLOATS, positions

_KINDS = "bif"  # Bool, integer and float, by rising rank.


def common_dtype(c: Context, *operands: Any) -> str:
    """PyTorch's promotion: a 0-d tensor or a number counts only if it is of a higher kind."""

    def priority(x: Any) -> int:
        return 1 + bool(x.shape) if hasattr(x, "shape") else 0

    def kind(x: Any) -> int:
        return _KINDS.index(np.dtype(c.lazy(x).dtype).kind.replace("u", "i"))

    top = max((kind(x), priority(x)) for x in operands)
    dtype = np.result_type(*(c.lazy(x).dtype for x in operands if (kind(x), priority(x)) == top))
    is_size_fraction = dtype == np.float64 and top[1] == 1  # A float32 op may share one.
    return c.float_dtype if is_size_fraction else dtype.name


def in_floats(c: Context, function: Callable[..., Expr], *operands: Any) -> Lazy:
    dtype = common_dtype(c, *operands)
    return promoted(c, function, *operands, dtype=dtype if dtype in FLOATS else c.float_dtype)


def promoted(c: Context, function: Callable[..., Expr], *operands: Any, dtype: str = "") -> Lazy:
    dtype = dtype or common_dtype(c, *operands)
    return c.combine(lambda *xs: function(*(_as(x, dtype) for x in xs)), *operands)


def _as(x: Expr, dtype: str) -> Expr:
    return const(x.number, dtype) if x.op == "const" and not x.is_float else x.to(dtype)


def arithmetic(c: Context, function: Callable[..., Expr], *operands: Any) -> Lazy:
    """Bools are computed with as integers."""
    dtype = common_dtype(c, *operands)
    wide = "uint8" if dtype == "bool" else dtype
    return promoted(c, function, *operands, dtype=wide).map(lambda x: x.to(dtype))


def _either_nan(choose: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: select(f.is_nan(a), a, choose(a, b)) if a.is_float else choose(a, b)


def _whole(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x) if x.is_float else x


def _hardsigmoid(x: Expr) -> Expr:
    return f.clamp(fma(x, 1 / 6, 0.5), 0.0, 1.0)


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    near = f.log1p(size + size * size / (1.0 + f.sqrt(fma(size, size, 1.0))))
    return f.with_sign_of(x, select(size > 1e9, f.log(size) + math.log(2), near))


def _acosh(x: Expr) -> Expr:
    near = f.log1p(x - 1.0 + f.sqrt(x - 1.0) * f.sqrt(x + 1.0))
    return select(x > 1e9, f.log(x) + math.log(2), near)


def _half_exp(x: Expr) -> Expr:
    """`exp(x) / 2`, which is finite a little longer than `exp(x)`."""
    root = f.exp(0.5 * x)
    return 0.5 * root * root


def _sinh(x: Expr) -> Expr:
    rise = f.expm1(abs(x))
    near = 0.5 * (rise + rise / (rise + 1.0))
    return f.with_sign_of(x, select(abs(x) > 20.0, _half_exp(abs(x)), near))


def _cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


_FLOAT_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": f.exp,
    "exp2": f.exp2,
    "expm1": f.expm1,
    "log1p": f.log1p,
    "sqrt": f.sqrt,
    "rsqrt": lambda x: 1.0 / f.sqrt(x),
    "reciprocal": lambda x: 1.0 / x,
    "sin": angles.sin,
    "cos": angles.cos,
    "tan": lambda x: angles.sin(x) / angles.cos(x),
    "atan": angles.atan,
    "atan2": angles.atan2,
    "asin": lambda x: angles.atan(x / f.sqrt((1.0 - x) * (1.0 + x))),
    "acos": lambda x: 2.0 * angles.atan(f.sqrt((1.0 - x) / (1.0 + x))),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": f.tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: 0.5 * (f.log1p(x) - f.log1p(-x)),
    "erf": f.erf,
    "sigmoid": f.sigmoid,
    "silu": lambda x: x / (1.0 + f.exp(-x)),
    "mish": lambda x: x * f.tanh(f.softplus(x)),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "isnan": f.is_nan,
    "isinf": lambda x: abs(x).equals(f.INF),
}
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda x: x if x.dtype == "uint8" else abs(x),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "maximum": _either_nan(maximum),
    "minimum": _either_nan(minimum),
    "floor": _whole(f.floor),
    "ceil": _whole(lambda x: -f.floor(-x)),
    "trunc": _whole(f.trunc),
    "round": _whole(lambda x: apply("round", x)),
}
_BITWISE: dict[str, Callable[..., Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}


def _at_most(a: Expr, b: Expr) -> Expr:
    """Masks often test that a position is not negative, which need not be left to run time."""
    view = b.view if a.op == "const" and a.number <= 0 else None
    if view and view.buffer is None and all(map(is_nonnegative, (view.offset, *view.strides))):
        return const(True, "bool")
    return a <= b


_COMPARISONS: dict[str, Callable[..., Expr]] = {
    "lt": operator.lt,
    "gt": operator.gt,
    "le": _at_most,
    "ge": lambda a, b: _at_most(b, a),
    "eq": Expr.equals,
    "ne": lambda a, b: ~a.equals(b),
}


def _compare(c: Context, function: Callable[..., Expr], a: Any, b: Any) -> Lazy:
    """A number wraps into the tensor's dtype first, so that -1 equals a byte of 255."""
    dtype = common_dtype(c, a, b)
    return promoted(c, function, a, b, dtype="uint8" if dtype == "bool" else dtype)


def _of_truths(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *xs: function(*(x.to("bool") for x in xs))


def _register(name: str, how: Callable[..., Lazy], function: Callable[..., Expr]) -> None:
    lowers(name)(lambda c, *operands: how(c, function, *operands))


for _name, _function in _FLOAT_FUNCTIONS.items():
    _register(_name, in_floats, _function)
for _name, _function in _ARITHMETIC.items():
    _register(_name, arithmetic, _function)
for _name, _function in _BITWISE.items():
    _register(f"bitwise_{_name}", promoted, _function)
    _register(f"logical_{_name}", promoted, _of_truths(_function))
for _name, _function in _COMPARISONS.items():
    _register(_name, _compare, _function)


@lowers("add")
def add(c: Context, a: Any, b: Any, alpha: Any = 1) -> Lazy:
    has_one_zero = isinstance(a, Scaled) or (isinstance(a, Lazy) and a.dtype == "int64")
    if type(b) is int and b == 0 and has_one_zero:  # Python's `sum` starts so.
        return a
    result = _with_alpha(c, operator.add, a, b, alpha)
    if alpha == 1 and all(_is_plain_sum(x) and x.shape == result.shape for x in (a, b)):
        return Scaled(result.shape, result.expr, a.terms + b.terms)
    return result


def _with_alpha(c: Context, function: Callable[..., Expr], a: Any, b: Any, alpha: Any) -> Lazy:
    """`b` is promoted before it is scaled, so that narrow integers do not wrap."""
    if alpha == 1:
        return arithmetic(c, function, a, b)
    dtype = common_dtype(c, a, b)
    if dtype == "bool":
        return arithmetic(c, function, a, scaled_by(c, b, bool(alpha)))
    return promoted(c, lambda x, y, factor: function(x, y * factor), a, b, alpha, dtype=dtype)


def _is_plain_sum(x: Any) -> bool:
    return isinstance(x, Scaled) and (x.low, x.high) == (-math.inf, math.inf)


def scaled_by(c: Context, x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else arithmetic(c, operator.mul, x, alpha)


@lowers("sub")
def sub(c: Context, a: Any, b: Any, alpha: Any = 1) -> Lazy:
    return _with_alpha(c, operator.sub, a, b, alpha)


@lowers("clamp")
def clamp(c: Context, x: Any, low: Any = None, high: Any = None) -> Lazy:
    dtype = common_dtype(c, *(each for each in (x, low, high) if each is not None))
    result = c.lazy(x)
    for limit, choose in ((low, maximum), (high, minimum)):
        if limit is not None:
            may_be_nan = hasattr(limit, "shape") or limit != limit
            function = _either_nan(choose) if may_be_nan else choose
            result = promoted(c, function, limit, result, dtype=dtype.replace("bool", "uint8"))
    result = result.map(lambda e: e.to(dtype))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if _is_plain_sum(x) and all(isinstance(n, int | float) and n == n for n in (low, high)):
        return Scaled(result.shape, result.expr, x.terms, min(low, high), high)
    return result


@lowers("relu")
def relu(c: Context, x: Any) -> Lazy:
    return clamp(c, x, 0)


@lowers("hardtanh")
def hardtanh(c: Context, x: Any, low: float = -1, high: float = 1) -> Lazy:
    floating = c.lazy(x).expr.is_float  # Unlike `clamp`, it never promotes.
    return clamp(c, x, low, high) if floating else clamp(c, x, int(low), int(high))


@lowers("gelu")
def gelu(c: Context, x: Any, approximate: str = "none") -> Lazy:
    return c.lazy(x).map(f.gelu_tanh if approximate == "tanh" else f.gelu)


@lowers("leaky_relu")
def leaky_relu(c: Context, x: Any, slope: Any = 0.01) -> Lazy:
    return promoted(c, lambda x, slope: select(x < 0.0, x * slope, x), x, slope)


@lowers("prelu")
def prelu(c: Context, x: Any, slopes: Any) -> Lazy:
    rank = len(x.shape)
    return leaky_relu(c, x, c.reshape(slopes, (math.prod(slopes.shape), *[1] * (rank - 2))[:rank]))


@lowers("elu")
def elu(c: Context, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Lazy:
    return c.lazy(x).map(lambda x: select(x > 0.0, x, f.expm1(x * input_scale) * alpha) * scale)


@lowers("softplus")
def softplus(c: Context, x: Any, beta: float = 1, threshold: float = 20) -> Lazy:
    return c.lazy(x).map(lambda x: select(x * beta > threshold, x, f.softplus(x * beta) / beta))


@lowers("where")
def where(c: Context, condition: Any, a: Any, b: Any) -> Lazy:
    dtype = common_dtype(c, a, b)
    return c.combine(
        lambda x, y, test: select(test.to("bool"), _as(x, dtype), _as(y, dtype)), a, b, condition
    )


@lowers("_to_copy")
def convert(c: Context, x: Any, dtype: torch.dtype | None = None, **_: Any) -> Lazy:
    return c.lazy(x).map(lambda x: x.to(c.dtype(dtype) if dtype else x.dtype))


@lowers("copy")
def copy(c: Context, target: Any, source: Any, non_blocking: bool = False) -> Lazy:
    return c.expand(source, target.shape).map(lambda x: x.to(c.lazy(target).dtype))


def _register_triangle(name: str, keep: Callable[[Expr, Expr], Expr]) -> None:
    @lowers(name)
    def rule(c: Context, x: Any, diagonal: Any = 0) -> Lazy:
        row, column = (load(positions(x.shape, axis)) for axis in (-2, -1))
        edge = row + c.number(diagonal, x.shape, "int64")
        return c.lazy(x).map(lambda x: select(keep(column, edge), x, 0))


_register_triangle("tril", operator.le)
_register_triangle("triu", operator.ge)
