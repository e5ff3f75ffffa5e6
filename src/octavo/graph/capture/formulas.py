"""Translate torch.export's sympy expressions into Dims and Conditions."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy

from octavo.program import dims
from octavo.program.dims import Condition, Dim, Sizes
from octavo.program.scaled_sizes import scaled_down

_EXACT_DENOMINATOR = 2**10
_DIVISIONS = ("IntTrueDiv", "FloatTrueDiv")
_ROUNDINGS = ("FloorToInt", "floor", "TruncToInt", "CeilToInt", "ceiling")


class Translator:
    """`symbols` gives the Dim of each sympy symbol, and `sizes` the values that were traced."""

    def __init__(self, symbols: Mapping[Any, Dim], sizes: Sizes) -> None:
        self.symbols, self.sizes = symbols, sizes

    def dim(self, expression: Any) -> Dim:
        """Raises ValueError for what a Dim cannot express."""
        numerator, denominator = self._ratio(sympy.sympify(expression))
        if denominator != 1:
            raise ValueError(f"{expression} is not whole")
        return numerator

    def conditions(self, fact: Any, source: str) -> list[Condition]:
        """Conditions that imply `fact`, and that hold of the traced sizes as it does."""
        if isinstance(fact, sympy.And | sympy.Or | sympy.Not):
            fact = sympy.to_nnf(fact, simplify=False)
        if isinstance(fact, sympy.And):
            return [each for part in fact.args for each in self.conditions(part, source)]
        if isinstance(fact, sympy.Or):
            options = (self.conditions(part, source) for part in fact.args)
            return next(x for x in options if all(each.holds(self.sizes) for each in x))
        if fact in (sympy.true, sympy.false):
            return [] if fact else [Condition(0, "==", 1, source)]
        try:
            return [self._comparison(fact, source)]
        except ValueError:
            return self._fixing_sizes(fact, source)

    def _fixing_sizes(self, fact: Any, source: str) -> list[Condition]:
        """What no Dim expresses mostly passes through a float. Other sizes can then stay free."""
        floats = (x for x in sympy.preorder_traversal(fact) if _kind(x) in ("ToFloat", *_DIVISIONS))
        fixed = set().union(*(x.free_symbols for x in floats)) or fact.free_symbols
        names = sorted(set().union(*(dims.symbols(self.symbols[x]) for x in fixed)))
        values = {x: sympy.Integer(dims.evaluate(self.symbols[x], self.sizes)) for x in fixed}
        rest = self.conditions(fact.xreplace(values), source) if fixed < fact.free_symbols else []
        return [
            Condition(dims.symbol(name), "==", self.sizes[name], source) for name in names
        ] + rest

    def _comparison(self, fact: Any, source: str) -> Condition:
        if not fact.is_Relational:
            raise ValueError(f"{fact} is no comparison")
        (a, a_divisor), (b, b_divisor) = map(self._ratio, fact.args)
        left, right = a * b_divisor, b * a_divisor
        return {
            "==": Condition(left, "==", right, source),
            "!=": Condition(left, "!=", right, source),
            ">=": Condition(left, ">=", right, source),
            ">": Condition(left, ">=", right + 1, source),
            "<=": Condition(right, ">=", left, source),
            "<": Condition(right - 1, ">=", left, source),
        }[fact.rel_op]

    def _ratio(self, expression: Any) -> tuple[Dim, Dim]:
        """A numerator and a positive denominator, since sizes pass through floats at times."""
        if expression.is_Symbol:
            return self.symbols[expression], 1
        if expression.is_Rational or expression.is_Float:
            exact = sympy.Rational(expression)
            if exact.q <= _EXACT_DENOMINATOR:
                return int(exact.p), int(exact.q)
        kind = _kind(expression)
        if kind in _ROUNDINGS and (scaled := self._scaled(kind, *expression.args)) is not None:
            return scaled, 1
        parts = [self._ratio(x) for x in expression.args]
        # `ceil` of a rounded quotient can be one off after any more than adding a whole number.
        fractions = [denominator for _, denominator in parts if denominator != 1]
        rounds_again = kind in ("Mul", *_DIVISIONS) or (kind == "Add" and len(fractions) > 1)
        if rounds_again and any(map(_is_rounded, fractions)):
            raise ValueError(f"{expression} is rounded more than once")
        whole = [numerator for numerator, denominator in parts if denominator == 1]
        match kind, parts:
            case "Add", _:
                return reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), parts)
            case "Mul", _:
                return dims.product(x[0] for x in parts), dims.product(x[1] for x in parts)
            case (("Pow" | "PowByNatural"), [(base, 1), (int() as power, 1)]) if power >= 0:
                return dims.product([base] * power), 1
            case (("FloorDiv" | "CleanDiv"), [(a, 1), (b, 1)]):
                return a // b, 1
            case (("Mod" | "PythonMod"), [(a, 1), (b, 1)]):
                return a % b, 1
            case (("Min" | "Max"), _) if len(whole) == len(parts):
                return reduce(dims.minimum if kind == "Min" else dims.maximum, whole), 1
            case (("IntTrueDiv" | "FloatTrueDiv"), [(a, b), (c, d)]) if dims.is_nonnegative(c):
                return a * d, b * c
            case (("ToFloat" | "Identity"), [part]):
                return part
            case (("FloorToInt" | "floor"), [(a, b)]):
                return a // b, 1
            case "TruncToInt", [(a, b)] if dims.is_nonnegative(a):
                return a // b, 1
            case (("CeilToInt" | "ceiling"), [(a, b)]):
                return dims.ceil_divide(a, b), 1
            case "RoundToInt", [(a, b)]:  # Halves go to the even side.
                return dims.ceil_divide(2 * a - b, 4 * b) + (2 * a + b) // (4 * b), 1
        raise ValueError(f"{expression} is not a formula of sizes")

    def _scaled(self, rounding: str, product: Any) -> Dim | None:
        """A size times a float such as 0.7, if that is what is rounded."""
        factor, rest = product.as_coeff_Mul()
        if not factor.is_Float or _kind(rest) != "ToFloat" or factor <= 0:
            return None
        if not dims.is_nonnegative(size := self.dim(rest)):
            return None
        sign = -1 if rounding in ("CeilToInt", "ceiling") else 1
        return sign * scaled_down(size, sign * float(factor))


def _kind(expression: Any) -> str:
    return type(expression).__name__


def _is_rounded(denominator: Dim) -> bool:
    return not isinstance(denominator, int) or denominator.bit_count() != 1
