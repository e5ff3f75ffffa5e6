"""Checks on an output path, made before any slow work."""

import os
import tempfile
from pathlib import Path

from octavo.errors import OctavoError
from octavo.program.file import read_program


def check_writable(path: Path, example: str) -> None:
    try:
        if path.exists() and not path.is_file():
            raise OctavoError(f"{path} is not a file. Name one, such as {example}.")
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise OctavoError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from error


def check_model_output(path: Path) -> None:
    """Only an earlier Octavo model may be replaced.

    Anything else could be an input: no list of those is complete, since a user's function reads
    what it likes, and float weights come in .safetensors files too.
    """
    check_writable(path, "model.int8.safetensors")
    if path.exists() and path.stat().st_size > 0 and not _is_octavo_model(path):
        raise OctavoError(
            f"{path} exists and is not an Octavo model, so it will not be overwritten. "
            "Choose another name, or delete it first."
        )


def _is_octavo_model(path: Path) -> bool:
    try:
        read_program(path)
    except OctavoError:
        return False
    return True
