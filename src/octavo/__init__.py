"""Octavo turns a PyTorch model into a fast int8 model.

Names are imported on first use, so that `import octavo` and `octavo.load` need no torch.
"""

from importlib import import_module
from typing import Any

from octavo.errors import OctavoError as OctavoError

_HOMES = {
    "capture": "octavo.graph.capture",
    "load": "octavo.engines.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
