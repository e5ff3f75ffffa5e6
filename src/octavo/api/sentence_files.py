"""A quantized model of sentence-transformers as a file, which has only its network."""

import math
import os
from typing import Any

import torch

from octavo.api.sentence_networks import (
    EMBEDDING,
    SCORES,
    pools_without_prompt,
    tensors_of,
    text_settings,
)
from octavo.errors import OctavoError

_PROBES = ["yes", "a good film", "The 7:40 ferry was late again.", "What is very bad for roses?"]
# The model runs its later modules in float, and the network has them quantized.
_AGREEMENT_DB, _BELOW_REPORT_DB = 25.0, 10.0


def save_sentence_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write one file that gives, from tokens, what `encode` or `predict` gives."""
    check_network_is_all(model)
    network = model[0].model
    network.metadata["text"] = text_settings(model)
    network.save(path)


def check_network_is_all(model: Any) -> None:
    """Raise if the network alone would not answer as the quantized model does."""
    if pools_without_prompt(model):
        raise OctavoError(
            "The model leaves its prompt out of the pooling (include_prompt=False), and a file "
            "takes tokens that do not show where a prompt ends. Keep the model with torch.save. "
            "If you use no prompt, set include_prompt=True and quantize again."
        )
    if model.supports("text") and not _network_agrees(model):
        raise OctavoError(
            f"The {type(model).__name__} does not answer as its quantized network does, and a file "
            "holds only that. If you changed truncate_dim, activation_fn or a module after "
            "quantizing, change it before. Move what a hook or a subclass does into a module. Or "
            "keep the model with torch.save."
        )


def _network_agrees(model: Any) -> bool:
    network, is_scorer = model[0].model, hasattr(model, "predict")
    samples = list(zip(_PROBES, reversed(_PROBES), strict=True)) if is_scorer else _PROBES
    features = model.preprocess(samples, prompt=model.prompts.get(model.default_prompt_name))
    actual = network(**tensors_of(features)).get(SCORES if is_scorer else EMBEDDING)
    if actual is None:  # It has no pooling, and gives only the states of tokens.
        return len(model) == 1 or not is_scorer
    answer = model.predict if is_scorer else model.encode
    expected = torch.as_tensor(answer(samples, show_progress_bar=False)).to_dense().double()
    if expected.numel() != actual.numel():
        return False
    floor = min(_AGREEMENT_DB, (network.report.sqnr_db or math.inf) - _BELOW_REPORT_DB)
    error = expected.flatten() - actual.flatten()
    return bool(error.norm() <= expected.norm() * 10 ** (-floor / 20))
