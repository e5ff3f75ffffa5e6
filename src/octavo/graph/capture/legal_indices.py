"""Keep made-up inputs from crashing the kernels that trust their offsets, lengths or indices.

Cutting and repeating an example breaks what ties its inputs together: offsets then fall, or point
past the end. Most kernels raise, but some read out of bounds. Those get legal values instead, in
the model and in its graph alike, so that the two can still be compared.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.graph.capture.scopes import LocalDispatchMode

_TRUSTING = re.compile("sparse|nested|jagged|ctc_loss|convert_indices|ldl_solve")


class LegalIndices(LocalDispatchMode):
    """Sees each kernel's own arguments, so it also mends offsets that the model computes."""

    def __init__(self) -> None:
        super().__init__()
        self.changes: list[tuple[Tensor, Tensor]] = []
        """Each tensor that a kernel was not given, and what it got instead."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace not in ("aten", "octavo") or _TRUSTING.search(name):
            mend = _point_at_the_start
        elif name.startswith("_embedding_bag"):
            mend = _even_bags
        elif name == "segment_reduce":
            mend = _even_segments
        else:
            return op(*args, **kwargs)
        names = [argument.name for argument in op._schema.arguments[: len(args)]]
        given = dict(zip(names, args, strict=True)) | kwargs
        mended = given | mend(given)
        for old, new in zip(tree_leaves(given), tree_leaves(mended), strict=True):
            if old is not new and isinstance(old, Tensor) and not torch.equal(old, new):
                self.changes.append((old, new))
        return op(*[mended.pop(each) for each in names], **mended)


def zeroed_if_index(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.dtype in (torch.int32, torch.int64) else tensor


def _point_at_the_start(given: dict[str, Any]) -> dict[str, Any]:
    """Zero is legal as an index, an offset and a length, whatever the kernel."""
    mended = tree_map_only(Tensor, zeroed_if_index, given)
    if isinstance(boxes := given.get("rois"), Tensor):  # torchvision's start with an image's index.
        mended["rois"] = boxes.index_fill(-1, torch.tensor(0), 0)
    return mended


def _even_bags(given: dict[str, Any]) -> dict[str, Any]:
    offsets, total = given["offsets"], given["indices"].numel()
    has_last = given.get("include_last_offset", False)
    own = offsets.flatten().tolist() + [total] * (not has_last)
    if own[:1] == [0] and own[-1] == total and own == sorted(own):
        return {}
    bounds = _even_bounds(total, offsets.numel() - has_last)
    return {"offsets": bounds[: offsets.numel()].to(offsets.dtype).view_as(offsets)}


def _even_segments(given: dict[str, Any]) -> dict[str, Any]:
    total = given["data"].shape[given.get("axis", 0)]
    if (offsets := given.get("offsets")) is not None:
        bounds = _even_bounds(total, offsets.shape[-1] - 1)
        return {"offsets": torch.empty_like(offsets).copy_(bounds)}
    lengths = given["lengths"]
    bounds = _even_bounds(total, lengths.shape[-1])
    return {"lengths": torch.empty_like(lengths).copy_(bounds.diff())}


def _even_bounds(total: int, parts: int) -> Tensor:
    return torch.arange(parts + 1) * total // max(parts, 1)
