"""What the code around a model reads off it, and so must also find on the quantized one."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from octavo.graph.capture.calls import Call, Forward

_FROM_TRANSFORMERS = ("base_model_prefix", "dtype", "input_modalities", "main_input_name")
_USUAL_FLAGS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}


@dataclass(frozen=True)
class Traits:
    """`attributes` are the model's plain data, such as timm's `pretrained_cfg`.

    A Hugging Face model also has an `architecture`, and `idle_flags`: keyword arguments that
    calibration left out, with the values that mean the same as that.

    `names` are all that could be set on the model and change what it does.
    """

    attributes: dict[str, Any]
    architecture: str | None
    idle_flags: dict[str, bool]
    names: frozenset[str] = frozenset()

    def drop_idle_flags(self, kwargs: dict[str, Any]) -> None:
        for name, value in self.idle_flags.items():
            if name in kwargs and kwargs[name] is value:
                del kwargs[name]


def describe_model(model: nn.Module, calls: Sequence[Call]) -> dict[str, Any]:
    """The entries of `meta` that every stage passes on."""
    forward, config = Forward.of(model), getattr(model, "config", None)
    attributes = {
        name: value
        for name, value in vars(model).items()
        if not name.startswith("_") and name != "hf_device_map" and is_plain(value)
    }
    architecture, flags = None, {}
    if is_pretrained(model):
        architecture = type(model).__name__
        attributes |= {name: getattr(model, name, None) for name in _FROM_TRANSFORMERS}
        if cast(Any, model).can_generate():
            attributes["output_modalities"] = getattr(model, "output_modalities", "text")
        flags = {name: getattr(config, name, usual) for name, usual in _USUAL_FLAGS.items()}
        flags["use_cache"] = False
        given = {name for call in calls for name in forward.by_name(call)}
        flags = {name: value for name, value in flags.items() if name not in given}
    traits = Traits(attributes, architecture, flags, _names(model))
    return {"forward": forward.plain_signature(), "config": config, "traits": traits}


def adopt_attributes(module: nn.Module, meta: dict[str, Any]) -> None:
    """Give `module` those of the float model's attributes whose names it does not use itself."""
    config = {} if meta["config"] is None else {"config": meta["config"]}
    for name, value in (meta["traits"].attributes | config).items():
        if not hasattr(type(module), name) and not hasattr(module, name):
            setattr(module, name, value)


def is_pretrained(model: Any) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be installed. It imports nothing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _names(model: nn.Module) -> frozenset[str]:
    """`dir(model)` leaves out the children of a Sequential."""
    return frozenset((*dir(model), *model._modules)).difference(dir(nn.Module()))


def is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
