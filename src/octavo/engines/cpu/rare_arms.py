"""Finds the work that only the rare arm of a `rarely` needs, and that a branch can skip."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from octavo.program.expr import CHECKS, OPS, ROW_OPS, Expr, nodes

_SKIPPABLE = OPS.keys() - ROW_OPS.keys() - CHECKS.keys() - {"rarely"}


def rare_arms(roots: Sequence[Expr], varying: Collection[Expr]) -> dict[Expr, list[Expr]]:
    """For each `rarely` among the `varying` nodes, those of them that it alone needs, in order."""
    arms: dict[Expr, list[Expr]] = {}
    needed_by: dict[Expr, set[Expr | None]] = defaultdict(set, {root: {None} for root in roots})
    for node in reversed(nodes(roots)):
        owner, *others = needed_by[node]
        if others or node.op not in _SKIPPABLE or node not in varying:
            owner = None
        if owner is not None:
            arms.setdefault(owner, []).insert(0, node)
        for place, arg in enumerate(node.args):
            needed_by[arg].add(node if (node.op, place) == ("rarely", 1) else owner)
    return arms
