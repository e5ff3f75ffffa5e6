"""Read calibration batches, check them, and keep copies for the passes that come later."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from octavo.accuracy.samples import digest
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.values import tensors_in

MEMORY_LIMIT = 256 * 2**20


class Calibration:
    """`kept` holds the first batches, up to `MEMORY_LIMIT` bytes. `rest` yields the others once."""

    def __init__(self, forward: Forward, batches: Any) -> None:
        self.rest = read_batches(forward, batches)
        self.kept = keep_within(self.rest, MEMORY_LIMIT)
        if not self.kept:
            raise OctavoError(
                "The calibration data is empty, so no range can be measured. Give at least one "
                "batch of typical inputs; a generator that has been read once is empty."
            )
        self._marks: list[bytes] = []

    def offer(self, call: Call) -> None:
        """Keep a later batch in place of others, so that the choice does not follow the order.

        Those with the lowest digests stay, as many as it takes to fill the limit.
        """
        self.kept.append(call)
        self._marks += (digest(each.tensors()) for each in self.kept[len(self._marks) :])
        size = sum(each.nbytes() for each in self.kept)
        while len(self.kept) > 1:
            last = self._marks.index(max(self._marks))
            if (size := size - self.kept[last].nbytes()) < MEMORY_LIMIT:
                break
            del self.kept[last], self._marks[last]


def keep_within(calls: Iterator[Call], limit: int) -> list[Call]:
    """Take calls from the iterator until they fill `limit` bytes."""
    kept, size = [], 0
    for call in calls:
        kept.append(call)
        size += call.nbytes()
        if size >= limit:
            break
    return kept


def read_batch(forward: Forward, batch: Any) -> Call:
    """A checked copy of `batch`. A loader may reuse its buffers, and a model may write to them."""
    call = forward.read(batch)
    for name, value in forward.by_name(call).items():
        for tensor in tensors_in(value):
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                raise OctavoError(
                    f"{name} is sparse, nested or on the meta device. Give a dense tensor."
                )
    return call.copy()


def read_batches(forward: Forward, batches: Any) -> Iterator[Call]:
    if isinstance(batches, Tensor | np.ndarray | Mapping):  # Iterating would take it apart.
        batches = [batches]
    if isinstance(batches, str | bytes) or not _is_iterable(batches):
        raise OctavoError(
            f"The calibration data is a {type(batches).__name__}, but it must be an iterable of "
            "batches, such as a list of tensors or a DataLoader."
        )
    for index, batch in enumerate(batches):
        try:
            call = read_batch(forward, batch)
        except OctavoError as error:
            raise OctavoError(f"Calibration batch {index}: {error}") from error
        tensors = call.tensors()
        if not tensors or any(tensor.numel() for tensor in tensors):
            yield call


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")
