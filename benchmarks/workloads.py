"""The models that are raced, each with its task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from benchmarks import cnns, tasks


@dataclass(frozen=True)
class Workload:
    name: str
    load_model: Callable[[], nn.Module]
    task: tasks.Task
    transformer: str | None = None
    """The kind of transformer, as ONNX Runtime's optimizer names it. None for a CNN."""

    @cached_property
    def model(self) -> nn.Module:
        return self.load_model()

    @property
    def is_text(self) -> bool:
        return isinstance(self.task, tasks.TextTask)

    @property
    def has_free_size(self) -> bool:
        return self.transformer != "vit"


NAMES = ("minilm", "distilbert", "resnet18", "resnet50", "mobilenetv2", "vit", "distilgpt2")
UNTUNED = ("mpnet", "dinov2", "t5-encoder")  # Raced only when named. No kernel was tuned on them.

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILGPT2 = "distilbert/distilgpt2"
RESNET50 = "microsoft/resnet-50"
MPNET = "sentence-transformers/all-mpnet-base-v2"
DINOV2 = "facebook/dinov2-small"
T5 = "google-t5/t5-small"
VIT = "google/vit-base-patch16-224"


def workload(name: str, data: Path | str | None = None) -> Workload:
    data = Path(data) if data else None
    images = tasks.ImageClassification(data)
    match name:
        case "minilm":
            load = _hub("AutoModel", MINILM)
            return Workload(name, load, tasks.Similarity(data, MINILM), "bert")
        case "distilbert":
            load = _hub("AutoModelForSequenceClassification", DISTILBERT)
            return Workload(name, load, tasks.Sentiment(data, DISTILBERT), "bert")
        case "distilgpt2":
            load = _hub("AutoModelForCausalLM", DISTILGPT2, use_cache=False)
            return Workload(name, load, tasks.LanguageModelling(data, DISTILGPT2), "gpt2")
        case "vit":
            images = tasks.ImageClassification(data, mean=(0.5,) * 3, deviation=(0.5,) * 3)
            return Workload(name, _hub("AutoModelForImageClassification", VIT), images, "vit")
        case "resnet50":
            return Workload(name, _hub("AutoModelForImageClassification", RESNET50), images)
        case "resnet18":
            return Workload(name, cnns.resnet18, images)
        case "mobilenetv2":
            return Workload(name, cnns.mobilenetv2, images)
        case "mpnet":
            return Workload(name, _hub("AutoModel", MPNET), tasks.Similarity(data, MPNET), "bert")
        case "dinov2":
            return Workload(name, _hub("AutoModel", DINOV2), tasks.ImageFeatures(data), "vit")
        case "t5-encoder":
            return Workload(name, _hub("T5EncoderModel", T5), tasks.Similarity(data, T5), "t5")
    raise ValueError(f"There is no model {name!r}. Choose from {', '.join(NAMES + UNTUNED)}.")


def main_output(outputs: Any) -> Any:
    """The logits or hidden states, from a tensor or from a hub model's outputs."""
    return next(iter(outputs.values())) if isinstance(outputs, Mapping) else outputs


def _hub(auto_class: str, repository: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(getattr(transformers, auto_class).from_pretrained, repository, **settings)
