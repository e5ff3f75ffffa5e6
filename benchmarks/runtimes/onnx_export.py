"""The float model as an ONNX file, in the form that ONNX Runtime's optimizer recognises."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from benchmarks.cache import Cache
from benchmarks.runtimes.tracing import Positional, free_axes
from benchmarks.workloads import Workload

MODEL_FILE = "model.onnx"


def exported_model(cache: Cache) -> Path:
    folder = cache.entry("onnx", ("onnx",), lambda to: _export(cache.workload, to / MODEL_FILE))
    return folder / MODEL_FILE


def _export(workload: Workload, path: Path) -> None:
    model: Any = copy.deepcopy(workload.model)
    if workload.transformer:
        AttentionInterface.register("divided", _divided_attention)
        model.set_attn_implementation("divided" if workload.transformer == "vit" else "eager")
    batch = workload.task.calibration(batch_size=2)[0]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional(model, list(batch)).eval(),
            tuple(batch.values()),
            path,
            input_names=list(batch),
            output_names=["output"],
            dynamic_axes={name: free_axes(workload) for name in batch},
            opset_version=17,
            dynamo=False,
        )


def _divided_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """ONNX Runtime fuses attention with no mask only if the scores are scaled by a division."""
    scores = query @ key.transpose(-1, -2) / (1 / options["scaling"])
    return (scores.softmax(-1) @ value).transpose(1, 2), None
