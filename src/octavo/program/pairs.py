"""Numbers held as the sum of two floats, which have about twice the digits of one."""

from dataclasses import dataclass
from fractions import Fraction

from octavo.program.expr import Expr, const, fma


@dataclass(frozen=True)
class Pair:
    """`high + low`, where `low` is far smaller. Neither may be infinite."""

    high: Expr
    low: Expr

    @staticmethod
    def of(number: Fraction, dtype: str) -> "Pair":
        high = const(float(number), dtype)
        return Pair(high, const(float(number - Fraction(high.number)), dtype))

    def __add__(self, other: "Pair | Expr") -> "Pair":
        if isinstance(other, Expr):
            total = exact_sum(self.high, other)
            return Pair(total.high, total.low + self.low)
        total = self + other.high
        return Pair(total.high, total.low + other.low)

    def __mul__(self, other: "Pair | Expr") -> "Pair":
        if isinstance(other, Expr):
            product = exact_product(self.high, other)
            return Pair(product.high, fma(self.low, other, product.low))
        product = self * other.high
        return Pair(product.high, fma(self.high, other.low, product.low))

    def rounded(self) -> Expr:
        return self.high + self.low


def exact_sum(a: Expr, b: Expr) -> Pair:
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def exact_product(a: Expr, b: Expr) -> Pair:
    """Float64 has no fma, so it multiplies halves as Dekker does. Both must be below 2^996."""
    product = a * b
    if a.dtype == "float32":
        return Pair(product, fma(a, b, -product))
    x, y = _halves(a), _halves(b)
    return Pair(
        product, x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low
    )


def rounded_once(a: Expr, b: Expr, c: Expr) -> Expr:
    """`a * b + c` as an fma gives it, in float64 too."""
    return fma(a, b, c) if a.dtype == "float32" else (exact_product(a, b) + c).rounded()


def quotient(dividend: Expr, divisor: Pair) -> Pair:
    high = dividend / divisor.high
    back = divisor * high
    return Pair(high, (dividend - back.high - back.low) / divisor.high)


def _halves(x: Expr) -> Pair:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return Pair(high, x - high)
