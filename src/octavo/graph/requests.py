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

    rank: tuple[int, ...]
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
    matches: list[tuple[Node, list[Entry]]] = []
    types: dict[str, type] = {}
    for graph in graphs:
        matches += _matches(graph, mapping)
        types |= _module_types(graph)
    used = {(entry.table, entry.key) for _, entries in matches for entry in entries}
    for table in _TABLES[mapping.allow_absent_types :]:
        for key in getattr(mapping, table):
            if (table, key) not in used:
                hint = _hint(table, key, [node for node, _ in matches], types)
                raise OctavoError(
                    f"QConfigMapping's {table}[{_show(key)}] matches no layer of the model.{hint}"
                )


def _matches(graph: Graph, mapping: QConfigMapping) -> Iterator[tuple[Node, list[Entry]]]:
    calls: Counter[Any] = Counter()
    types = _module_types(graph)
    for node in graph.nodes:
        if node.op != "call_function" or not gives_floats(node):
            continue
        paths = _lineage(node)
        ranks: dict[tuple[str, Any], tuple[int, ...]] = {}
        for key in mapping.object_type:
            if rank := _type_rank(node, key, [types.get(path, object) for path in paths]):
                ranks["object_type", key] = rank
        for order, key in enumerate(mapping.module_name_regex):
            if any(re.match(key, path) for path in paths[1:] or paths):
                ranks["module_name_regex", key] = (-order,)
        for depth, path in enumerate(paths):
            if path in mapping.module_name:
                ranks["module_name", path] = (depth,)
        for key in mapping.call_index:
            if len(key) == 2 and key == (paths[-1], node.meta.get("call_index")):
                ranks["call_index", key] = (1,)
            elif len(key) == 3 and key[0] == _caller(node) and _is_op(node, key[1]):
                if calls[key] == key[2]:
                    ranks["call_index", key] = (0,)
                calls[key] += 1
        entries = [
            Entry((_TABLES.index(table), *rank), table, key, getattr(mapping, table)[key])
            for (table, key), rank in ranks.items()
        ]
        yield node, [Entry((-1, 0), "global_qconfig", None, mapping.global_qconfig), *entries]


def _module_types(graph: Graph) -> dict[str, type]:
    return getattr(graph.owning_module, "meta", {}).get("module_types", {})


def _type_rank(node: Node, key: Any, around: list[type]) -> tuple[int, ...]:
    """Its own module's class beats its op, and that the classes `around` it. Empty for no match.

    Among classes, the nearest parent wins, and then the nearest base class.
    """
    if _is_class(node, key):
        return 2, len(key.__mro__)
    if _is_op(node, key):
        return 1, -isinstance(key, type)
    if not isinstance(key, type):
        return ()
    depths = [depth for depth, kind in enumerate(around) if issubclass(kind, key)]
    return (0, depths[-1], len(key.__mro__)) if depths else ()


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


def _hint(table: str, key: Any, nodes: list[Node], types: dict[str, type]) -> str:
    paths = {path for node in nodes for path in _lineage(node)}
    if key in types.values() or (table == "module_name" and key in types):
        return (
            " That module leaves no op to quantize: it is never called, gives a constant, or "
            "passes its input on, as dropout does. Remove the entry."
        )
    if table == "object_type":
        classes = (types[path] for path in paths & types.keys())
        return nearest(spell(key), [*map(op_label, nodes), *map(spell, classes)])
    if table == "call_index" and key[0] in paths:
        return " That module makes no such call. Calls count from 0."
    return nearest(key[0] if table == "call_index" else key, paths - {""})
