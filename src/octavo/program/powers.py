"""Logarithms and powers, computed in pairs of floats and rounded once.

So a result that a float can hold is exact: `10 ** 2` is 100, and `log10(1000)` is 3. Models often
round such results down or up, where the last bit decides.
"""

import math
from decimal import Context as Digits
from fractions import Fraction

from octavo.program import functions as f
from octavo.program.expr import Expr, const, fma, select
from octavo.program.pairs import Pair, exact_sum, quotient

_LN = {base: Fraction(Digits(40).ln(base)) for base in (2, 10)}
_ATANH_TERMS, _EXP_TERMS = {"float32": 5, "float64": 11}, {"float32": 7, "float64": 13}
_LARGEST_EXPONENT = 2.0**70  # Every base but 1 has overflowed or vanished by then.


def _log(x: Expr) -> Pair:
    """Of a positive finite `x`, by the series of `2 * atanh((m - 1) / (m + 1))`."""
    whole, rest = f.split_exponent(x)
    ratio = quotient(rest, exact_sum(const(2, x.dtype), rest))
    square = ratio * ratio
    later = f.polynomial(square.high, [2 / (5 + 2 * n) for n in range(_ATANH_TERMS[x.dtype])])
    series = square * (Pair.of(Fraction(2, 3), x.dtype) + square.high * later) + const(2, x.dtype)
    return Pair.of(_LN[2], x.dtype) * whole + ratio * series


def _exp(x: Pair) -> Expr:
    dtype = x.high.dtype
    limited = f.clamp(x.high, *f.FORMATS[dtype].exp_range)
    whole, exponent = f.nearest_multiple(limited, f.LOG2_E)
    rest = Pair(limited, select(limited.equals(x.high), x.low, 0.0))
    rest = rest + Pair.of(-_LN[2], dtype) * whole
    rest = exact_sum(rest.high, rest.low)
    later = f.polynomial(rest.high, [1 / math.factorial(3 + n) for n in range(_EXP_TERMS[dtype])])
    square = rest * rest
    series = rest + Pair(square.high * 0.5, fma(square.high * rest.high, later, square.low * 0.5))
    return f.times_power_of_two((series + const(1, dtype)).rounded(), exponent)


def logarithm(x: Expr, base: int | None = None) -> Expr:
    """To `base` 2 or 10, or else the natural one."""
    result = _log(x) if base is None else _log(x) * Pair.of(1 / _LN[base], x.dtype)
    return f.with_limits_of_log(x, result.rounded())


def power(x: Expr, y: Expr) -> Expr:
    """With the special cases of C's `pow`."""
    base, is_whole = abs(x), f.floor(y).equals(y)
    usual = _exp(_log(base) * f.clamp(y, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
    limit = select(f.is_nan(y), y, select(y < 0.0, 1.0 / base, base))
    size = select((base > 0.0) & (base < f.INF), usual, limit)
    size = select(y.equals(0.0) | x.equals(1.0), 1.0, size)
    signed = select(f.has_sign_bit(x) & is_whole & f.is_odd(y), -size, size)
    return select((x < 0.0) & (base < f.INF) & ~is_whole, f.NAN, signed)
