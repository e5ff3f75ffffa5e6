"""Looking up each node's QConfig in a QConfigMapping."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from octavo.config.operators import find_op_name, nearest, spell
from octavo.config.qconfig import QConfigMapping, Request
from octavo.errors import OctavoError
from octavo.graph.nodes import gives_floats, op_label, op_names

_TABLES = ("object_type", "module_name_regex", "module_name", "call_index")


class Entry(NamedTuple):
    """An entry of a mapping. Of those that match a node, the highest `rank` wins."""

    rank: tuple[int, int]
    table: str
    key: Any
    request: Request

    def __str__(self) -> str:
        return self.table if self.table == "global_qconfig" else f"{self.table}[{_show(self.key)}]"


def look_up(graph: Graph, mapping: QConfigMapping) -> dict[Node, Entry]:
    """The winning entry for each node that computes floats."""
    return {
        node: max(entries, key=lambda entry: entry.rank)
        for node, entries in _matches(graph, mapping)
    }


def check_entries(graphs: Iterable[Graph], mapping: QConfigMapping) -> None:
    """Raise for an entry that matches nothing in any of the graphs."""
    matches = [match for graph in graphs for match in _matches(graph, mapping)]
    used = {(entry.table, entry.key) for _, entries in matches for entry in entries}
    for table in _TABLES[mapping.allow_absent_types :]:
        for key in getattr(mapping, table):
            if (table, key) not in used:
                hint = _hint(table, key, [node for node, _ in matches])
                raise OctavoError(
                    f"QConfigMapping's {table}[{_show(key)}] matches no layer of the model.{hint}"
                )


def _matches(graph: Graph, mapping: QConfigMapping) -> Iterator[tuple[Node, list[Entry]]]:
    calls: Counter[Any] = Counter()
    for node in graph.nodes:
        if node.op != "call_function" or not gives_floats(node):
            continue
        paths = _lineage(node)
        ranks: dict[tuple[str, Any], int] = {}
        for key in mapping.object_type:
            if _is_class(node, key):
                ranks["object_type", key] = len(key.__mro__)  # The nearest base class wins.
            elif _is_op(node, key):
                ranks["object_type", key] = -isinstance(key, type)
        for order, key in enumerate(mapping.module_name_regex):
            if any(re.match(key, path) for path in paths[1:] or paths):
                ranks["module_name_regex", key] = -order
        for depth, path in enumerate(paths):
            if path in mapping.module_name:
                ranks["module_name", path] = depth
        for key in mapping.call_index:
            if len(key) == 2 and key == (paths[-1], node.meta.get("call_index")):
                ranks["call_index", key] = 1
            elif len(key) == 3 and key[0] == _caller(node) and _is_op(node, key[1]):
                if calls[key] == key[2]:
                    ranks["call_index", key] = 0
                calls[key] += 1
        entries = [
            Entry((_TABLES.index(table), rank), table, key, getattr(mapping, table)[key])
            for (table, key), rank in ranks.items()
        ]
        yield node, [Entry((-1, 0), "global_qconfig", None, mapping.global_qconfig), *entries]


def _lineage(node: Node) -> list[str]:
    """The root's path, and each path from there down to the node's module."""
    parts = [part for part in (node.meta.get("path") or "").split(".") if part]
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _caller(node: Node) -> str:
    """The module whose forward holds the call: for `self.fc(x)` that is `self`, not `fc`."""
    paths = _lineage(node)
    is_layer = find_op_name(node.meta.get("module_type")) in op_names(node)
    return paths[-2] if is_layer and len(paths) > 1 else paths[-1]


def _is_class(node: Node, key: Any) -> bool:
    return isinstance(key, type) and issubclass(node.meta.get("module_type") or object, key)


def _is_op(node: Node, key: Any) -> bool:
    """`nn.Linear` means every linear op, but a subclass of it means only its own instances."""
    if isinstance(key, type) and not key.__module__.startswith("torch.nn."):
        return _is_class(node, key) and find_op_name(key) in op_names(node)
    return find_op_name(key) in op_names(node)


def _show(key: Any) -> str:
    if isinstance(key, tuple):
        return ", ".join(map(_show, key))
    return repr(key) if isinstance(key, str) else spell(key)


def _hint(table: str, key: Any, nodes: list[Node]) -> str:
    if table == "object_type":
        classes = (node.meta.get("module_type") for node in nodes)
        return nearest(spell(key), [*map(op_label, nodes), *map(spell, filter(None, classes))])
    paths = {path for node in nodes for path in _lineage(node)}
    if table == "call_index" and key[0] in paths:
        return " That module makes no such call. Calls count from 0."
    return nearest(key[0] if table == "call_index" else key, paths - {""})
