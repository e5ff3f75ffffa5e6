"""Sizes that are known only once the inputs are.

A `Dim` is an int or a `Formula`: a polynomial, kept in a normal form, over named input sizes and
over the floor divisions, minima and maxima of other dims. Equal polynomials compare equal, so most
facts about shapes are settled when a model is lowered. The rest become `Condition`s, which are
checked once for each new input shape.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from octavo.errors import OctavoError

_MOST_TERMS, _HIGHEST_DEGREE = 256, 12

# A zero divisor comes only from an empty tensor, whose steps are skipped.
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
}


class Formula:
    """A sum of integer multiples of products of atoms. Build one from `symbol` with operators."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Formula, (self.terms,)  # String hashes differ between processes.

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Formula) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, int | Formula) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, int | Formula) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return self.spelled(_show)

    def spelled(self, show: Callable[[Atom], str]) -> str:
        products = [
            "*".join(([str(factor)] if factor != 1 or not atoms else []) + [*map(show, atoms)])
            for atoms, factor in reversed(self.terms)
        ]
        return " + ".join(products).replace("+ -", "- ")


Dim: TypeAlias = int | Formula
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[str, int]
Atom: TypeAlias = str | tuple[str, Dim, Dim]
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Condition:
    """`left relation right` must hold of the input sizes. `source` says what needs it."""

    left: Dim
    relation: Literal["==", "!=", ">="]
    right: Dim
    source: str = ""

    def holds(self, sizes: Sizes) -> bool:
        compare = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}[self.relation]
        return bool(compare(evaluate(self.left, sizes), evaluate(self.right, sizes)))

    def always_holds(self) -> bool:
        gap = self.left - self.right
        if self.relation == ">=":
            return is_nonnegative(gap)
        return isinstance(gap, int) and (gap == 0) == (self.relation == "==")


def symbol(name: str) -> Formula:
    """The size of an input's axis, which is zero or more."""
    return Formula((((name,), 1),))


def symbol_name(dim: Dim) -> str | None:
    """The name of `dim` if it is a bare symbol."""
    match _terms(dim):
        case (((str() as name,), 1),):
            return name
    return None


def symbols(dim: Dim) -> set[str]:
    found: set[str] = set()
    for atoms, _ in _terms(dim):
        for atom in atoms:
            found |= {atom} if isinstance(atom, str) else symbols(atom[1]) | symbols(atom[2])
    return found


def can_cut(shapes: Iterable[Shape], name: str) -> bool:
    """Whether that symbol is in no shape but as the size of one axis."""
    holders = ([size for size in shape if name in symbols(size)] for shape in shapes)
    return all(sizes in ([], [symbol(name)]) for sizes in holders)


def evaluate(dim: Dim, sizes: Sizes) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for atoms, product in dim.terms:
        for atom in atoms:
            if isinstance(atom, str):
                product *= sizes[atom]
            else:
                product *= _OPERATORS[atom[0]](evaluate(atom[1], sizes), evaluate(atom[2], sizes))
        total += product
    return total


@lru_cache(maxsize=4096)
def typical(dim: Dim) -> int:
    """A value for choices that affect speed alone, such as the order of loops."""
    if isinstance(dim, int):
        return dim
    return max(1, evaluate(dim, dict.fromkeys(symbols(dim), 1 << 14)))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def fixed(dim: Dim) -> int:
    """A size that the verifier has shown not to depend on the input."""
    assert isinstance(dim, int)
    return dim


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a):
        return a
    return b if is_nonnegative(a - b) else _atom("min", *sorted((a, b), key=repr))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a):
        return b
    return a if is_nonnegative(a - b) else _atom("max", *sorted((a, b), key=repr))


def is_nonnegative(dim: Dim) -> bool:
    """True only if `dim` is zero or more for all input sizes."""
    return all(factor >= 0 and all(map(_atom_nonnegative, atoms)) for atoms, factor in _terms(dim))


def is_at_most_one(dim: Dim) -> bool:
    """Whether `dim` is `minimum(1, something)`, as the length of a slice of one place is."""
    match _terms(dim):
        case (((("min", a, b),), 1),):
            return 1 in (a, b)
    return False


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if the polynomial `b` divides the polynomial `a`."""
    if b == 0:
        return None
    divisor_atoms, divisor = _terms(b)[-1]
    quotient: Dim = 0
    while a != 0:
        atoms, factor = _terms(a)[-1]
        rest = list(atoms)
        for atom in divisor_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor:
            return None
        term = _normalize({tuple(rest): factor // divisor})
        quotient, a = quotient + term, a - term * b
    return quotient


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Formula):
        return dim.terms
    return (((), dim),) if dim else ()


def _normalize(terms: Mapping[Monomial, int]) -> Dim:
    """Order the terms by degree, then by name, so that the last one leads in long division."""
    kept = [(atoms, factor) for atoms, factor in terms.items() if factor]
    if not any(atoms for atoms, _ in kept):
        return sum(factor for _, factor in kept)
    return Formula(tuple(sorted(kept, key=lambda term: (len(term[0]), [*map(_show, term[0])]))))


@lru_cache(maxsize=16384)
def _add(a: Dim, b: Dim) -> Dim:
    terms = dict(_terms(a))
    for atoms, factor in _terms(b):
        terms[atoms] = terms.get(atoms, 0) + factor
    return _normalize(terms)


@lru_cache(maxsize=16384)
def _multiply(a: Dim, b: Dim) -> Dim:
    if len(_terms(a)) * len(_terms(b)) > 16 * _MOST_TERMS:  # Products of products would not end.
        raise OctavoError("A size in the model is too long a formula. Fix some input sizes.")
    terms: dict[Monomial, int] = {}
    for left, left_factor in _terms(a):
        for right, right_factor in _terms(b):
            atoms = tuple(sorted(left + right, key=_show))
            terms[atoms] = terms.get(atoms, 0) + left_factor * right_factor
    return _normalize(terms)


@lru_cache(maxsize=4096)
def _floor_divide(a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if not isinstance(b, int) or b <= 0:
        return _atom("//", a, b)
    # Whole multiples move out, so that sizes reached by different convolutions compare equal.
    whole = _normalize({atoms: factor // b for atoms, factor in _terms(a)})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for atoms, factor in rest.terms if atoms))
    rest, b = _normalize({atoms: factor // common for atoms, factor in rest.terms}), b // common
    offset = dict(_terms(rest)).get((), 0)
    match _terms(rest - offset):
        case (((("//", inner, int() as divisor),), 1),) if divisor > 0:
            return whole + (inner + offset * divisor) // (divisor * b)
    return whole + _atom("//", rest, b)


def _atom(kind: str, a: Dim, b: Dim) -> Formula:
    return Formula(((((kind, a, b),), 1),))


def _atom_nonnegative(atom: Atom) -> bool:
    if isinstance(atom, str):
        return True
    return (any if atom[0] == "max" else all)(map(is_nonnegative, atom[1:]))


@lru_cache(maxsize=4096)
def _show(atom: Atom) -> str:
    if isinstance(atom, str):
        return atom
    kind, a, b = atom
    return f"(({a}) // ({b}))" if kind == "//" else f"{kind}({a}, {b})"


def to_data(dim: Dim) -> Any:
    """An int, or a list of terms `[factor, atom, ...]`. An atom is a name or `[kind, a, b]`."""
    if isinstance(dim, int):
        return dim
    return [
        [factor, *(a if isinstance(a, str) else [a[0], *map(to_data, a[1:])] for a in atoms)]
        for atoms, factor in dim.terms
    ]


def from_data(data: Any) -> Dim:
    """Undo `to_data`. Raises ValueError for anything else."""
    if type(data) is int and abs(data) < 2**63:
        return data
    if not isinstance(data, list) or len(data) > _MOST_TERMS:
        raise ValueError("a size is neither an integer nor a short formula")
    terms: dict[Monomial, int] = {}
    for factor, *atoms in data:
        if type(factor) is not int or abs(factor) >= 2**63 or len(atoms) > _HIGHEST_DEGREE:
            raise ValueError("a size has a malformed term")
        terms[tuple(sorted(map(_atom_from_data, atoms), key=_show))] = factor
    return _normalize(terms)


def _atom_from_data(data: Any) -> Atom:
    if isinstance(data, str):
        return data
    kind, a, b = data
    if kind not in _OPERATORS:
        raise ValueError(f"a size uses the unknown operator {kind!r}")
    return kind, from_data(a), from_data(b)
