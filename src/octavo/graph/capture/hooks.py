"""Find the hooks that a graph cannot stand for, before a trace hands them its fake tensors.

A graph holds what a hook does to values, and what it keeps for the model's own forward to read.
"""

import gc
import io
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call
from octavo.graph.capture.copies import copy_module, custom_hooks, is_from_a_library
from octavo.graph.capture.errors import NotCapturable
from octavo.graph.capture.noise import repeatable_noise
from octavo.graph.capture.samples import output_tensors
from octavo.graph.capture.values import map_tensors, tensors_in

_MOST_OBJECTS = 200_000
_ATOMS = (type(None), bool, int, float, complex, str, bytes, ModuleType)
_OUTLETS = (io.IOBase, logging.Logger)


def check_hooks(model: nn.Module, call: Call) -> None:
    """Raises NotCapturable for a hook that must go on running in Python."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise OctavoError(
            "A forward hook is set on all modules, and it would not see the layers of a quantized "
            "model. Remove it while you quantize."
        )
    if not any(custom_hooks(model)):
        return
    trial = copy_module(model, share_parameters=True)
    hooks = [(path, table[key]) for path, table, key in custom_hooks(trial)]
    shared = _reachable(table[key] for _, table, key in custom_hooks(model))
    onlookers = _note_onlookers(trial)
    before = _marks(_reachable([*(hook for _, hook in hooks), trial]))
    expected = _outputs(trial, call)
    changed = {key for key, (value, mark) in before.items() if _differs(mark, _mark(value))}
    outlets = {key for key, x in shared.items() if x is print or isinstance(x, _OUTLETS)}
    if outside := (changed & shared.keys()) | outlets:
        path = next((x for x, hook in hooks if outside & _reachable([hook]).keys()), hooks[0][0])
        raise NotCapturable(f"{path or 'it'} has a hook")
    if not onlookers or _is_read_back(model, call, onlookers, expected):
        return
    path, _ = onlookers[0]
    module = trial.get_submodule(path)
    kept = _reachable(hook for where, hook in hooks if where == path).keys() | {id(module)}
    if changed & kept:
        raise OctavoError(
            f"The hook on {path or 'the model'} only stores what it sees in the model, or in an "
            "object that holds the model. The quantized model is a copy, so nothing would arrive "
            "there. Remove the hook, or let it store in a list or dict of its own."
        )
    raise NotCapturable(f"{path or 'it'} has a hook")


def _note_onlookers(model: nn.Module) -> list[tuple[str, int]]:
    """A list to which a run adds the path and key of each hook that changes no value."""
    onlookers: list[tuple[str, int]] = []

    def watched(path: str, key: int, hook: Callable[..., Any]) -> Callable[..., Any]:
        def run(module: nn.Module, *seen: Any) -> Any:
            # A pre-hook may compute the module's weight, as weight_norm's does.
            is_before = key in module._forward_pre_hooks
            own = (module, module._buffers, module._parameters) if is_before else ()
            before = _marks({id(x): x for x in (*tensors_in(seen), *own)})
            result = hook(module, *seen)
            if result is None and not any(_differs(mark, _mark(x)) for x, mark in before.values()):
                onlookers.append((path, key))
            return result

        return run

    for path, table, key in list(custom_hooks(model)):
        table[key] = watched(path, key, table[key])
    return onlookers


def _is_read_back(
    model: nn.Module, call: Call, onlookers: list[tuple[str, int]], expected: list[Tensor]
) -> bool:
    """Whether the model's result changes once those hooks are shown other values."""

    def misled(hook: Callable[..., Any], module: nn.Module, *seen: Any) -> None:
        hook(module, *map_tensors(lambda x: 1 - 2 * x if x.is_floating_point() else x, seen))

    trial = copy_module(model, share_parameters=True)
    for path, table, key in list(custom_hooks(trial)):
        if (path, key) in onlookers:
            table[key] = partial(misled, table[key])
    try:
        torch.testing.assert_close(_outputs(trial, call), expected, equal_nan=True)
    except Exception:  # The model's failure shows it too.
        return True
    return False


def _outputs(model: nn.Module, call: Call) -> list[Tensor]:
    own = call.copy()
    with repeatable_noise():
        return output_tensors(model(*own.args, **own.kwargs))


def _reachable(roots: Iterable[Any]) -> dict[int, Any]:
    """The objects that code could get at from `roots`, by id and the nearest first."""
    found: dict[int, Any] = {}
    waiting = deque(roots)
    while waiting and len(found) < _MOST_OBJECTS:
        if id(value := waiting.popleft()) not in found and not isinstance(value, _ATOMS):
            found[id(value)] = value
            waiting += _contents(value)
    return found


def _contents(value: Any) -> list[Any]:
    match value:
        case Tensor() | io.IOBase() | logging.Logger():
            return []
        case dict():
            return [*value.values()]
        case list() | tuple() | set() | deque():
            return [*value]
        case CellType():
            return gc.get_referents(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, *value.args, *value.keywords.values()]
        case FunctionType() | type() if is_from_a_library(value):
            return []
        case FunctionType():
            scope = value.__globals__ | {"print": print}
            named = (scope.get(name) for name in _names(value.__code__))
            given = value.__defaults__, value.__kwdefaults__, value.__closure__
            return [*named, *given, *vars(value).values()]
        case type():
            return [x for x in vars(value).values() if not callable(x)]
    code = [type(value).__call__] if callable(value) else []
    return [*getattr(value, "__dict__", {}).values(), *code]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _marks(objects: dict[int, Any]) -> dict[int, tuple[Any, list[Any]]]:
    return {key: (value, _mark(value)) for key, value in objects.items()}


def _mark(value: Any) -> list[Any]:
    """What changes when `value` is written to."""
    if isinstance(value, Tensor):
        return [0 if value.is_inference() else value._version]
    return [hash(value.tobytes())] if isinstance(value, np.ndarray) else _contents(value)


def _differs(old: list[Any], new: list[Any]) -> bool:
    return len(old) != len(new) or not all(
        a is b or (type(a) is type(b) is int and a == b) for a, b in zip(old, new, strict=True)
    )
