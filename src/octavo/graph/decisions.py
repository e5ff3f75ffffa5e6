"""Reading the report off an observed or a reference graph."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from octavo.config.agreement import precision_of
from octavo.graph.choice import Choice
from octavo.graph.flow import integer_flow
from octavo.graph.nodes import is_layout, is_weighted
from octavo.graph.stage import require_stage, stage_of
from octavo.graph.work import mean_multiply_adds
from octavo.program.dims import Sizes
from octavo.report.decisions import LayerReport, Report

_HELD_BACK = "The layers that the qconfig decided keep the output below its floor."


def build_report(graph: GraphModule) -> Report:
    """One row for each call of a layer. The other ops of one module's call share a row,
    and so do its products of two activations.

    Ops that only move values are left out, unless the back end lists a kernel for them.
    """
    require_stage(graph, "observed", "reference")
    choices = {node: node.meta["choice"] for node in graph.graph.nodes if "choice" in node.meta}
    if stage_of(graph) == "observed":
        flow = integer_flow(graph.graph)
        choices = {group.head: flow.outcome(group) for group in flow.groups}
    rows: dict[Any, list[tuple[Node, Choice]]] = {}
    for node, choice in choices.items():
        if is_weighted(node):
            rows[node] = [(node, choice)]
        elif not is_layout(node) or any(offer.output for offer in choice.offers):
            call = node.meta["path"], node.meta["call_index"]
            is_product = choice.multiply_adds > 0
            rows.setdefault((call, choice.dtypes, choice.reason, is_product), []).append(
                (node, choice)
            )
    notes, sizes = tuple(graph.meta.get("notes", ())), graph.meta.get("sizes", ())
    notes += (_HELD_BACK,) * graph.meta.get("is_held_back", False)
    return Report(tuple(_layer_report(row, sizes) for row in rows.values()), notes=notes)


def _layer_report(row: list[tuple[Node, Choice]], sizes: Sequence[Sizes]) -> LayerReport:
    node, choice = row[0]
    name = node.meta["path"]
    op = ", ".join(dict.fromkeys(each.op for _, each in row))
    precision = precision_of(choice.dtypes, is_weighted(node))
    work = sum(mean_multiply_adds(each, sizes) for each, _ in row)
    return LayerReport(name, op, precision, choice.reason, choice.sqnr_db, work)
