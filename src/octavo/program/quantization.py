"""Quantizing and dequantizing as expressions. `docs/arithmetic.md` gives the same in words."""

from octavo.program.expr import Expr, Operand, apply, maximum, minimum
from octavo.program.functions import INF, ROUNDER, ROUNDER_BITS, row_peak, sqrt


def round_to_integers(x: Expr, low: Operand, high: Operand, zero_point: Operand) -> Expr:
    """`round_half_even(clamp(x, low, high)) + zero_point` as int32, for whole limits below 2^22.

    The limits are floats, and are relative to the zero point. NaN gives `low`.
    """
    return _nearest(minimum(maximum(x, low), high), zero_point)


def require_number(x: Expr, source: str) -> Expr:
    """`x`, after a check that stops the model where it is NaN."""
    return apply("check_number", x.equals(x), x, source=source)


def quantize_rows(
    x: Expr, quant_max: int, group_norm: float, zero_point: int, source: str
) -> tuple[Expr, Expr]:
    """Symmetric integers along the last axis, as int32, and the row's scale.

    With a `group_norm`, the scale grows until no accumulator group has a larger norm.
    """
    # As integers, magnitudes keep their order and NaN is the largest of all.
    peak = row_peak(abs(x).bits_as("int32")).bits_as("float32")
    peak = apply("check_number", peak < INF, peak, source=source)
    scale = maximum(peak, 2.0**-100) / quant_max
    if group_norm:
        unit = x * (1.0 / scale)
        scale = scale * maximum(sqrt(apply("peak_group", unit * unit)) / group_norm, 1.0)
    return _nearest(x * (1.0 / scale), zero_point), scale


def _nearest(x: Expr, zero_point: Operand) -> Expr:
    return (x + ROUNDER).bits_as("int32") + (zero_point - ROUNDER_BITS)
