"""Hugging Face models, tokenizers and image processors. Code from a repository is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.graph.capture.errors import summary
from octavo.interop.extras import require_hub_extra
from octavo.interop.models.source import ModelSource

OTHER_MODEL = "Check the name and the connection, or load it yourself in a module:function."
_OTHER_PROCESSOR = "Name another with --processor, or give ready inputs in an .npz file."


def load_hub_model(name: str) -> Any:
    """The model as the class that it was saved from, so that it keeps its head."""
    with loading(f"the model {name}", OTHER_MODEL) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return load_whole(getattr(transformers, (config.architectures or ["AutoModel"])[0]), name)


def load_whole(kind: Any, name: str, **options: Any) -> Any:
    """The model as a `kind`, with no weight left random."""
    model, loaded = kind.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    # Speech models are saved without the vector that masks frames in training.
    missing = sorted(key for key in loaded["missing_keys"] if "masked_spec_embed" not in key)
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None  # Encoders are often saved without it.
    elif missing:
        raise OctavoError(
            f"{name} lacks {len(missing)} weights of a {type(model).__name__}, such as "
            f"{missing[0]}, which would be random. Correct `architectures` in its config.json, "
            "or load it yourself in a module:function."
        )
    return model


def hub_source(model: Any, name: str) -> ModelSource:
    names = getattr(model.config, "id2label", None) or {}
    labels = tuple(str(names.get(index, "")) for index in range(max(names, default=-1) + 1))
    are_placeholders = all(label == f"LABEL_{index}" for index, label in enumerate(labels))
    return ModelSource(model, name, model.name_or_path or None, () if are_placeholders else labels)


def load_tokenizer(name: str) -> Any:
    with loading(f"a tokenizer from {name}", _OTHER_PROCESSOR) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def ready_for_batches(tokenizer: Any, name: str) -> Any:
    # With no files to read, transformers makes a tokenizer that knows no word.
    if not set(tokenizer.get_vocab()) - {*tokenizer.all_special_tokens, "\u2581"}:
        raise OctavoError(f"{name} has no tokenizer files. {_OTHER_PROCESSOR}")
    if tokenizer.pad_token is None:  # The attention mask hides whichever token pads.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def load_image_processor(name: str) -> Any:
    with loading(f"an image processor from {name}", _OTHER_PROCESSOR) as transformers:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


@contextmanager
def loading(what: str, way_out: str) -> Iterator[Any]:
    require_hub_extra("transformers", f"Loading {what}")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except OctavoError:
        raise
    except ImportError as error:
        raise OctavoError(f"Cannot load {what}. {' '.join(str(error).split())}") from error
    except Exception as error:  # Its loaders raise errors of many kinds, from several libraries.
        raise OctavoError(f"Cannot load {what}: {summary(error)}. {way_out}") from error
