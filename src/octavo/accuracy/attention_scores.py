"""Finding the attention whose products may be int16. The guard cannot: its graph has only floats.

A large bias on a key says nothing about the key, but coarsens its steps, and a large query then
magnifies the error. One channel of the values can drown the others in the same way.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from octavo.accuracy.running import Inputs, run_as_far_as
from octavo.graph.nodes import aten
from octavo.graph.ops import peak_scales
from octavo.program.attention import LARGEST_VALUE, largest_word

_MOST_NOISE = 1e-6  # Of the result's power: little even beside an int16 layer's rounding.
_MOST_VALUE_NOISE = 1e-5  # Of each channel's variance, on average.


def note_integer_scores(module: GraphModule, pieces: Sequence[Inputs]) -> None:
    attend = aten.scaled_dot_product_attention.default
    attentions = module.graph.find_nodes(op="call_function", target=attend)
    keywords = {x: None for node in attentions for x in node.kwargs.values() if isinstance(x, Node)}

    def watch(node: Node, args: tuple[Any, ...], exact: Any) -> Any:
        if node in keywords:
            keywords[node] = exact
        if node.target is attend and args[0].numel() and args[1].numel():
            options = map_arg(node.kwargs, keywords.get)
            query, key, value, *rest = args
            words = (_rounded(x, largest_word(key.shape[-1])) for x in (query, key))
            noise = (attend(*words, value, *rest, **options) - exact).square().nansum()
            _note(node, "integer_scores", noise <= _MOST_NOISE * exact.square().nansum())
            noises = (_rounded(value, LARGEST_VALUE) - value).square().nanmean(-2)
            spreads = (value - value.nanmean(-2, keepdim=True)).square().nanmean(-2)
            _note(node, "integer_values", (noises / spreads).nanmean() <= _MOST_VALUE_NOISE)
        return exact

    for piece in pieces if attentions else ():
        run_as_far_as(attentions[-1], module, piece, watch)


def _note(node: Node, permission: str, is_fine: Tensor) -> None:
    node.meta[permission] = bool(is_fine) and node.meta.get(permission, True)


def _rounded(rows: Tensor, largest: int) -> Tensor:
    scales = peak_scales(rows, largest)
    return (rows / scales).round() * scales
