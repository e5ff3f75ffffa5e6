"""Sines, cosines and arc tangents. An angle of any size is reduced with all the digits of pi."""

import functools
import math
from fractions import Fraction

from octavo.program import functions as f
from octavo.program.expr import Expr, apply, const, fma, rarely, select

_PI_BITS, _LEADING_ZEROS = 1300, 64
# The dtype's largest angle whose half turns multiply a part of pi exactly, and the parts' widths.
_USUAL = {"float32": (2.0**12, (12, 12, 12, 24)), "float64": (2.0**26, (26, 26, 26, 53))}
_TERMS = {"float32": 4, "float64": 8}
_ATAN = (-0.33333167, 0.19994137, -0.14214206, 0.10678928, -0.075805485, 0.043553155,
         -0.016580923, 0.002974519)  # fmt: skip
_DOUBLE_ATAN = [(-1) ** n / (2 * n + 1) for n in range(1, 21)]


@functools.cache
def _pi() -> Fraction:
    """By Machin's formula."""

    def arc_cotangent(x: int) -> int:
        return sum((-1) ** n * (2**_PI_BITS // x ** (2 * n + 1) // (2 * n + 1)) for n in range(300))

    return Fraction(16 * arc_cotangent(5) - 4 * arc_cotangent(239), 2**_PI_BITS)


def _parts_of_pi(widths: tuple[int, ...]) -> list[float]:
    parts: list[float] = []
    for width in widths:
        digits, exponent = math.frexp(_pi() - sum(map(Fraction, parts)))
        parts.append(math.ldexp(round(digits * 2**width), exponent - width))
    return parts


def _half_unsigned(word: Expr) -> Expr:
    return word >> 1 & 2**63 - 1


def _share_of_turn(x: Expr) -> Expr:
    """`x / (2 * pi)` modulo 1, in units of 2^-64, for an `x` that is finite and above 1.

    As Payne and Hanek do, it multiplies the digits of `x` by only those of `1 / (2 * pi)` that
    neither make whole turns nor are too small to count.
    """
    layout, bits = f.FORMATS[x.dtype], f.bits_of(x).to("int64")
    places = layout.fraction_bits
    digits = bits & 2**places - 1 | 2**places
    start = (bits >> places) + (_LEADING_ZEROS - layout.bias - places)
    count = (layout.bias - places + _LEADING_ZEROS) // 64 + 3
    table = math.floor(2 ** (64 * count - _LEADING_ZEROS) / (2 * _pi()))
    words = [((table >> 64 * n) + 2**63) % 2**64 - 2**63 for n in reversed(range(count))]
    window = [const(word, "int64") for word in words[:3]]
    for first in range(1, count - 2):
        is_reached = start >= 64 * first
        window = [select(is_reached, words[first + n], old) for n, old in enumerate(window)]
    high, low = (window[n] << start | _half_unsigned(window[n + 1]) >> ~start for n in (0, 1))
    carry = digits.to(x.dtype) * (_half_unsigned(low).to(x.dtype) * 2.0**-63)
    return digits * high + carry.to("int64")


def _reduced(x: Expr, is_cosine: bool) -> Expr:
    """An angle within a quarter turn of 0, whose sine is the sine or cosine of `x >= 0`."""
    largest, widths = _USUAL[x.dtype]
    turns = apply("floor" if is_cosine else "round", x * (1 / math.pi))
    near, taken = x, turns + 0.5 if is_cosine else turns
    for part in _parts_of_pi(widths):
        near = fma(taken, -part, near)
    near = select(f.is_odd(turns) ^ is_cosine, -near, near)
    share = _share_of_turn(x) + 2**62 * is_cosine
    far = (share << 1).to(x.dtype) * (math.pi / 2**64)
    return rarely((x > largest) & (x < f.INF), select(share + 2**62 < 0, -far, far), near)


def _sine(angle: Expr) -> Expr:
    """Its peak is a cosine about the quarter turn, so that it reaches 1 exactly."""
    terms, rest = range(1, _TERMS[angle.dtype] + 1), math.pi / 2 - abs(angle)
    slope = f.odd_series(angle, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    peak = f.polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in (0, *terms)])
    return select(abs(angle) > math.pi / 4, f.with_sign_of(angle, peak), slope)


def sin(x: Expr) -> Expr:
    result = _sine(_reduced(abs(x), is_cosine=False))
    return select(f.has_sign_bit(x), -result, result)


def cos(x: Expr) -> Expr:
    return _sine(_reduced(abs(x), is_cosine=True))


def atan(x: Expr) -> Expr:
    far = abs(x) > 1.0
    slope = select(far, 1.0 / abs(x), abs(x))
    if x.dtype == "float32":
        angle = f.odd_series(slope, _ATAN)
    else:  # The series is short enough within a sixteenth of a turn of 0.
        steep = slope > math.sqrt(2) - 1
        angle = f.odd_series(select(steep, (slope - 1.0) / (slope + 1.0), slope), _DOUBLE_ATAN)
        angle = select(steep, angle + math.pi / 4, angle)
    return f.with_sign_of(x, select(far, math.pi / 2 - angle, angle))


def atan2(y: Expr, x: Expr) -> Expr:
    slope = select(abs(y).equals(abs(x)), 1.0, abs(y) / abs(x))  # Both may be infinite.
    angle = select(y.equals(0.0) & x.equals(x), 0.0, atan(slope))
    return f.with_sign_of(y, select(f.has_sign_bit(x), math.pi - angle, angle))
