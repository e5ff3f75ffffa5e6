"""Models of sentence-transformers, whose pooling and later modules transformers does not load."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from octavo.api.sentence_networks import (
    SENTENCE_CLASSES,
    check_transformer,
    extend_hub_network,
    pools_without_prompt,
    text_settings,
)
from octavo.errors import OctavoError
from octavo.interop.extras import require_hub_extra
from octavo.interop.models.hub import OTHER_MODEL, hub_source, load_whole, loading
from octavo.interop.models.source import ModelSource

_TOKEN_STATES = "For its token states alone, return its AutoModel from a module:function."


def load_sentence_model(name: str) -> Any | None:
    """The model, or None if the hub name or folder does not hold one."""
    with loading(f"the model {name}", OTHER_MODEL):
        if not (modules := _read_json(name, "modules.json")):
            return None
        settings = _read_json(name, "config_sentence_transformers.json") or {}
        if (kind := settings.get("model_type", SENTENCE_CLASSES[0])) not in SENTENCE_CLASSES:
            return None
        if own := [
            x["type"] for x in modules if not x["type"].startswith("sentence_transformers.")
        ]:
            raise OctavoError(
                f"{name} needs the module {own[0]}, and code from a repository is never run. "
                "Load the model yourself in a module:function."
            )
        require_hub_extra("sentence_transformers", f"The pooling of {name}")
        import sentence_transformers

        options = {"trust_remote_code": False, "model_kwargs": {"dtype": torch.float32}}
        model = getattr(sentence_transformers, kind)(name, device="cpu", **options)
        check_transformer(model)
        # That library does not tell which weights were missing, and so are random.
        network = model[0].model
        whole = load_whole(type(network), name, config=network.config, subfolder=modules[0]["path"])
        if getattr(whole, "pooler", ...) is None:
            network.pooler = None
        return model


def sentence_source(model: Any, name: str) -> ModelSource:
    check_transformer(model)
    if pools_without_prompt(model):
        raise OctavoError(
            f"{name} leaves its prompt out of the pooling, and a file takes tokens that do not "
            f"show where a prompt ends. Quantize it in Python, and use it there. {_TOKEN_STATES}"
        )
    source = hub_source(extend_hub_network(model), name)
    return replace(source, tokenizer=model.tokenizer, text_settings=text_settings(model))


def _read_json(name: str, file: str) -> Any:
    from transformers.utils import cached_file

    path = cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return path and json.loads(Path(path).read_text(encoding="utf-8"))
