"""Find what a module does besides returning a result. Its parent may rely on that."""

from typing import Any

from torch import nn

from octavo.graph.capture.calls import Call
from octavo.graph.capture.errors import NotCapturable
from octavo.graph.capture.values import describe


def run_checking_purity(model: nn.Module, call: Call) -> Any:
    """The result of `call`. Raises NotCapturable if a graph would leave out one of its effects."""
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise NotCapturable(f"{name} has a hook")
    own = call.copy()
    arguments = describe((own.args, own.kwargs), [])
    versions = [tensor._version for tensor in own.tensors()]
    before = _attributes(model)
    result = model(*own.args, **own.kwargs)
    if describe((own.args, own.kwargs), []) != arguments:
        raise NotCapturable("it changes a container that it is given")
    if [tensor._version for tensor in own.tensors()] != versions:
        raise NotCapturable("it writes to its input")
    for name, (value, state) in _attributes(model).items():
        if name not in before or before[name][0] is not value or before[name][1] != state:
            raise NotCapturable(f"it changes its attribute {name}")
    return result


def _attributes(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each attribute with a mark of its contents. PyTorch's own layers keep only caches."""
    found = {}
    for path, module in model.named_modules():
        if not type(module).__module__.startswith("torch.nn."):
            for name, value in (vars(module) | module._buffers).items():
                size = len(value) if isinstance(value, list | dict | set) else None
                found[f"{path}.{name}".lstrip(".")] = value, (size, getattr(value, "_version", 0))
    return found
