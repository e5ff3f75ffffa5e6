"""Refuse changes to the attributes that a quantized or trainable model has from the float one."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from inspect import signature
from typing import Any

from torch import nn

from octavo.errors import OctavoError
from octavo.graph.capture.calls import with_signature
from octavo.graph.capture.traits import is_instance, is_plain

# What pipelines and other code around a Hugging Face model read, and its forward does not.
_DESCRIPTIVE = {
    "_name_or_path",
    "architectures",
    "custom_pipelines",
    "function_to_apply",
    "id2label",
    "label2id",
    "name_or_path",
    "problem_type",
    "task_specific_params",
    "tokenizer_class",
    "transformers_version",
    "use_cache",  # A Trainer sets it. No graph keeps a cache.
}


class FixedAttributes:
    """A write inside a list, a dict or a config cannot be intercepted, so each call looks."""

    def __init__(self, model: Any, names: Iterable[str]) -> None:
        self._names = frozenset(names) - _DESCRIPTIVE
        held = {name: value for name, value in vars(model).items() if name in self._names}
        self._containers = {
            name: x for name, x in held.items() if isinstance(x, list | dict | tuple)
        }
        self._containers = {name: x for name, x in self._containers.items() if is_plain(x)}
        self._owners = [
            (path, owner, [name for name, x in vars(owner).items() if _is_setting(name, x)])
            for path, owner in _configs("config", held.get("config"))
        ]
        self._first = copy.deepcopy(self._contents())

    def check_setting(self, model: Any, name: str, value: Any) -> None:
        """It may be set to what it is."""
        if name in self._names:
            old = vars(model).get(name, self)
            if not (old is value or (isinstance(old, int | float | str) and _same(old, value))):
                raise _refusal(name)

    def check_contents(self) -> None:
        if (contents := self._contents()) != self._first:
            fields = (f"{path}.{name}" for path, _, names in self._owners for name in names)
            for name, *pair in zip(
                (*self._containers, *fields), contents, self._first, strict=True
            ):
                if not _same(*pair):
                    raise _refusal(name)

    def _contents(self) -> list[Any]:
        contents = list(self._containers.values())
        for _, owner, names in self._owners:
            contents += map(vars(owner).get, names)
        return contents


class SealedModule(nn.Module):
    """A module around a graph, which would not follow a change to the float model's attributes."""

    _fixed: FixedAttributes

    def _fix_attributes(self, names: Iterable[str], free: Iterable[str]) -> None:
        """Those that it has, and these that it must not get."""
        own = {*free, *dir(nn.Module()), *dir(type(self))}
        vars(self)["_fixed"] = FixedAttributes(self, {*names, *vars(self)} - own)
        forward = partial(_checked, self._fixed, self.forward)
        self.forward = with_signature(forward, signature(self.forward))

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_free(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._check_free(name)
        super().__delattr__(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_free(name)
        super().add_module(name, module)

    def register_buffer(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._check_free(name)
        super().register_buffer(name, *args, **kwargs)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._check_free(name)
        super().register_parameter(name, param)

    def _check_free(self, name: str, value: Any = ...) -> None:
        if fixed := vars(self).get("_fixed"):
            fixed.check_setting(self, name, value)


def _checked(
    fixed: FixedAttributes, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    fixed.check_contents()
    return forward(*args, **kwargs)


def _configs(path: str, config: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(config, "__dict__"):
        yield path, config
        for name, value in vars(config).items():
            if is_instance(value, "transformers.configuration_utils", "PreTrainedConfig"):
                yield from _configs(f"{path}.{name}", value)


def _is_setting(name: str, value: Any) -> bool:
    return name not in _DESCRIPTIVE and is_plain(value)


def _same(old: Any, new: Any) -> bool:
    """Unlike `==`, it holds for NaN, and gives no tensor."""
    return repr(old) == repr(new)


def _refusal(name: str) -> OctavoError:
    return OctavoError(
        f"{name} cannot change on a quantized model, whose graph was made with the value that "
        "it had. Set it on the float model, and quantize again."
    )
