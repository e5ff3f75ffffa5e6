"""One Program in one safetensors file. `docs/file-format.md` describes it."""

import json
import os
import uuid
import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from octavo.errors import OctavoError
from octavo.program.encoding import decode, encode
from octavo.program.program import Program
from octavo.program.verify import verify

FORMAT_VERSION = 1
_MALFORMED = (ValueError, TypeError, LookupError, RecursionError, OverflowError)


def write_program(program: Program, path: str | os.PathLike[str]) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the old one whole."""
    _check_path(path)
    structure = json.dumps(encode(program), separators=(",", ":"))
    header = {
        "octavo.version": str(FORMAT_VERSION),
        "octavo.program": structure,
        "octavo.checksum": _checksum(structure, program.constants),
    }
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OctavoError(f"Cannot save to {path}: it is not a regular file. Name a file.")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(save(program.constants, header))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OctavoError(
            f"Cannot save to {path}: {error.strerror}. Choose a writable folder with free space."
        ) from error


def read_program(path: str | os.PathLike[str]) -> Program:
    """Read and verify a saved model."""
    _check_path(path)
    if not os.path.isfile(path):
        raise OctavoError(f"There is no file at {path}. Give the path of a saved Octavo model.")
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            _check_version(header.get("octavo.version"), path)
            names = file.keys()
            constants = {name: file.get_tensor(name) for name in names}
        structure = header["octavo.program"]
        if header["octavo.checksum"] != _checksum(structure, constants):
            raise ValueError("its checksum does not match")
        program = decode(json.loads(structure), constants)
        verify(program)
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except (SafetensorError, *_MALFORMED) as error:
        raise OctavoError(
            f"{path} is damaged or is not an Octavo model ({error}). Copy or save it again."
        ) from error
    return program


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise OctavoError(
            f"The path is of type {type(path).__name__}. Name the model's file by a str or a Path."
        )


def _check_version(version: str | None, path: object) -> None:
    if version is None:
        raise OctavoError(
            f"{path} holds tensors but no Octavo model. Make one with `octavo quantize`."
        )
    if int(version) > FORMAT_VERSION:
        raise OctavoError(
            f"{path} has format version {version}, and this Octavo reads up to "
            f"{FORMAT_VERSION}. Upgrade Octavo."
        )


def _checksum(structure: str, constants: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(structure.encode())
    for name in sorted(constants):
        checksum = zlib.crc32(constants[name].data, checksum)
    return f"{checksum:08x}"
