"""Finding the attention whose scores may be int16. The guard cannot: its graph has only floats.

A large bias on a key says nothing about the key, but coarsens its steps, and a large query then
magnifies the error.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from octavo.accuracy.running import Inputs, run_as_far_as
from octavo.graph.nodes import aten
from octavo.graph.ops import peak_scales
from octavo.program.attention import largest_word

_MOST_NOISE = 1e-6  # Of the result's power: little even beside an int16 layer's rounding.


def note_integer_scores(module: GraphModule, pieces: Sequence[Inputs]) -> None:
    attend = aten.scaled_dot_product_attention.default
    attentions = module.graph.find_nodes(op="call_function", target=attend)
    keywords = {x: None for node in attentions for x in node.kwargs.values() if isinstance(x, Node)}

    def watch(node: Node, args: tuple[Any, ...], exact: Any) -> Any:
        if node in keywords:
            keywords[node] = exact
        if node.target is attend and args[0].numel() and args[1].numel():
            options = map_arg(node.kwargs, keywords.get)
            errors = attend(*map(_rounded, args[:2]), *args[2:], **options) - exact
            is_fine = bool(errors.square().nansum() <= _MOST_NOISE * exact.square().nansum())
            node.meta["integer_scores"] = is_fine and node.meta.get("integer_scores", True)
        return exact

    for piece in pieces if attentions else ():
        run_as_far_as(attentions[-1], module, piece, watch)


def _rounded(rows: Tensor) -> Tensor:
    scales = peak_scales(rows, largest_word(rows.shape[-1]))
    return (rows / scales).round() * scales
