"""Find out what kind of model a name stands for, and load it."""

import importlib
import logging
import os
import re
import sys
import traceback
import zipfile
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from octavo.api.sentence_networks import is_sentence_model
from octavo.errors import OctavoError
from octavo.graph.capture.errors import summary
from octavo.graph.capture.traits import is_pretrained
from octavo.interop.models.hub import hub_source, load_hub_model
from octavo.interop.models.sentence import load_sentence_model, sentence_source
from octavo.interop.models.source import ModelSource

_FUNCTION = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<function>[\w.]+)")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".pt2", ".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".onnx", ".py")
_KINDS = "Give a hub name or folder, a .pt2 file from torch.export.save, or module:function."


def load_model(name: str, processor: str | None = None, pooled: bool = True) -> ModelSource:
    """`processor` names a tokenizer or image processor to use in place of the model's own.

    Unless `pooled`, a sentence model from a hub is only its transformer.
    """
    source = _load(name, pooled)
    return replace(source, processor=processor, tokenizer=None) if processor else source


def _load(name: str, pooled: bool) -> ModelSource:
    if os.path.isfile(name):
        if not name.lower().endswith(".pt2"):
            raise OctavoError(f"Octavo cannot build a model from the file {name}. {_KINDS}")
        return _describe(_load_exported(name), Path(name).name)
    if os.path.isdir(name):
        if not any(os.path.isfile(Path(name, x)) for x in ("config.json", "modules.json")):
            raise OctavoError(f"The folder {name} has no config.json. {_KINDS}")
        return _describe(_load_from_hub(name, pooled), Path(os.path.abspath(name)).name)
    if found := _FUNCTION.fullmatch(name):
        return _describe(_call_function(found["module"], found["function"]), Path(name).name)
    if name.lower().endswith(_FILE_SUFFIXES) or not _HUB_NAME.fullmatch(name):
        raise OctavoError(f"There is no file or folder {name}. {_KINDS}")
    return _describe(_load_from_hub(name, pooled), name)


def _load_from_hub(name: str, pooled: bool) -> nn.Module:
    return (pooled and load_sentence_model(name)) or load_hub_model(name)


def _describe(model: nn.Module | ExportedProgram, name: str) -> ModelSource:
    if isinstance(model, ExportedProgram):
        return ModelSource(model, name, fixed_sizes=_fixed_sizes(model))
    if is_sentence_model(model):
        return sentence_source(model, name)
    if is_pretrained(model):
        return hub_source(model, name)
    return ModelSource(model, name)


def _fixed_sizes(program: ExportedProgram) -> tuple[int | None, ...]:
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if node.name in program.graph_signature.user_inputs and isinstance(value, torch.Tensor):
            return tuple(size if isinstance(size, int) else None for size in value.shape)
    return ()


def _load_exported(path: str) -> ExportedProgram:
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback, then raises.
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = summary(error) if zipfile.is_zipfile(path) else "it is not a whole zip archive"
        raise OctavoError(
            f"Cannot load {path}: {cause}. Write it with torch.export.save, in this version of "
            "PyTorch."
        ) from error


def _call_function(module: str, function: str) -> nn.Module | ExportedProgram:
    """Import as Python would for a script in the current folder, or beside the named file."""
    name, folder = f"{module}:{function}", Path.cwd()
    if module.endswith(".py"):
        if not os.path.isfile(module):
            raise OctavoError(f"There is no file {module}. {_KINDS}")
        folder, module = Path(module).absolute().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        model = attrgetter(function)(importlib.import_module(module))
        if not isinstance(model, nn.Module | ExportedProgram):
            model = model()
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = last.filename == __file__ or last.filename.startswith("<")
        place = "" if is_ours else f" ({last.filename}, line {last.lineno})"
        raise OctavoError(
            f"{name} gave no model: {summary(error)}{place}. "
            "Name a function that takes no arguments and returns the model."
        ) from error
    if not isinstance(model, nn.Module | ExportedProgram):
        raise OctavoError(
            f"{name} returned a {type(model).__name__}. Make it return a torch.nn.Module."
        )
    return model
