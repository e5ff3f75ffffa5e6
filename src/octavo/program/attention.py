"""Attention's scores and weights as expressions. `docs/arithmetic.md` gives the same in words.

Each kind gives the softmax weights before they are normalized, and the row's factor.
"""

import math

from octavo.program.accumulators import INT32_MAX
from octavo.program.expr import Expr, Operand, apply, fma, maximum, select
from octavo.program.functions import (
    INF,
    LARGEST,
    LOG2_E,
    ROUNDER,
    ROUNDER_BITS,
    clamp,
    polynomial,
    power_of_two,
    row_peak,
    row_sum,
)
from octavo.program.quantization import row_magnitude, scale_for

_EXP2 = (1.0, 0.6931242, 0.24024099, 0.055906482, 0.009582873)
_SHORT_EXP2 = (1.0, 0.6932829, 0.24221098, 0.05500893)
_LOWEST_POWER = -80  # Smaller weights become 0, as their products could be slow denormals.
# A weight plus a value fits int16. Rounding adds at most 1 a key to the total, so sums fit int32.
LARGEST_VALUE, _LARGEST_WEIGHT, _LARGEST_TOTAL = 4095, 28000, 260_000
_SMALLEST_STEP = 2.0**-126


def float_weights(dots: Expr, scale: float, mask: Expr | None) -> tuple[Expr, Expr]:
    if mask is None or mask.dtype == "bool":
        scores = _masked(dots * scale, mask)
    else:
        scores = fma(dots, scale, mask)
    power = _below_peak(scores) * LOG2_E
    shifted = power + ROUNDER
    size = power_of_two(shifted.bits_as("int32") - ROUNDER_BITS)
    weights = polynomial(power - (shifted - ROUNDER), _EXP2) * size
    return _with_factor(select(power < _LOWEST_POWER, 0.0, weights))


def largest_word(depth: int) -> int:
    """The largest int16 of which `depth` products cannot overflow."""
    return min(32767, math.isqrt(INT32_MAX // depth))


def as_words(row: Expr, largest: int) -> tuple[Expr, Expr]:
    """A query, a key or a value as int16, and its scale."""
    scale = scale_for(row_magnitude(row), largest)
    return clamp(apply("nearest", row * (1.0 / scale)), -32768, 32767).to("int16"), scale


def dither_for(key: Expr) -> Expr:
    """Added to that key's weight, or a long tail of faint keys would all round to 0."""
    return ((key.to("int32") * 157 & 255).to("float32") - 127.5) * (1 / 256)


def weights_as_words(
    weights: Expr, factor: Expr, value_scale: Expr, dither: Expr
) -> tuple[Expr, Expr]:
    """The weights of the values' words as int16, and the row's factor for their products."""
    scaled = weights * value_scale
    by_peak = maximum(_SMALLEST_STEP, row_peak(scaled) * (1 / _LARGEST_WEIGHT))
    step = maximum(by_peak, row_sum(scaled) * (1 / _LARGEST_TOTAL))
    words = (fma(scaled, 1.0 / step, dither) + ROUNDER).bits_as("int32").to("int16")
    return words, step * factor


def integer_weights(
    dots: Expr, query_scale: Expr, scale: float, mask: Expr | None
) -> tuple[Expr, Expr]:
    """`dots` are those of the words, already multiplied by each key's scale."""
    gain: Operand
    if mask is None or mask.dtype == "bool":
        scores, gain = _masked(dots, mask), query_scale * (scale * LOG2_E)
    else:
        scores, gain = fma(dots, query_scale * scale, mask), LOG2_E
    power = maximum(float(_LOWEST_POWER), _below_peak(scores) * gain)
    # The exponent field counts up from the lowest power, whose weight is thus exactly 0.
    rounder = ROUNDER - _LOWEST_POWER
    shifted, excess = power + rounder, 2.0 ** (127 + _LOWEST_POWER)
    fraction = polynomial(power - (shifted - rounder), [c * excess for c in _SHORT_EXP2])
    return _with_factor(fraction * (shifted.bits_as("int32") << 23).bits_as("float32"))


def _masked(scores: Expr, mask: Expr | None) -> Expr:
    return scores if mask is None else select(mask, scores, -INF)


def _below_peak(scores: Expr) -> Expr:
    return scores - maximum(row_peak(scores), -LARGEST)


def _with_factor(weights: Expr) -> tuple[Expr, Expr]:
    """The factor is 0 if all is masked."""
    weight = row_sum(weights)
    return weights, select(weight.equals(0.0), 0.0, 1.0 / weight)
