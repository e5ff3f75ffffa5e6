"""A quantized Hugging Face model, in the form that `transformers.pipeline` expects."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from octavo.api.assembly import Assembly
from octavo.api.lowered import LoweredGraph
from octavo.api.quantized import QuantizedModel
from octavo.errors import OctavoError
from octavo.report.decisions import Report


class QuantizedPretrainedModel(QuantizedModel):
    """Each architecture has a subclass of its name, since pipelines go by the class's name."""

    def _entry(self, meta: dict[str, Any]) -> Callable[..., Any]:
        self._traits = meta["traits"]
        return self._without_idle_flags

    def can_generate(self) -> bool:
        """Pipelines that generate cannot be built without this, and `generate` says more."""
        return hasattr(self, "output_modalities")

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OctavoError(
            "A quantized model keeps no key-value cache, so it cannot generate. Call it for its "
            "logits, or generate with the float model."
        )

    @property
    def generation_config(self) -> NoReturn:
        """Pipelines that generate read this first."""
        self.generate()

    def _without_idle_flags(self, *args: Any, **kwargs: Any) -> Any:
        self._traits.drop_idle_flags(kwargs)
        return self.body.forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__name__,), self.__getstate__()


def quantized_model(
    body: LoweredGraph | Assembly, report: Report, meta: dict[str, Any]
) -> QuantizedModel:
    architecture = meta["traits"].architecture
    return (_class_named(architecture) if architecture else QuantizedModel)(body, report, meta)


@cache
def _class_named(architecture: str) -> type[QuantizedPretrainedModel]:
    return type(architecture, (QuantizedPretrainedModel,), {"__module__": __name__})


def _blank(architecture: str) -> QuantizedPretrainedModel:
    return object.__new__(_class_named(architecture))
