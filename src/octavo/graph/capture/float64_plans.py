"""Which of a graph's float64 ops could compute in float32.

Layers with weights do, so that they can be quantized. What they give is *coarse*: it has none of
the digits that float32 lacks. Ordinary ops between layers keep it so, and follow them into
float32. All else stays in float64, and so does whatever leads up to it from the last product.
"""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
_ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = _names(f"linear convolution embedding matmul mm bmm addmm {_ATTENTION}") | _RECURRENT
# Each element of their result is an operand's, or a given number.
_SELECTING = _names("""
    _to_copy cat constant_pad_nd copy empty flip full full_like gather index index_select pad
    pixel_shuffle pixel_unshuffle repeat reshape scalar_tensor select_scatter slice_scatter tril
    triu where clamp maximum minimum
""")
_ADDING = _names("add sub")
_ORDINARY = _ADDING | _names("""
    abs neg mul div pow sqrt rsqrt relu hardtanh leaky_relu prelu elu gelu silu mish softplus
    sigmoid tanh erf hardsigmoid hardswish softmax _softmax log_softmax _log_softmax
    layer_norm group_norm rms_norm batch_norm _native_batch_norm_legit linalg_vector_norm
    sum mean var amax amin max min argmax argmin topk sort lt le gt ge
""")
_ORDINARY_FAMILIES = ("max_pool", "avg_pool", "adaptive_avg_pool", "_adaptive_avg_pool", "upsample")
_DWARFING = 2.0**10  # Beside an operand that much larger, float32 leaves a coarse one 14 bits.


@dataclass(frozen=True)
class Seen:
    """What a node gave on the example: its dtypes, and its largest float64 magnitude."""

    dtypes: frozenset[torch.dtype]
    peak: float


class Planner:
    """`doubles` are the ops that read or give float64, in order."""

    def __init__(self, seen: Mapping[Node, Seen]) -> None:
        self.seen = seen
        self.doubles = [
            node
            for node in seen
            if node.op == "call_function"
            and _name(node) != "sym_size"
            and node.target is not operator.getitem
            and any(map(self.is_double, (node, *node.all_input_nodes)))
        ]
        self.layers = [node for node in self.doubles if _has_weights(node)]
        self._after_a_layer = {user for layer in self.layers for user in layer.users}
        for node in seen:
            if node in self._after_a_layer:
                self._after_a_layer.update(node.users)

    def is_double(self, node: Node) -> bool:
        return torch.float64 in self.seen[node].dtypes

    def plans(self) -> Iterator[set[Node]]:
        """Sets of ops to narrow, from the fastest to one that changes no result."""
        yield self._plan(self.layers, ordinary_too=True)
        yield self._plan(self.layers, ordinary_too=False)
        yield self._plan([x for x in self.layers if x in self._after_a_layer], ordinary_too=False)
        yield self._plan([], ordinary_too=False)

    def _plan(self, layers: list[Node], ordinary_too: bool) -> set[Node]:
        coarse, mixed = set(layers), set[Node]()  # The mixed also pass on data as it was given.
        for node in self.doubles if ordinary_too else ():
            if self._widens(node) and node in self._after_a_layer:  # As after a norm in float32.
                coarse.add(node)
            elif self._stays_coarse(node, coarse):
                coarse.add(node)
                given = (x for x in self._operands(node) if x in mixed or x not in coarse)
                if _is_selecting(node) and any(x.op != "get_attr" for x in given):
                    mixed.add(node)
        narrow: set[Node] = set()
        for node in reversed(self.doubles):
            may_leave = self._widens(node) or (node in coarse and node not in mixed)
            is_tolerated = all(
                may_leave if x.op == "output" else x in narrow for x in _readers(node)
            )
            if (
                self._gives_singles(node)
                or (node in coarse and (_name(node) in _PRODUCTS or not self.is_double(node)))
                or (is_tolerated and (node in coarse or self._only_selects(node)))
            ):
                narrow.add(node)
        return narrow

    def _widens(self, node: Node) -> bool:
        return _name(node) == "_to_copy" and self._gives_singles(node.all_input_nodes[0])

    def _gives_singles(self, node: Node) -> bool:
        return torch.float32 in self.seen[node].dtypes and not self.is_double(node)

    def _only_selects(self, node: Node) -> bool:
        is_real = not any(self.seen[x].dtypes & {torch.complex128} for x in node.all_input_nodes)
        return _is_selecting(node) and self.is_double(node) and is_real

    def _operands(self, node: Node) -> list[Node]:
        return [maker(x) for x in node.all_input_nodes if self.is_double(x)]

    def _stays_coarse(self, node: Node, coarse: set[Node]) -> bool:
        name, operands = _name(node), self._operands(node)
        if coarse.isdisjoint(operands) or _has_weights(node) or node.kwargs.get("rounding_mode"):
            return False
        selects = self._only_selects(node)
        if not (selects or name in _ORDINARY | _PRODUCTS or name.startswith(_ORDINARY_FAMILIES)):
            return False
        if only_weighs_scores(node):
            return True
        others = [self.seen[x].peak for x in operands if x not in coarse]
        if selects or name in _ADDING:  # An int among a selection's arguments is an axis.
            kinds = float if selects else (float, int)
            others += [abs(x) for x in node.args if isinstance(x, kinds) and math.isfinite(x)]
        peak = max(self.seen[x].peak for x in operands if x in coarse)
        return max(others, default=0) <= _DWARFING * peak


def maker(node: Node) -> Node:
    """The op whose result, or one of whose results, `node` is."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def only_weighs_scores(node: Node) -> bool:
    """Whether the op is on the way into a softmax, where a huge operand is a mask."""
    if _name(node) in (_ATTENTION, "softmax", "_softmax"):
        return True
    is_passed_on = _is_selecting(node) or _name(node) == "add"
    return is_passed_on and all(map(only_weighs_scores, _readers(node)))


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _is_selecting(node: Node) -> bool:
    return _name(node) in _SELECTING or getattr(node.target, "is_view", False)


def _has_weights(node: Node) -> bool:
    index = {"linear": 1, "convolution": 1, "embedding": 0}.get(_name(node))
    if index is None:
        return _name(node) in _RECURRENT
    return isinstance(weight := node.args[index], Node) and weight.op == "get_attr"


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if user.target is operator.getitem:
            yield from _readers(user)
        elif _name(user) != "sym_size":
            yield user
