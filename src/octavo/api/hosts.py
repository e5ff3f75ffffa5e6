"""Objects that turn raw samples into calls of a network: sentence-transformers' models, and
Hugging Face pipelines. Quantizing one gives a copy of it around a quantized network.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.api.quantized import QuantizedModel
from octavo.api.sentence_files import check_network_is_all, save_sentence_model
from octavo.api.sentence_networks import (
    EVERY_LAYER,
    OWN_OUTPUT,
    SentenceNetwork,
    check_transformer,
    is_sentence_model,
    tensors_of,
)
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call
from octavo.graph.capture.errors import summary
from octavo.graph.capture.subject import copy_module
from octavo.graph.capture.traits import is_instance

_BATCH_SIZE = 8
_SentenceNetwork = SentenceNetwork  # Its name in earlier pickles.


class Hosted(NamedTuple):
    """A float network, its batches, and the function that puts its quantized form in its place."""

    network: Any
    batches: Any
    install: Callable[[QuantizedModel], Any]


def open_host(model: Any, samples: Any) -> Hosted:
    """A plain model is its own network."""
    if is_instance(model, "transformers.pipelines.base", "Pipeline"):
        batches = _pipeline_calls(model, samples)
        return Hosted(model.model, batches, partial(_pipeline_around, model))
    if is_sentence_model(model) and not _are_features(samples):
        return _open_sentence_model(model, samples)
    return Hosted(model, samples, lambda fast: fast)


def quantized_network(fast: Any) -> Any:
    """The network within what `quantize` returned."""
    if is_instance(fast, "transformers.pipelines.base", "Pipeline"):
        return fast.model
    return getattr(fast[0], "model", fast) if is_sentence_model(fast) else fast


def network_for_file(fast: Any) -> Any:
    """The same, which must do all that its host does to the tokens."""
    network = quantized_network(fast)
    if is_sentence_model(fast) and isinstance(network, QuantizedModel):
        check_network_is_all(fast)
    return network


def _in_batches(samples: Any) -> Iterator[list[Any]]:
    if isinstance(samples, str | bytes | Mapping) or not isinstance(samples, Iterable):
        raise OctavoError(
            f"The calibration data is a {type(samples).__name__}, but it must be a list of typical "
            "inputs, such as a few dozen sentences."
        )
    remaining = iter(samples)
    while batch := list(islice(remaining, _BATCH_SIZE)):
        yield batch


def _refusal(model: Any, sample: Any, error: Exception) -> OctavoError:
    return OctavoError(
        f"The {type(model).__name__} cannot take the calibration samples, which are of type "
        f"{type(sample).__name__} ({summary(error)}). Give a list of inputs that it accepts."
    )


def _pipeline_calls(pipeline: Any, samples: Any) -> Iterator[Call]:
    """One sample at a time, since not every tokenizer can pad."""
    if pipeline._pipeline_calls_generate:
        raise OctavoError(
            f"The {type(pipeline).__name__} generates, and a quantized model keeps no key-value "
            "cache to do that with. Quantize the parts that run once, such as an encoder."
        )
    calls: list[Call] = []

    def record(_: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(Call(args, dict(kwargs)).copy())

    # A pipeline counts its calls, and other threads may be calling its model.
    twin = copy.copy(pipeline)
    twin.model = copy_module(pipeline.model, share_parameters=True)
    twin.model.register_forward_pre_hook(record, with_kwargs=True)
    for sample in chain.from_iterable(_in_batches(samples)):
        try:
            copy.copy(twin)(sample)
        except Exception as error:
            raise _refusal(pipeline, sample, error) from error
        yield from calls
        calls.clear()


def _pipeline_around(pipeline: Any, fast: QuantizedModel) -> Any:
    twin = copy.copy(pipeline)
    twin.model, twin.device = fast, fast.device
    twin.report, twin.save = fast.report, fast.save
    return twin


def _are_features(samples: Any) -> bool:
    """Whether the batches are tokenized already, for `forward` and not for `encode`."""
    first = samples[0] if isinstance(samples, list | tuple) and samples else samples
    return isinstance(first, Mapping) and any(isinstance(x, Tensor) for x in first.values())


def _open_sentence_model(model: Any, samples: Any) -> Hosted:
    check_transformer(model)
    if isinstance(model[0].model, QuantizedModel):
        raise OctavoError("The model is quantized already. Give the float model that it came from.")
    network = SentenceNetwork(model)

    def batches() -> Iterator[dict[str, Tensor]]:
        prompt = model.prompts.get(model.default_prompt_name)
        for batch in _in_batches(samples):
            try:
                features = model.preprocess(batch, prompt=prompt)
            except Exception as error:
                raise _refusal(model, batch[0], error) from error
            network.settings.update({k: x for k, x in features.items() if not torch.is_tensor(x)})
            yield tensors_of(features)

    return Hosted(network, batches(), partial(_sentence_model_around, model))


def _sentence_model_around(model: Any, fast: QuantizedModel) -> Any:
    """The modules after the transformer stay, since prompts and options act on them."""
    twin: Any = copy_module(model, replacing={model[0].model: fast})
    vars(twin[0])["forward"] = partial(_run_transformer, twin[0])
    vars(twin).update(report=fast.report, save_pretrained=fast.save_pretrained)
    vars(twin)["save"] = partial(save_sentence_model, twin)
    return twin.cpu().eval()


def _run_transformer(transformer: Any, features: Any, **options: Any) -> Any:
    name = transformer.module_output_name
    outputs = transformer.model(**tensors_of(features), **options)
    features[name] = outputs.get(OWN_OUTPUT, outputs[name])
    if EVERY_LAYER in outputs:
        features[EVERY_LAYER] = outputs[EVERY_LAYER]
    return features
