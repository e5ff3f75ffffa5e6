"""Rotating each block of 16 channels by Hadamard's matrix, in plain ATen ops.

The matrix holds 1 and -1, and is its own inverse but for a factor of 16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from octavo.graph import nodes
from octavo.graph.nodes import aten
from octavo.program.expr import HADAMARD_BLOCK as BLOCK

_CHAIN = aten.unflatten.int, aten.matmul.default, aten.flatten.using_ints
_SIGNS = [[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]


def rotated(x: Tensor) -> Tensor:
    """Along the last axis."""
    return (x.unflatten(-1, (-1, BLOCK)) @ x.new_tensor(_SIGNS)).flatten(-2)


def unrotated(x: Tensor) -> Tensor:
    return rotated(x).div_(BLOCK)


def insert_rotation(module: GraphModule, x: Node, before: Node) -> Node:
    signs = torch.tensor(_SIGNS, dtype=torch.float32)
    matrix, result = nodes.add_constant(module, f"{x.name}_hadamard", signs, before), x
    blocks = [x.meta["shape"][-1] // BLOCK, BLOCK]
    operands: list[tuple[Argument, ...]] = [(-1, blocks), (matrix,), (-2,)]
    for op, rest in zip(_CHAIN, operands, strict=True):
        with module.graph.inserting_before(before):
            result = nodes.tag(module.graph.call_function(op, (result, *rest)), x, torch.float32)
        for key in result.meta.keys() & {"shape", "dims"} if op is not _CHAIN[-1] else ():
            result.meta[key] = (*result.meta[key][:-1], *blocks)
    return result


def rotation_from(start: Node) -> list[Node]:
    """The nodes of the rotation that begins with this one, or none."""
    chain: list[Any] = [start]
    while len(chain) < len(_CHAIN) and (user := nodes.only_user(chain[-1])):
        chain.append(user)
    if tuple(node.target for node in chain) != _CHAIN:
        return []
    blocks, product, flat = chain
    module: Any = start.graph.owning_module
    matrix = nodes.constant(module, product.args[1])
    is_last_axis = (blocks.args[1], blocks.args[2][1:], flat.args[1:]) == (-1, [BLOCK], (-2,))
    is_hadamard = (
        matrix is not None and matrix.shape == (BLOCK, BLOCK) and matrix.tolist() == _SIGNS
    )
    return chain if is_last_axis and is_hadamard else []
