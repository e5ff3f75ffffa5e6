"""Refuse changes to those attributes of a quantized model that came from the float one."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from octavo.errors import OctavoError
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
        f"{name} cannot change on a quantized model, whose kernels were made with the value that "
        "it had. Set it on the float model, and quantize again."
    )
