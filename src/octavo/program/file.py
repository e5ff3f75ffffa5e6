"""One Program in one safetensors file. `docs/file-format.md` describes it."""

import json
import os
import zlib
from collections.abc import Mapping

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from octavo.errors import OctavoError
from octavo.program.encoding import decode, encode
from octavo.program.limits import MOST_HEADER_BYTES
from octavo.program.program import Program
from octavo.program.stored import StoredConstants
from octavo.program.verify import verify
from octavo.writing import FileKind, check_path, starts_like, write_file

FORMAT_VERSION = 4
MODEL_FILE = FileKind("an Octavo model", starts_like(rb'.{8}\{"__metadata__":\{"octavo\.'))
_MALFORMED = (ValueError, TypeError, LookupError, RecursionError, OverflowError)
_SMALLEST_KEPT_OPEN = 1 << 20


def write_program(program: Program, path: str | os.PathLike[str]) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the old one whole."""
    structure = json.dumps(encode(program), separators=(",", ":"))
    constants = dict(program.constants)
    header = {
        "octavo.version": str(FORMAT_VERSION),
        "octavo.program": structure,
        "octavo.checksum": _checksum(structure, constants)[0],
    }
    content = save(constants, header)
    _check_header_size(content, f"Cannot save to {path}: the model", "Save it in parts.")
    write_file(path, content, MODEL_FILE)


def read_program(path: str | os.PathLike[str], keep_open: bool = False) -> Program:
    """Read and verify a saved model. With `keep_open`, a large one has `StoredConstants`."""
    check_path(path)
    if not os.path.isfile(path):
        raise OctavoError(f"There is no file at {path}. Give the path of a saved Octavo model.")
    try:
        with open(path, "rb") as start:
            _check_header_size(start.read(9), str(path), "Copy or save it again.")
        # Not mapped, or a file that is cut short meanwhile would crash the process.
        file = safe_open(path, framework="numpy", backend="pread")
        header, names = file.metadata() or {}, file.keys()
        _check_version(header.get("octavo.version"), path)
        arrays = {name: file.get_tensor(name) for name in names}
        structure = header["octavo.program"]
        checksum, marks = _checksum(structure, arrays)
        if header["octavo.checksum"] != checksum:
            raise ValueError("its checksum does not match")
        keep_open &= sum(array.nbytes for array in arrays.values()) >= _SMALLEST_KEPT_OPEN
        constants = StoredConstants(arrays, marks, file.get_tensor, path) if keep_open else arrays
        program = decode(json.loads(structure), constants)
        verify(program)
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except MemoryError as error:
        raise OctavoError(f"{path} needs more memory than is free. Free some.") from error
    except (SafetensorError, *_MALFORMED) as error:
        raise OctavoError(
            f"{path} is damaged or is not an Octavo model ({error}). Copy or save it again."
        ) from error
    return program


def _check_header_size(start: bytes, subject: str, way_out: str) -> None:
    size = int.from_bytes(start[:8], "little")
    if start[8:9] == b"{" and size > MOST_HEADER_BYTES:
        raise OctavoError(
            f"{subject} has a header of {size:,} bytes, and the limit is {MOST_HEADER_BYTES:,}. "
            f"{way_out}"
        )


def _check_version(version: str | None, path: object) -> None:
    if version is None:
        raise OctavoError(
            f"{path} holds tensors but no Octavo model. Make one with `octavo quantize`."
        )
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"its version is {version!r:.20}")
    if int(version) > FORMAT_VERSION:
        raise OctavoError(
            f"{path} has format version {version}, and this Octavo reads up to "
            f"{FORMAT_VERSION}. Upgrade Octavo."
        )


def _checksum(
    structure: str, constants: Mapping[str, np.ndarray]
) -> tuple[str, dict[str, tuple[int, int]]]:
    """The checksum, and its running value before and after each constant."""
    checksum, marks = zlib.crc32(structure.encode()), {}
    for name in sorted(constants):
        marks[name] = checksum, (checksum := zlib.crc32(constants[name].data, checksum))
    return f"{checksum:08x}", marks
