"""Copy a model, so that the user's own is never run or changed."""

import copy
import gc
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from octavo.graph.capture.values import own_copy

_LIBRARIES = ("torch", "transformers", "octavo")


def private_copy(model: nn.Module) -> nn.Module:
    """A copy on the CPU in eval mode."""
    private = copy_module(model)
    private.cpu().eval()
    for parameter in private.parameters():
        parameter.requires_grad, parameter.grad = False, None
    return private


def copy_module(
    model: nn.Module,
    share_parameters: bool = False,
    replacing: Mapping[nn.Module, nn.Module] | None = None,
) -> nn.Module:
    """Attributes that cannot be copied, such as locks and open files, are shared."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    # The older weight_norm leaves a computed tensor behind, which deepcopy refuses.
    memo = {id(x): own_copy(x) for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    memo |= {id(old): new for old, new in (replacing or {}).items()}
    if share_parameters:
        memo |= {id(x): x for x in model.parameters()}
    parts = {id(x) for x in (*attributes, *model.modules())}
    hooked = (hooks[key] for _, hooks, key in custom_hooks(model))
    memo |= {id(x): x for x in hooked if id(x) not in parts}
    try:
        twin = copy.deepcopy(model, copies := dict(memo))
    except (TypeError, RuntimeError, copy.Error):
        own = {id(x): x for x in (*model.modules(), *model.parameters(), *model.buffers())}
        shared = {id(x): x for x in attributes if not _can_copy(x, own | memo)}
        twin = copy.deepcopy(model, copies := shared | memo)
    for _, hooks, key in custom_hooks(model):
        if id(hooks) in copies:
            copies[id(hooks)][key] = _rebound(hooks[key], copies)
    return twin


def custom_hooks(model: nn.Module) -> Iterator[tuple[str, dict[int, Any], int]]:
    """The module's path, the table and the key of each forward hook that is not a library's."""
    for path, module in model.named_modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            yield from ((path, hooks, key) for key in hooks if not is_from_a_library(hooks[key]))


def is_from_a_library(function: Any) -> bool:
    """Their hooks are a part of how a model computes."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


def _rebound(hook: Any, copies: dict[int, Any]) -> Any:
    """The hook with the copy's objects for the model's, and all else shared.

    `deepcopy` would leave a closure with the model, and take a method from the user's recorder.
    """

    def copied(value: Any) -> Any:
        return copies.get(id(value), value)

    def is_copied(value: Any) -> bool:
        return copied(value) is not value

    if is_copied(hook):
        return copied(hook)
    if isinstance(hook, MethodType):
        return MethodType(hook.__func__, _rebound(hook.__self__, copies))
    if isinstance(hook, partial):
        keywords = {name: copied(value) for name, value in hook.keywords.items()}
        return partial(_rebound(hook.func, copies), *map(copied, hook.args), **keywords)
    if isinstance(hook, FunctionType):
        values = [gc.get_referents(cell) for cell in hook.__closure__ or ()]
        defaults = hook.__defaults__ or ()
        if not any(map(is_copied, chain(defaults, *values))):
            return hook
        cells = tuple(
            CellType(*map(copied, held)) if any(map(is_copied, held)) else cell
            for cell, held in zip(hook.__closure__ or (), values, strict=True)
        )
        twin = FunctionType(
            hook.__code__, hook.__globals__, None, tuple(map(copied, defaults)), cells
        )
        twin.__kwdefaults__ = hook.__kwdefaults__
        return twin
    if not any(map(is_copied, getattr(hook, "__dict__", {}).values())):
        return hook
    copies[id(hook)] = twin = copy.copy(hook)
    vars(twin).update({name: copied(value) for name, value in vars(hook).items()})
    return twin


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error):
        return False
    return True
