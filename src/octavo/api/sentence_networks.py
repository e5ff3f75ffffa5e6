"""All that a model of sentence-transformers computes from tokens, as a network to quantize."""

from collections.abc import Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.traits import is_instance

SENTENCE_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
EMBEDDING, SCORES = "sentence_embedding", "scores"
OWN_OUTPUT = "transformer_output"  # For where a later step writes to the same name.
EVERY_LAYER = "all_layer_embeddings"


def is_sentence_model(model: Any) -> bool:
    return any(is_instance(model, "sentence_transformers", name) for name in SENTENCE_CLASSES)


def check_transformer(model: Any) -> None:
    if type(model[0]).__name__ != "Transformer" or model.backend != "torch":
        raise OctavoError(
            f"The {type(model).__name__} starts with a {type(model[0]).__name__} on the "
            f'"{model.backend}" back end, but Octavo quantizes a Transformer on "torch". Load it '
            "so, or quantize the networks in it one by one."
        )


def pools_without_prompt(model: Any) -> bool:
    return not all(getattr(module, "include_prompt", True) for module in model)


def text_settings(model: Any) -> dict[str, Any]:
    """What the model does to a text besides tokenizing it, which is left to a file's user."""
    settings = {
        "prompt": model.prompts.get(model.default_prompt_name),
        "prompts": {name: prompt for name, prompt in model.prompts.items() if prompt},
        "max_tokens": model.max_seq_length,
        "lower_case": model[0].do_lower_case,
    }
    return {name: value for name, value in settings.items() if value}


class _LaterSteps(nn.Module):
    """The modules after the transformer, and then what `encode` or `predict` does by default."""

    _width: int | None = None
    _active: int | None = None

    def __init__(self, model: Any, start: int = 1) -> None:
        super().__init__()
        for name, module in list(model.named_children())[start:]:
            self.add_module(name, module)
        self._width = getattr(model, "truncate_dim", None)
        self._active = getattr(model, "max_active_dims", None)
        if not isinstance(activation := getattr(model, "activation_fn", None), nn.Identity | None):
            self.activation_fn = activation

    def later_modules(self) -> list[Any]:
        children = (module for name, module in self.named_children() if name != "activation_fn")
        return [module for module in children if type(module).__name__ != "Transformer"]

    def results(self, features: dict[str, Any]) -> dict[str, Tensor]:
        from sentence_transformers.util import select_max_active_dims

        for module in self.later_modules():
            if type(module).__name__ == "SpladePooling":
                features[EMBEDDING] = _splade_pooled(module, features)
            elif "max_active_dims" in getattr(module, "forward_kwargs", ()):
                features = module(features, max_active_dims=self._active)
            else:
                features = module(features)
        results = {name: features[name] for name in (EMBEDDING, SCORES) if name in features}
        if EMBEDDING in results and self._width is not None:
            results[EMBEDDING] = results[EMBEDDING][..., : self._width]
        if EMBEDDING in results and self._active is not None:
            results[EMBEDDING] = select_max_active_dims(results[EMBEDDING], self._active)
        if SCORES in results and hasattr(self, "activation_fn"):
            results[SCORES] = self.activation_fn(results[SCORES].float().clone())
        return results


def _splade_pooled(module: Any, features: dict[str, Any]) -> Tensor:
    """The module's own loop over chunks would fix the length of the texts."""
    scores = (features["token_embeddings"] * features["attention_mask"][..., None]).relu().log1p()
    if module.activation_function == "log1p_relu":
        scores = scores.log1p()
    return scores.amax(1) if module.pooling_strategy == "max" else scores.sum(1)


class SentenceNetwork(_LaterSteps):
    """From token ids to the transformer's output and the model's, with the model's module paths."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, start=0)
        self.config = model[0].config
        self.settings: dict[str, Any] = {}
        self._is_pooled = len(model) > 1 and type(model[1]).__name__ == "Pooling"

    def forward(self, **tensors: Tensor) -> dict[str, Tensor]:
        first: Any = next(self.children())
        features, name = first(self.settings | tensors), first.module_output_name
        if self._is_pooled and "attention_mask" in tensors:
            # Pooling reads no padding. With zeros there, the engine can skip those rows.
            is_token = tensors["attention_mask"].bool()[..., None]
            features[name] = torch.where(is_token, features[name], 0.0)
        tokens = features[name]
        reads_layers = any(type(x).__name__ == "WeightedLayerPooling" for x in self.children())
        layers = {EVERY_LAYER: features[EVERY_LAYER]} if reads_layers else {}
        results = self.results(features) | layers
        return results | {name if results.get(name, tokens) is tokens else OWN_OUTPUT: tokens}


def tensors_of(features: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in features.items() if torch.is_tensor(value)}


def extend_hub_network(model: Any) -> nn.Module:
    """Make the transformers network within `model` give the model's result after its own."""
    transformer = model[0]
    usage = transformer.modality_config.get("text") or transformer.modality_config.get("message")
    if not usage or usage["method"] != "forward":
        raise OctavoError(
            f"The {type(model).__name__} is not a plain text model. Quantize it in Python, with "
            "octavo.quantize(model, samples)."
        )
    keys = usage["method_output_name"] or ()
    keys = (keys,) if isinstance(keys, str) else tuple(keys)
    network = transformer.model
    network.config.output_hidden_states |= "hidden_states" in keys
    network.sentence = _LaterSteps(model)
    hook = partial(_add_results, keys, transformer.module_output_name)
    network.register_forward_hook(hook, with_kwargs=True)
    return network


def _add_results(
    keys: tuple[Any, ...], name: str, network: Any, args: Any, kwargs: Any, outputs: Any
) -> dict[str, Any]:
    features = tensors_of(Forward.of(network).by_name(Call(args, kwargs)))
    features[name] = reduce(getitem, keys, outputs)
    if "hidden_states" in outputs:
        features[EVERY_LAYER] = outputs["hidden_states"]
    return dict(outputs) | network.sentence.results(features)
