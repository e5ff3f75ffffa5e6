"""A size times a float, rounded to a whole number as Python and PyTorch round it.

The float stands for a fraction, but 0.7 is a little less than 7/10, and `int(90 * 0.7)` is 62. Only
products that should be whole can be off, and between two powers of two those form one run.
"""

from bisect import bisect_left
from fractions import Fraction
from functools import cache, reduce

from octavo.program.dims import Dim, maximum, minimum

_LARGEST_DENOMINATOR = 2**24
_SIZE_BITS = 31
_LONGEST_REPEATED = 400  # Characters in the formula of a size that is named once for each run.


def scaled_down(size: Dim, factor: float) -> Dim:
    """`floor(size * factor)`, for a size of zero or more. Raises ValueError if that is too long."""
    if isinstance(size, int):
        return int(size * factor // 1)
    ratio = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
    numerator = size * ratio.numerator
    if runs := _short_runs(factor, ratio):
        if len(repr(size)) > _LONGEST_REPEATED:
            raise ValueError(f"a size that is scaled by {factor} has too long a formula")
        margin = reduce(
            maximum, (minimum(size - first + 1, last - size + 1) for first, last in runs)
        )
        numerator -= minimum(1, maximum(0, margin))
    return numerator // ratio.denominator


@cache
def _short_runs(factor: float, ratio: Fraction) -> list[tuple[int, int]]:
    """The first and last size of each run in which the product falls short of a whole number."""
    top, bottom = ratio.numerator, ratio.denominator

    def is_short(count: int) -> bool:
        return count * bottom * factor < count * top

    runs: list[tuple[int, int]] = []
    if not top:
        return runs
    # Floats are spaced more finely just below a power of two, so it joins the side that it misses.
    bounds = [(2**bit - (top < 0)) // abs(top) + 1 for bit in range(_SIZE_BITS + 1)]
    for counts in map(range, [1, *bounds], bounds):
        if short := counts[bisect_left(counts, True, key=is_short) :]:
            first, last = short[0] * bottom, short[-1] * bottom
            is_joined = runs and runs[-1][1] + bottom == first
            runs.append((runs.pop()[0] if is_joined else first, last))
    return runs
