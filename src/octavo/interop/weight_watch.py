"""Notice that the tensors which a region was quantized from have changed.

PyTorch counts most writes, and tells of each optimizer's step. It shows nothing of a write through
`.data` or NumPy, of batch norm's update, or of any write in inference mode. For those, each call
verifies another sample of every tensor.
"""

import functools
import weakref
from collections.abc import Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from octavo.interop.checksums import Checksums

_SHARE_OF_TIME = 0.02
_SHORT_CALL = 1e-4  # Seconds, of which the smallest sample takes that share already.
# Groups of the checksums that are verified for each second of a call.
_SLOWEST_PACE, _FIRST_PACE, _FASTEST_PACE = 1e3, 1e5, 2e6

_watches: weakref.WeakValueDictionary[int, "WeightWatch"] = weakref.WeakValueDictionary()
_version = attrgetter("_version")


class WeightWatch:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._counted = [place for place, x in enumerate(tensors) if not x.is_inference()]
        self._state, self._is_stale = self._state_of(tensors), False
        self._memory = [x.detach() for x in tensors]  # No other tensor can get these addresses.
        self._checksums, self._pace = Checksums(tensors), _FIRST_PACE
        self._trained = {id(x) for x in tensors if x.requires_grad}
        if self._trained:
            _listen_to_optimizers()
            _watches[id(self)] = self

    def shows_change(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one is known by now, without reading any values."""
        return self._is_stale or self._state_of(tensors) != self._state

    def finds_change(self, seconds: float) -> bool:
        """Verify the next sample, which is sized for a call that took this long."""
        if seconds < _SHORT_CALL:
            differs = self._checksums.differ(0.0)
        else:
            start = perf_counter()
            differs = self._checksums.differ(self._pace * seconds / (self._checksums.groups or 1))
            is_slow = perf_counter() - start > _SHARE_OF_TIME * seconds
            pace = self._pace * (0.8 if is_slow else 1.1)
            self._pace = min(max(pace, _SLOWEST_PACE), _FASTEST_PACE)
        if differs:
            self._is_stale = True
        return differs

    def note_step(self, parameters: set[int]) -> None:
        if not self._trained.isdisjoint(parameters):
            self._is_stale = True

    def _state_of(self, tensors: Sequence[Tensor]) -> list[int]:
        counted = map(tensors.__getitem__, self._counted)
        return [*map(Tensor.data_ptr, tensors), *map(_version, counted)]


@functools.cache
def _listen_to_optimizers() -> None:
    """A fused step counts no write, and may change only a few rows of an embedding."""
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if watches := [each() for each in _watches.valuerefs()]:
        groups = optimizer.param_groups
        stepped = {id(x) for group in groups for x in group["params"] if x.grad is not None}
        for watch in filter(None, watches):
            watch.note_step(stepped)
