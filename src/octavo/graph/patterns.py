"""Matching a back end's patterns, and saying why none matches."""

from collections import defaultdict
from typing import NamedTuple

from torch.fx import GraphModule, Node

from octavo.config.backend import BackendConfig, BackendPatternConfig
from octavo.config.built_in import BUILT_IN
from octavo.config.operators import spell
from octavo.graph.fold_batch_norm import why_not_foldable
from octavo.graph.nodes import aten, describe, is_weighted, op_label, op_names, readers
from octavo.graph.requests import Entry


class Match(NamedTuple):
    config: BackendPatternConfig
    nodes: list[Node]


class Matcher:
    """A pattern is a chain in which each op is the only reader of the one before."""

    def __init__(
        self, module: GraphModule, backend: BackendConfig, entries: dict[Node, Entry]
    ) -> None:
        self.taken: set[Node] = set()
        self._module, self._backend, self._entries = module, backend, entries
        self._by_first_op = defaultdict(list)
        for config in backend.configs:
            self._by_first_op[config.ops[0]].append(config)

    def matches(self, head: Node) -> list[Match]:
        """The patterns that start at `head`, longest first."""
        chain, _ = self._chain(head)
        configs = [each for each in self._starting_at(head) if _fit(each, chain) == len(each.ops)]
        return [Match(config, chain[: len(config.ops)]) for config in configs]

    def explain(self, head: Node) -> str:
        """Why nothing matches, as a phrase that follows the back end's name."""
        label, configs = op_label(head), self._starting_at(head)
        if not configs:
            hosts = [each for each in self._backend.configs if _has(each, head)]
            if self._backend in BUILT_IN.values():
                return "runs such ops in float."
            if hosts:
                return f"runs it only inside {_show(hosts[0])}. Add a pattern for {label} alone."
            return f"lists no pattern for {label}. Add one if the hardware can run it."
        chain, ending = self._chain(head)
        closest = max(reversed(configs), key=lambda config: _fit(config, chain))
        fit = _fit(closest, chain)
        fix = f"Add a pattern for {label} alone"
        if fit < len(chain):
            ending = f"{op_label(chain[fit - 1])} is followed by {describe(chain[fit])}"
            rest = chain[fit + 1 : fit + 2]
            whole = chain[: fit + 1] + [each for each in rest if _has(closest, each)]
            if not is_weighted(chain[fit]):
                fix = (
                    f"Add the pattern ({', '.join(map(op_label, whole))}), or one for {label} alone"
                )
        return f"runs it only as {_show(closest)}, but here {ending}. {fix}."

    def _starting_at(self, head: Node) -> list[BackendPatternConfig]:
        configs = [config for name in op_names(head) for config in self._by_first_op[name]]
        return sorted(configs, key=lambda config: -len(config.ops))

    def _chain(self, head: Node) -> tuple[list[Node], str]:
        """The nodes that could be fused to `head`, and what stands in the way of the next."""
        chain = [head]
        longest = max((len(config.ops) for config in self._starting_at(head)), default=0)
        while len(chain) <= longest:
            if obstacle := self._obstacle(chain):
                return chain, obstacle
            chain.append(readers(chain[-1])[0])
        return chain, ""

    def _obstacle(self, chain: list[Node]) -> str | None:
        head, last, users = chain[0], chain[-1], readers(chain[-1])
        if len(users) != 1:
            return f"the output of {describe(last)} has {len(users)} readers"
        (user,) = users
        if user not in self._entries:
            return f"nothing that could be fused follows {describe(last)}"
        if user in self.taken and not is_weighted(user):
            return f"{describe(user)} belongs to another pattern"
        ours, theirs = self._entries[head], self._entries[user]
        if theirs.request is None and ours.request is not None and theirs.rank >= ours.rank:
            return f"{theirs} keeps {describe(user)} in float"
        if folds_norm([*chain, user][:2]) and last is head:
            cause = why_not_foldable(self._module, head, user)
            return cause and f"{describe(user)} cannot be folded, as {cause}"
        return None


def folds_norm(nodes: list[Node]) -> bool:
    return is_weighted(nodes[0]) and len(nodes) > 1 and nodes[1].target is aten.batch_norm.default


def _fit(config: BackendPatternConfig, chain: list[Node]) -> int:
    """How many of the pattern's first ops the chain matches."""
    agreeing = [op in op_names(node) for op, node in zip(config.ops, chain, strict=False)]
    return [*agreeing, False].index(False)


def _has(config: BackendPatternConfig, node: Node) -> bool:
    return not set(config.ops[1:]).isdisjoint(op_names(node))


def _show(config: BackendPatternConfig) -> str:
    return f"({', '.join(map(spell, config.members))})"
