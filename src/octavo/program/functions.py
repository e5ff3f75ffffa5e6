"""Elementary functions, activations and norms as expressions, so that every engine has their bits.

Coefficients are listed lowest power first: minimax fits for float32, and mostly Taylor series for
float64. Functions pass NaN through. `powers.py` and `angles.py` have more.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.program.expr import Expr, Operand, apply, const, fma, maximum, minimum, select

INF, NAN, LARGEST = math.inf, math.nan, 3.4028234663852886e38

# Adding this leaves the nearest integer (ties to even) in the low bits, for |x| < 2^22.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000

LOG2_E = 1 / math.log(2)
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368738, 0.001381457)
_LOG = (-0.4999999, 0.3333395, -0.25001755, 0.19962068, -0.16570495, 0.14918002,
        -0.14307642, 0.08734912)  # fmt: skip
_TANH_ABOVE = (1.0, 0.13383974, 0.0034989885, 2.0661133e-05, 1.3419636e-08)
_TANH_BELOW = (1.0, 0.46717295, 0.025890177, 0.00032910256, 7.804655e-07)
_ERF = (1.1283791, -0.37612626, 0.112836, -0.026854444, 0.005189534, -8.020825e-4, 7.88906e-05)
_LOG_ERFC = (-7.336288e-4, -1.1254592, -0.6409161, -0.10064264, 0.020630874, -0.002639002,
             1.5423131e-4)  # fmt: skip
_TAIL_ROOT = (0.91700404, -0.09148128, -0.03175595, -0.0010710031, 0.0019237192, -0.00018860481)
_TANH_TAIL_ROOT = (0.9170052, -0.09150518, -0.03161772, -0.0013535962, 0.0024234883,
                   -0.00046150087, 3.625397e-05)  # fmt: skip

_DOUBLE_EXP = [1 / math.factorial(n) for n in range(2, 14)]
_DOUBLE_ATANH = [1 / n for n in range(3, 23, 2)]
_DOUBLE_ERF = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)
]
# A Chebyshev fit of erfc(x) * exp(x * x) from 1 to 6, in powers of (x - 2.5) / (x + 2.5).
_SCALED_ERFC = (0.21080636406114356, -0.3717367339489732, 0.251713193217456, -0.12503305237885554,
                0.0399225390747838, -0.0039937011641469865, -0.002642365927759658,
                0.0008759154019168855, 0.00022837955896605415, -0.00012887649615317198,
                -3.4172229273553035e-05, 1.8609712314617464e-05, 7.484801178526281e-06,
                -2.2842173094341345e-06, -1.562525850774316e-06, 8.134380709229634e-08)  # fmt: skip


class Format(NamedTuple):
    """A float dtype's layout. `exp` is 0 below `exp_range` and infinite above it.

    The parts of `ln2` add up to it, and the first is short enough to multiply an exponent exactly.
    """

    integer: str
    fraction_bits: int
    bias: int
    root_half_bits: int
    exp_range: tuple[float, float]
    ln2: tuple[float, float]


FORMATS = {
    "float32": Format("int32", 23, 127, 0x3F3504F3, (-104, 89), (0.693359375, -2.1219444005469e-4)),
    "float64": Format(
        "int64",
        52,
        1023,
        0x3FE6A09E667F3BCD,
        (-746, 710),
        (0.6931471803691238, 1.9082149292705877e-10),
    ),
}


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(high, maximum(low, x))


def is_nan(x: Expr) -> Expr:
    return ~x.equals(x)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def floor(x: Expr) -> Expr:
    return apply("floor", x)


def trunc(x: Expr) -> Expr:
    return with_sign_of(x, floor(abs(x)))


def bits_of(x: Expr) -> Expr:
    integer = FORMATS[x.dtype].integer
    if x.op == "const":
        return const(np.array(x.number, x.dtype).view(integer).item(), integer)
    return x.bits_as(integer)


def has_sign_bit(x: Expr) -> Expr:
    return bits_of(x) < 0


def with_sign_of(sign: Expr, magnitude: Expr) -> Expr:
    """`magnitude`, which is not negative, with the sign bit of `sign`."""
    sign_bit = bits_of(sign) & bits_of(const(-0.0, sign.dtype))
    return (bits_of(magnitude) | sign_bit).bits_as(sign.dtype)


def is_odd(whole: Expr) -> Expr:
    return ~floor(whole * 0.5).equals(whole * 0.5)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients are those after the first, which is 1."""
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def power_of_two(exponent: Expr, dtype: str = "float32") -> Expr:
    layout = FORMATS[dtype]
    return ((exponent + layout.bias) << layout.fraction_bits).bits_as(dtype)


def times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    half = exponent >> 1  # Two factors reach both the denormals and infinity.
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def nearest_multiple(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """The whole number nearest to `x * factor`, which must be small, as a float and an integer."""
    rounder = const(1.5 * 2 ** FORMATS[x.dtype].fraction_bits, x.dtype)
    shifted = fma(x, factor, rounder)
    return shifted - rounder, bits_of(shifted) - bits_of(rounder)


def _near_expm1(x: Expr) -> Expr:
    return fma(x * x, polynomial(x, _EXP if x.dtype == "float32" else _DOUBLE_EXP), x)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`(p, n)` with `exp(x) = (1 + p) * 2^n`."""
    layout = FORMATS[x.dtype]
    x = clamp(x, *layout.exp_range)
    whole, exponent = nearest_multiple(x, LOG2_E)
    return _near_expm1(fma(whole, -layout.ln2[1], fma(whole, -layout.ln2[0], x))), exponent


def exp(x: Expr) -> Expr:
    fraction, exponent = _exp_parts(x)
    return times_power_of_two(fraction + 1.0, exponent)


def exp2(x: Expr) -> Expr:
    """Exact for whole numbers, whose powers are often cast to integers."""
    x = clamp(x, *(limit * LOG2_E for limit in FORMATS[x.dtype].exp_range))
    whole, exponent = nearest_multiple(x, 1.0)
    return times_power_of_two(_near_expm1((x - whole) * math.log(2)) + 1.0, exponent)


def expm1(x: Expr) -> Expr:
    fraction, exponent = _exp_parts(x)
    far = times_power_of_two(fraction + 1.0, exponent) - 1.0
    return select(x.equals(0.0), x, select(abs(x) < 0.34, fraction, far))


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """`(n, r)` with `x = (1 + r) * 2^n`, where `1 + r` is between sqrt(1/2) and sqrt(2)."""
    layout = FORMATS[x.dtype]
    tiny, lift = x < 2.0 ** (1 - layout.bias), const(layout.fraction_bits + 1, x.dtype)
    bits = bits_of(select(tiny, x * 2.0**lift.number, x))
    exponent = (bits - layout.root_half_bits) >> layout.fraction_bits
    rest = (bits - (exponent << layout.fraction_bits)).bits_as(x.dtype) - 1.0
    return exponent.to("int32").to(x.dtype) - select(tiny, lift, 0.0), rest


def with_limits_of_log(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm` where `x` is positive and finite, and what logarithms give elsewhere."""
    special = select(x < 0.0, NAN, select(x.equals(0.0), -INF, x))
    return select((x > 0.0) & (x < INF), logarithm, special)


def log(x: Expr) -> Expr:
    """For use inside other functions. `powers.logarithm` is slower, and right to the last bit."""
    (whole, rest), ln2 = split_exponent(x), FORMATS[x.dtype].ln2
    if x.dtype == "float32":
        small = fma(rest * rest, polynomial(rest, _LOG), rest)
    else:
        small = 2.0 * odd_series(rest / (rest + 2.0), _DOUBLE_ATANH)
    return with_limits_of_log(x, fma(whole, ln2[0], fma(whole, ln2[1], small)))


def log1p(x: Expr) -> Expr:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))
    return select(rounded.equals(1.0) | x.equals(INF), x, corrected)


def tanh(x: Expr) -> Expr:
    if x.dtype == "float64":
        rise = expm1(2.0 * minimum(20.0, abs(x)))
        return with_sign_of(x, rise / (rise + 2.0))
    x = clamp(x, -9.5, 9.5)
    square = x * x
    return clamp(x * polynomial(square, _TANH_ABOVE) / polynomial(square, _TANH_BELOW), -1.0, 1.0)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + exp(-x))


def erf(x: Expr) -> Expr:
    near: Sequence[float]
    if x.dtype == "float32":
        near, tail = _ERF, exp(polynomial(minimum(4.0, abs(x)), _LOG_ERFC))
    else:
        size = minimum(6.0, abs(x))
        scaled = polynomial((size - 2.5) / (size + 2.5), _SCALED_ERFC)
        near, tail = _DOUBLE_ERF, scaled * exp(-(size * size))
    return select(abs(x) < 1.0, x * polynomial(x * x, near), with_sign_of(x, 1.0 - tail))


def _gelu_by_tail(x: Expr, tail_root: Sequence[float]) -> Expr:
    """`max(x, 0) - t * P(Z > t)` with `t = |x|`. The tail's eighth root is a short polynomial."""
    distance = minimum(5.0, abs(x))
    tail = polynomial(distance, tail_root)
    for _ in range(3):
        tail = tail * tail
    return fma(-distance, tail, maximum(0.0, x))


def gelu(x: Expr) -> Expr:
    if x.dtype == "float32":
        return _gelu_by_tail(x, _TAIL_ROOT)
    return 0.5 * x * (1.0 + erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    if x.dtype == "float32":
        return _gelu_by_tail(x, _TANH_TAIL_ROOT)
    return x * sigmoid(math.sqrt(8 / math.pi) * odd_series(x, [0.044715]))


def softplus(x: Expr) -> Expr:
    return maximum(0.0, x) + log1p(exp(-abs(x)))


# The functions below reduce along a step's last axis, which holds `count` elements.


def row_sum(x: Expr) -> Expr:
    return apply("sum", x)


def row_peak(x: Expr) -> Expr:
    """The largest element that is not NaN."""
    return apply("peak", x)


def normalize(x: Expr, count: Expr, eps: float, centre: bool = True) -> Expr:
    if centre:
        x = x - row_sum(x) / count
    return x * (1.0 / sqrt(row_sum(x * x) / count + eps))


def softmax(x: Expr) -> Expr:
    weights = exp(x - row_peak(x))
    return weights * (1.0 / row_sum(weights))


def log_softmax(x: Expr) -> Expr:
    shifted = x - row_peak(x)
    return shifted - log(row_sum(exp(shifted)))
