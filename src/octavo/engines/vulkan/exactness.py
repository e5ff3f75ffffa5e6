"""Decides which float operations must give the CPU's bits, and so are done in integers.

They are those that an integer depends on: a stored integer or bool, an index, a `floor` or an
`fmod`. What follows a sum of floats is left out, since its order differs from the CPU's anyway.
"""

from collections.abc import Sequence

from octavo.program.expr import REDUCTIONS, SCANS, Expr, nodes

_DEGREE, _LONGEST = 3, 16


def exact_nodes(roots: Sequence[Expr]) -> set[Expr]:
    found = nodes(roots)
    from_floats: set[Expr] = set()
    loose: set[Expr] = set()
    for node in found:
        if node.dtype == "float32" or from_floats.intersection(node.args):
            from_floats.add(node)
        is_sum = node in from_floats and node.op in ("total", *SCANS, *REDUCTIONS)
        if is_sum or loose.intersection(node.args):
            loose.add(node)
    ends = [root for root in roots if root.dtype != "float32"]
    ends += [x for x in found if x.op in ("floor", "nearest", "cast") and _rounds_a_float(x)]
    ends += [x for x in found if x.op == "fmod"]  # It jumps, as `floor` does.
    return set(nodes(end for end in ends if end not in loose))


def _rounds_a_float(node: Expr) -> bool:
    return node.args[0].dtype == "float32"


def is_small(node: Expr) -> bool:
    """Whether an integer is within 2^24, where every adapter converts it to a float exactly."""
    if node.op in ("add", "sub"):
        return all(map(_is_short, node.args))
    return _is_short(node)


def _is_short(node: Expr) -> bool:
    if node.op == "const":
        return abs(node.number) <= 2**23
    source = node.args[0] if node.op == "cast" else node
    return source.dtype in ("bool", "uint8", "int8", "int16")


def estimable(node: Expr) -> list[Expr] | None:
    """The terms of a `nearest` of a short polynomial, arguments first and the polynomial last.

    The adapter's own floats can estimate it. With factors below 2^32 and degree 3 at most, nothing
    overflows and a flushed denormal weighs nothing. Each of the `n` terms rounds by at most 2^-23
    here and 2^-24 on the CPU, so the two differ by less than `n * 2^-22` times the polynomial of
    the magnitudes, however the driver fuses and reorders. Only that near a tie is there a doubt.
    """
    if node.op != "nearest":
        return None
    (root,) = node.args
    if root.op == "select" and root.args[0].op == "eq":
        is_nan_guard = set(root.args[0].args) == {root.args[1]} and root.args[2].op == "const"
        root = root.args[1] if is_nan_guard else root  # A NaN is always in doubt.
    terms = nodes([root], lambda term: not is_operation(term))
    degrees: dict[Expr, int] = {}
    for term in terms:
        inner = [degrees[arg] for arg in term.args] if is_operation(term) else [1]
        degrees[term] = sum(inner) if term.op == "mul" else max(inner)
    uses = [arg for term in terms if is_operation(term) for arg in term.args]
    is_tree = len(uses) == len(set(uses))
    is_innermost = all(x.op != "nearest" for x in nodes([root]))
    fits = degrees[root] <= _DEGREE and 1 < len(terms) <= _LONGEST
    return terms if fits and is_tree and is_innermost else None


def is_operation(term: Expr) -> bool:
    return term.op in ("add", "sub", "mul")
