"""Libraries that a plain install of Octavo lacks."""

from importlib.util import find_spec

from octavo.errors import OctavoError


def require_extra(extra: str, module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise OctavoError(
            f"{purpose} needs {module}, which is not installed. Install Octavo with its extra "
            f"`{extra}`. In a clone: pip install '.[{extra}]'"
        )


def require_hub_extra(module: str, purpose: str) -> None:
    require_extra("hub", module, purpose)
