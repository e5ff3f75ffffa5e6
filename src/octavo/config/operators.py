"""One name for each op, however it is spelled: `nn.ReLU`, `F.relu`, `torch.relu` or "relu"."""

import difflib
from collections.abc import Iterable

import torch
from torch import nn

from octavo.errors import OctavoError

CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
WEIGHTED = frozenset({"linear", "embedding", "convolution", *CONVOLUTIONS})

_PADS = ("Zero", "Constant", "Reflection", "Replication", "Circular")
# Spellings that capture turns into another op.
_SAME_AS = {
    "add": ["iadd"],
    "sub": ["isub", "subtract"],
    "mul": ["imul", "multiply"],
    "div": ["truediv", "itruediv", "divide", "true_divide"],
    "batch_norm": ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"],
    "cat": ["concat", "concatenate"],
    "interpolate": ["Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"],
    "pad": ["constant_pad_nd", *(f"{kind}Pad{rank}d" for kind in _PADS for rank in (1, 2, 3))],
    "floor_divide": ["floordiv"],
    "instance_norm": ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"],
    "permute": ["transpose", "movedim", "t"],
    "reshape": ["view", "flatten", "unflatten"],
}
_NEAREST = [f"upsample_nearest{rank}d" for rank in (1, 2, 3)]


def _key(name: str) -> str:
    return name.replace("_", "").lower()


def _functions(space: object) -> list[str]:
    names = (name for name in dir(space) if name.islower())
    return [name for name in names if name == name.strip("_")]


_NAMES = {
    _key(name): name
    for name in (
        *_functions(torch.Tensor),
        *_functions(torch._C._VariableFunctions),
        *_functions(nn.functional),
        *_NEAREST,
        "slice",
        "getitem",
    )
} | {_key(spelling): name for name, spellings in _SAME_AS.items() for spelling in spellings}


def find_op_name(op: object) -> str | None:
    """The name of a torch.nn class, a function, an ATen op or a string; None if it is no op."""
    if isinstance(op, type):
        base = next((cls for cls in op.__mro__ if vars(nn).get(cls.__name__) is cls), None)
        spelling = base.__name__ if base else ""
    else:
        spelling = op if isinstance(op, str) else getattr(op, "__name__", "")
    return _NAMES.get(_key(spelling.partition(".")[0]))


def op_name(op: object) -> str:
    if name := find_op_name(op):
        return name
    raise OctavoError(
        f"{spell(op)} is not an op. Give a torch.nn class such as nn.Linear, a function such as "
        f"torch.add, or its name.{nearest(spell(op), _NAMES.values())}"
    )


def spell(op: object) -> str:
    return getattr(op, "__name__", str(op))


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names most like `name`, or nothing if none is known."""
    close = difflib.get_close_matches(name, sorted(set(known)), n=3, cutoff=0)
    return f" The nearest are {', '.join(map(repr, close))}." if close else ""
