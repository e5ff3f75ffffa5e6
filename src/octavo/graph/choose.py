"""Giving each op a Choice: its pattern, and the dtypes on which QConfig and back end agree."""

import math
from dataclasses import replace

from torch.fx import GraphModule, Node

from octavo.config.agreement import agree, default_qconfig, precision_of
from octavo.config.backend import BackendConfig, ObservationType
from octavo.config.qconfig import DEFAULT, QConfig, QConfigMapping
from octavo.graph.choice import Choice
from octavo.graph.fold_batch_norm import fold_batch_norm
from octavo.graph.nodes import (
    aten,
    constant,
    is_float,
    is_weighted,
    op_label,
    op_names,
    weight_index,
)
from octavo.graph.patterns import Match, Matcher, folds_norm
from octavo.graph.requests import Entry, look_up
from octavo.graph.work import multiply_adds

_MASKED = -1e4


def choose(module: GraphModule, mapping: QConfigMapping, backend: BackendConfig) -> None:
    """Works in place, and folds each batch norm that a matched pattern holds."""
    entries = look_up(module.graph, mapping)
    matcher = Matcher(module, backend, entries)
    subject, fed = backend_subject(backend.name), _fed_by_data(module, entries)
    # Of two layers that meet in an add the later takes it, as both operands exist by then.
    heads = [*filter(is_weighted, reversed(entries)), *(node for node in entries if node in fed)]
    for head in heads:
        if head in matcher.taken:
            continue
        entry = entries[head]
        options = [(match.nodes, _agreed(match, entry, subject)) for match in matcher.matches(head)]
        if not options:
            options = [([head], Choice("", reason=f"{subject} {matcher.explain(head)}"))]
        nodes, choice = next((each for each in options if not each[1].reason), options[0])
        if entry.request is None:
            choice = choice.in_float(f"{entry} is None. Give it a QConfig there to quantize it.")
        elif is_weighted(head) and (flaw := _weight_flaw(module, head)):
            choice = replace(choice.in_float(flaw), offers=())
        elif entry.request is DEFAULT and choice.dtypes.output and _adds_mask(module, nodes, fed):
            choice = choice.in_float("it seems to add a mask. Give it a QConfig to quantize it.")
        elif choice.qconfig.output_activation and not choice.dtypes.output:
            reason = f"{subject} writes its output in float, so output_activation is not used."
            choice = replace(choice, reason=reason)
        matcher.taken.update(nodes)
        head.meta["choice"] = replace(
            choice,
            op="+".join(map(op_label, nodes)),
            length=len(nodes) - folds_norm(nodes),
            fixed=entry.request is not DEFAULT,
            multiply_adds=multiply_adds(head),
        )
        if folds_norm(nodes):
            fold_batch_norm(module, *nodes[:2])


def backend_subject(name: str) -> str:
    return f'back end "{name}"' if name else "the back end"


def _fed_by_data(module: GraphModule, entries: dict[Node, Entry]) -> set[Node]:
    """Ops downstream of a float input or a weight. The others build masks and positions."""
    fed: set[Node] = set()
    for node in module.graph.nodes:
        is_origin = is_weighted(node) or (node.op == "placeholder" and is_float(node))
        if is_origin or (node in entries and not fed.isdisjoint(node.all_input_nodes)):
            fed.add(node)
    return fed


def _adds_mask(module: GraphModule, nodes: list[Node], fed: set[Node]) -> bool:
    """A mask's huge negative values would leave no integers for the scores beside them."""
    adds = (node for node in nodes if "add" in op_names(node))
    operands = (x for add in adds for x in add.all_input_nodes if is_float(x) and x not in fed)
    values = (constant(module, operand) for operand in operands)
    return any(value is None or (value <= _MASKED).any() for value in values)


def _agreed(match: Match, entry: Entry, subject: str) -> Choice:
    observation, offers = match.config.observation_type, tuple(match.config.dtype_configs)
    weighted = is_weighted(match.nodes[0])
    if observation is ObservationType.INPUT_OUTPUT_NOT_OBSERVED:
        return Choice("", reason=f"{subject} marks it INPUT_OUTPUT_NOT_OBSERVED.")
    offers = tuple(
        offer
        for offer in offers
        if (match.nodes[0].target is aten.linear.default or not offer.is_dynamic)
        and (match.nodes[0].target is not aten.embedding.default or not offer.input)
    )
    shares = observation is ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT and not weighted
    choice = Choice("", offers=offers, shares_observer=shares)
    if isinstance(entry.request, QConfig):
        qconfig, verdict = entry.request, agree(entry.request, offers, weighted)
    elif len(offers) > 1 and precision_of(offers[0], weighted) == "float":
        how = "a QConfig" if offers[1].input else "QConfig(weight=...)"
        return choice.in_float(f"{subject} runs it in float by default. Map it to {how} to change.")
    else:
        qconfig = default_qconfig(offers[0]) if offers else QConfig()
        verdict = agree(qconfig, offers[:1], weighted)
    if isinstance(verdict, str):
        return choice.in_float(f"{subject} {verdict}")
    return replace(choice, dtypes=verdict, qconfig=qconfig)


def _weight_flaw(module: GraphModule, node: Node) -> str | None:
    weight = constant(module, node.args[weight_index(node)])
    if weight is None:
        return "its weight is computed as the model runs. Only a constant one can be quantized."
    if weight.dim() < 2 or weight.numel() == 0:
        return f"its weight has the shape {tuple(weight.shape)}, which is no matrix."
    if not math.isfinite(weight.amax().item() - weight.amin().item()):
        return "its weight holds inf or NaN, which no integer can stand for."
    return None
