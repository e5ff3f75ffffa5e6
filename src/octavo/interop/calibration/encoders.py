"""How texts and images become arrays: with a hub's processor, or as ImageNet models expect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.interop.calibration.images import normalized_pixels, open_image
from octavo.interop.calibration.samples import Arrays, Images, Samples, Texts
from octavo.interop.models.hub import load_image_processor, load_tokenizer, ready_for_batches
from octavo.interop.models.source import ModelSource

MAX_TOKENS = 512
IMAGENET_SIZE = 224


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[slice], Mapping[str, np.ndarray]]
    description: str
    is_ordered: bool = True
    """Whether the order of its arrays can stand in for names that the model does not know."""
    is_chosen: bool = False
    """Whether the user named each array, so that none may be left out."""


def choose_encoder(samples: Samples, source: ModelSource, image_size: int | None = None) -> Encoder:
    if image_size and (source.processor or not isinstance(samples, Images)):
        raise OctavoError(
            "--image-size is for a folder of images and a model with no image processor. "
            "Leave it out."
        )
    if isinstance(samples, Arrays):
        return Encoder(
            lambda rows: {name: array[rows] for name, array in samples.named.items()},
            f"rows of {', '.join(samples.named)}",
            is_ordered=samples.is_chosen,
            is_chosen=samples.is_chosen,
        )
    if isinstance(samples, Texts):
        _check_input(source, "input_ids", "text")
        return _tokenizer(samples, source)
    _check_input(source, "pixel_values", "images")
    if source.processor:
        return _image_processor(samples, source.processor)
    return _imagenet(samples, source, image_size)


def _check_input(source: ModelSource, name: str, kind: str) -> None:
    taken = getattr(source.model, "main_input_name", name)
    if taken != name:
        kinds = {"input_ids": "a text file", "pixel_values": "a folder of images"}
        raise OctavoError(
            f"{source.name} takes {taken}, but the calibration holds {kind}. "
            f"Give {kinds.get(taken, 'its inputs in an .npz file')}."
        )


def _tokenizer(texts: Texts, source: ModelSource) -> Encoder:
    if not source.processor:
        raise OctavoError(
            f"{source.name} has no tokenizer to read text with. Name one with --processor, "
            "or give token ids in an .npz file."
        )
    tokenizer = load_tokenizer(source.processor) if source.tokenizer is None else source.tokenizer
    tokenizer = ready_for_batches(tokenizer, source.processor)
    config, prompt = getattr(source.model, "config", None), source.text_settings.get("prompt", "")
    positions = getattr(config, "max_position_embeddings", None) or MAX_TOKENS
    length = source.fixed_size(1) or min(MAX_TOKENS, tokenizer.model_max_length, positions)
    generates = hasattr(source.model, "generate") and getattr(config, "is_encoder_decoder", False)
    start = getattr(config, "decoder_start_token_id", None) if generates else None

    def encode(rows: slice) -> dict[str, Any]:
        prompted = ((prompt + first, *rest) for first, *rest in texts.rows[rows])
        columns = map(list, zip(*prompted, strict=True))
        padding = "max_length" if source.fixed_size(1) else "longest"
        arrays = dict(
            tokenizer(
                *columns, padding=padding, truncation=True, max_length=length, return_tensors="np"
            )
        )
        if start is not None:  # A decoder reads the same text, one token behind.
            arrays["decoder_input_ids"] = np.insert(arrays["input_ids"][:, :-1], 0, start, axis=1)
        # The mask is a model's second argument more often than the token types are.
        return dict(sorted(arrays.items(), key=lambda item: item[0] == "token_type_ids"))

    kind = "pairs of texts" if len(texts.rows[0]) == 2 else "texts"
    return Encoder(encode, f"{kind} of up to {length} tokens")


def _image_processor(images: Images, name: str) -> Encoder:
    processor = load_image_processor(name)

    def encode(rows: slice) -> dict[str, Any]:
        return dict(processor([*map(open_image, images.files[rows])], return_tensors="np"))

    return Encoder(encode, f"images, through {type(processor).__name__}")


def _imagenet(images: Images, source: ModelSource, side: int | None) -> Encoder:
    height, width = (side or source.fixed_size(axis) or IMAGENET_SIZE for axis in (2, 3))

    def encode(rows: slice) -> dict[str, Any]:
        pictures = [*map(open_image, images.files[rows])]
        return {"pixel_values": normalized_pixels(pictures, height, width)}

    return Encoder(
        encode,
        f"RGB images, scaled and cropped to {height}x{width}, with ImageNet's mean and deviation",
    )
