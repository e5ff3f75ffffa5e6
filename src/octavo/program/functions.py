"""Elementary functions, activations and norms as expressions, so that every engine has their bits.

The coefficients are minimax fits, lowest power first. Functions pass NaN through.
"""

import math
from collections.abc import Callable, Sequence

from octavo.program.expr import Expr, Operand, apply, const, fma, maximum, minimum, select

INF, NAN, LARGEST = math.inf, math.nan, 3.4028234663852886e38

# Adding this leaves the nearest integer (ties to even) in the low bits, for |x| < 2^22.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000

LOG2_E = 1 / math.log(2)
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368738, 0.001381457)
_LOG = (-0.4999999, 0.3333395, -0.25001755, 0.19962068, -0.16570495, 0.14918002,
        -0.14307642, 0.08734912)  # fmt: skip
_TANH_ABOVE = (1.0, 0.13383974, 0.0034989885, 2.0661133e-05, 1.3419636e-08)
_TANH_BELOW = (1.0, 0.46717295, 0.025890177, 0.00032910256, 7.804655e-07)
_SIN = (-0.1666666, 0.008333079, -0.00019810349, 2.607102e-06)
_ERF = (1.1283791, -0.37612626, 0.112836, -0.026854444, 0.005189534, -8.020825e-4, 7.88906e-05)
_LOG_ERFC = (-7.336288e-4, -1.1254592, -0.6409161, -0.10064264, 0.020630874, -0.002639002,
             1.5423131e-4)  # fmt: skip
_ATAN = (-0.33333167, 0.19994137, -0.14214206, 0.10678928, -0.075805485, 0.043553155,
         -0.016580923, 0.002974519)  # fmt: skip
_TAIL_ROOT = (0.91700404, -0.09148128, -0.03175595, -0.0010710031, 0.0019237192, -0.00018860481)
_TANH_TAIL_ROOT = (0.9170052, -0.09150518, -0.03161772, -0.0013535962, 0.0024234883,
                   -0.00046150087, 3.625397e-05)  # fmt: skip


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


def with_sign_of(sign: Expr, magnitude: Expr) -> Expr:
    """`magnitude`, which is not negative, with the sign bit of `sign`."""
    return (magnitude.bits_as("int32") | sign.bits_as("int32") & -(2**31)).bits_as("float32")


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).bits_as("float32")


def _near_expm1(x: Expr) -> Expr:
    return fma(x * x, polynomial(x, _EXP), x)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`(p, n)` with `exp(x) = (1 + p) * 2^n`."""
    x = clamp(x, -104.0, 89.0)
    shifted = fma(x, LOG2_E, ROUNDER)
    whole = shifted - ROUNDER
    rest = fma(whole, -_LN2[1], fma(whole, -_LN2[0], x))
    return _near_expm1(rest), shifted.bits_as("int32") - ROUNDER_BITS


def _from_parts(fraction: Expr, exponent: Expr) -> Expr:
    half = exponent >> 1  # Two factors reach both the denormals and infinity.
    return (fraction + 1.0) * power_of_two(half) * power_of_two(exponent - half)


def exp(x: Expr) -> Expr:
    return _from_parts(*_exp_parts(x))


def exp2(x: Expr) -> Expr:
    """Exact for whole numbers, whose powers are often cast to integers."""
    x = clamp(x, -151.0, 129.0)
    whole = apply("round", x)
    return _from_parts(_near_expm1((x - whole) * math.log(2)), whole.to("int32"))


def expm1(x: Expr) -> Expr:
    return select(abs(x) < 0.34, _exp_parts(x)[0], exp(x) - 1.0)


def _logarithm(x: Expr, join: Callable[[Expr, Expr], Expr]) -> Expr:
    """`join(n, log(m))`, where `x = m * 2^n`."""
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**24, x).bits_as("int32")
    exponent = (bits - 0x3F3504F3) >> 23  # Leaves a mantissa between sqrt(1/2) and sqrt(2).
    rest = (bits - (exponent << 23)).bits_as("float32") - 1.0
    whole = exponent.to("float32") - select(tiny, 24.0, 0.0)
    small = fma(rest * rest, polynomial(rest, _LOG), rest)
    special = select(x < 0.0, NAN, select(x.equals(0.0), -INF, x))
    return select((x > 0.0) & (x < INF), join(whole, small), special)


def log(x: Expr) -> Expr:
    return _logarithm(x, lambda whole, small: fma(whole, _LN2[0], fma(whole, _LN2[1], small)))


def log2(x: Expr) -> Expr:
    """Exact for powers of two, whose logarithms are often rounded down or up."""
    return _logarithm(x, lambda whole, small: fma(small, LOG2_E, whole))


def log1p(x: Expr) -> Expr:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))
    return select(rounded.equals(1.0) | x.equals(INF), x, corrected)


def power(x: Expr, y: Expr) -> Expr:
    size = select(y.equals(0.0) | abs(x).equals(1.0), 1.0, exp2(y * log2(abs(x))))
    odd = ~floor(y * 0.5).equals(y * 0.5)
    return select(x < 0.0, select(floor(y).equals(y), select(odd, -size, size), NAN), size)


def _odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def tanh(x: Expr) -> Expr:
    x = clamp(x, -9.5, 9.5)
    square = x * x
    return clamp(x * polynomial(square, _TANH_ABOVE) / polynomial(square, _TANH_BELOW), -1.0, 1.0)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + exp(-x))


def erf(x: Expr) -> Expr:
    far = with_sign_of(x, 1.0 - exp(polynomial(minimum(4.0, abs(x)), _LOG_ERFC)))
    return select(abs(x) < 1.0, x * polynomial(x * x, _ERF), far)


def _sine(x: Expr, turns: Expr, parity: Expr) -> Expr:
    """`sin(x - turns * pi)`, negated where `parity` is odd."""
    for part in _PI:
        x = fma(turns, -part, x)
    value = _odd_series(clamp(x, -1.6, 1.6), _SIN)
    return select(floor(parity * 0.5).equals(parity * 0.5), value, -value)


def sin(x: Expr) -> Expr:
    turns = apply("round", x * (1 / math.pi))
    return _sine(x, turns, turns)


def cos(x: Expr) -> Expr:
    turns = floor(x * (1 / math.pi))
    return _sine(x, turns + 0.5, turns + 1.0)


def atan(x: Expr) -> Expr:
    far = abs(x) > 1.0
    angle = _odd_series(select(far, 1.0 / abs(x), abs(x)), _ATAN)
    return with_sign_of(x, select(far, math.pi / 2 - angle, angle))


def gelu(x: Expr, tail_root: Sequence[float] = _TAIL_ROOT) -> Expr:
    """`max(x, 0) - t * P(Z > t)` with `t = |x|`. The tail's eighth root is a short polynomial."""
    distance = minimum(5.0, abs(x))
    tail = polynomial(distance, tail_root)
    for _ in range(3):
        tail = tail * tail
    return fma(-distance, tail, maximum(0.0, x))


def gelu_tanh(x: Expr) -> Expr:
    return gelu(x, _TANH_TAIL_ROOT)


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
