"""Copying a graph without its weights."""

import copy
from typing import TypeVar

from torch.fx import GraphModule

Module = TypeVar("Module", bound=GraphModule)


def copy_sharing_constants(module: Module) -> Module:
    """Passes replace a constant and never write to it, so copies can hold the same tensors."""
    return copy.deepcopy(module, {id(each): each for each in module.buffers(recurse=False)})
