"""Quantizing and dequantizing as expressions. `docs/arithmetic.md` gives the same in words."""

from octavo.program.expr import Expr, Operand, apply, maximum, minimum
from octavo.program.functions import INF, ROUNDER, ROUNDER_BITS, clamp, row_peak, sqrt


def round_to_grid(
    steps: Expr, zero_point: Expr | int, low: Operand, high: Operand, dtype: str
) -> Expr:
    """`clamp(round_half_even(steps) + zero_point, low, high)` as `dtype`. NaN gives `high`."""
    if dtype == "int32":
        whole = apply("round", minimum(steps, 2.0**33)).to("int64")
        point, *limits = (
            x.to("int64") if isinstance(x, Expr) else x for x in (zero_point, low, high)
        )
        return clamp(maximum(whole, -(2**33)) + point, *limits).to(dtype)
    whole = apply("nearest", steps)
    if isinstance(zero_point, Expr) or zero_point < 0:
        whole = maximum(whole, -(2**30))  # The sum could wrap.
    return clamp(whole + zero_point, low, high).to(dtype)


def centred(integers: Expr, zero_point: Expr | int) -> Expr:
    """`float32(integers - zero_point)`, with the difference exact."""
    if isinstance(zero_point, int) and zero_point == 0:
        return integers.to("float32")
    wide = "int64" if integers.dtype in ("int32", "int64") else "int32"
    offset = zero_point.to(wide) if isinstance(zero_point, Expr) else zero_point
    return (integers.to(wide) - offset).to("float32")


def require_number(x: Expr, source: str) -> Expr:
    """`x`, after a check that stops the model where it is NaN."""
    return apply("check_number", x.equals(x), x, source=source)


def row_magnitude(x: Expr) -> Expr:
    """As integers, magnitudes keep their order and NaN is the largest of all."""
    return row_peak(abs(x).bits_as("int32")).bits_as("float32")


def scale_for(magnitude: Expr, quant_max: int) -> Expr:
    return maximum(2.0**-100, magnitude) / quant_max


def quantize_rows(
    x: Expr, quant_max: int, group_norm: float, zero_point: int, source: str
) -> tuple[Expr, Expr]:
    """Symmetric integers along the last axis, as int32, and the row's scale.

    With a `group_norm`, the scale grows until no accumulator group has a larger norm.
    """
    peak = row_magnitude(x)
    scale = scale_for(apply("check_number", peak < INF, peak, source=source), quant_max)
    if group_norm:
        unit = x * (1.0 / scale)
        scale = scale * maximum(sqrt(apply("peak_group", unit * unit)) / group_norm, 1.0)
    # No clamp is needed, and an even zero point leaves ties as they are.
    rounded = (x * (1.0 / scale) + (ROUNDER + zero_point)).bits_as("int32")
    return rounded - ROUNDER_BITS, scale
