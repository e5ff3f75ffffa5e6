"""An export on disk: one file, or for large weights one more beside it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from octavo.interop.extras import require_extra
from octavo.writing import FileKind, remove_companions, replacing, starts_like

_PRODUCER = "octavo"
# A model's first fields are its IR version and its producer's name.
_is_by_octavo = starts_like(rb"\x08.\x12\x06" + _PRODUCER.encode())
_is_by_torch = starts_like(rb"\x08.\x12\x07pytorch")
_OWN_CONSTANT = re.compile(r"q_\w+_(scales|steps)")


def _is_export(path: Path) -> bool:
    """Those of Octavo 0.3 and before name PyTorch as their producer."""
    return _is_by_octavo(path) or (
        _is_by_torch(path) and any(_OWN_CONSTANT.fullmatch(x.name) for x in _constants(path))
    )


ONNX_FILE = FileKind("an ONNX export by Octavo", _is_export)


@contextmanager
def replacing_export(path: str | os.PathLike[str], exported: Any) -> Iterator[Path]:
    """A draft of torch.onnx's result, which takes the place of `path` unless the block raises."""
    exported.model.producer_name, exported.model.producer_version = _PRODUCER, version("octavo")
    with replacing(path, ONNX_FILE) as draft:
        exported.save(draft)
        yield draft
        entries = (entry for x in _constants(Path(path)) for entry in x.external_data)
        old_weights = {entry.value for entry in entries if entry.key == "location"}
    remove_companions(path, old_weights)


def _constants(path: Path) -> Any:
    require_extra("onnx", "onnx", "ONNX export")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(path, "protobuf", load_external_data=False).graph.initializer
    except (FileNotFoundError, DecodeError):
        return ()
