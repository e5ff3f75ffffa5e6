"""Quotients, remainders and powers, with PyTorch's roundings and special cases."""

import functools
import operator
from typing import Any

import numpy as np

from octavo.lowering.context import Context, lowers
from octavo.lowering.rules.pointwise import arithmetic, in_floats
from octavo.lowering.values import Lazy
from octavo.program import functions as f
from octavo.program import powers
from octavo.program.expr import Expr, apply, const, select

_LONGEST_PRODUCT = 8


def _integer_quotient(c: Context, a: Expr, b: Expr, mode: str) -> Expr:
    x, y = a.to("int64"), b.to("int64")
    floored = x // apply("check_divisor", ~y.equals(0), y, source=c.name)
    if mode == "trunc":
        floored = floored + (((x ^ y) < 0) & ~(floored * y).equals(x)).to("int64")
    return floored.to(a.dtype)


def _is_opposed(rest: Expr, divisor: Expr) -> Expr:
    return ~rest.equals(0.0) & ((rest < 0.0) ^ (divisor < 0.0))


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    """As Python's `//`: `a / b` could round up to a whole number that the quotient is below."""
    rest = apply("fmod", a, b)
    near = (a - rest) / b - _is_opposed(rest, b).to(a.dtype)
    whole = f.floor(near) + (near - f.floor(near) > 0.5).to(a.dtype)
    whole = select(near.equals(0.0), f.with_sign_of(a / b, const(0, a.dtype)), whole)
    return select(b.equals(0.0), a / b, whole)


@lowers("div")
def div(c: Context, a: Any, b: Any, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode is None:
        return in_floats(c, operator.truediv, a, b)

    def quotient(x: Expr, y: Expr) -> Expr:
        if not x.is_float:
            return _integer_quotient(c, x, y, rounding_mode)
        return _floored_quotient(x, y) if rounding_mode == "floor" else f.trunc(x / y)

    return arithmetic(c, quotient, a, b)


def _remainder(mode: str, c: Context, a: Any, b: Any) -> Lazy:
    def remainder(x: Expr, y: Expr) -> Expr:
        if not x.is_float:
            return x - _integer_quotient(c, x, y, mode) * y
        rest = apply("fmod", x, y)
        return select(_is_opposed(rest, y), rest + y, rest) if mode == "floor" else rest

    return arithmetic(c, remainder, a, b)


lowers("remainder")(functools.partial(_remainder, "floor"))
lowers("fmod")(functools.partial(_remainder, "trunc"))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. A negative exponent leaves 0, unless the base is 1 or -1."""
    result, square = const(1, base.dtype), base
    for bit in range(np.iinfo(base.dtype).max.bit_length()):
        result = select((exponent & 1 << bit).to("bool"), result * square, result)
        square = square * square
    return select((exponent < 0) & ~(base.equals(1) | base.equals(-1)), 0, result)


def _short_power(x: Expr, exponent: float) -> Expr:
    factors = [x] * int(abs(exponent)) or [f.sqrt(x) if exponent else const(1, x.dtype)]
    result = functools.reduce(operator.mul, factors)
    return 1.0 / result if exponent < 0 else result


@lowers("pow")
def power(c: Context, base: Any, exponent: Any) -> Lazy:
    def general(x: Expr, y: Expr) -> Expr:
        return powers.power(x, y) if x.is_float else _integer_power(x, y)

    is_number = isinstance(exponent, int | float)
    if is_number and exponent in (-0.5, 0.5, *range(-2, _LONGEST_PRODUCT + 1)):
        return arithmetic(c, lambda x, _: _short_power(x, exponent), base, exponent)
    return arithmetic(c, general, base, exponent)
