"""Calibration under torch.distributed: each rank observes its shard, and the statistics merge."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from octavo.api.batches import MEMORY_LIMIT, Calibration, keep_within, read_batches
from octavo.api.stages import Staged, calibrate, graphs_of, require, takes
from octavo.errors import OctavoError
from octavo.graph.capture.calls import Call, Forward
from octavo.graph.capture.errors import summary
from octavo.graph.capture.samples import Samples
from octavo.graph.layers import activation_observers
from octavo.observers.base import Observer

T = TypeVar("T")


class Ranks:
    """The processes of a group. Each must make the same calls in the same order."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise OctavoError(
                "torch.distributed is not set up, so there are no ranks to calibrate with. "
                "Call torch.distributed.init_process_group first."
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise OctavoError(f"{group!r} is no process group that this rank is in. Give one.")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails they all raise, so that none waits for ever."""
        outcomes: list[Any] = [None] * self.size
        try:
            own = pickle.dumps(work())
        except Exception as error:
            cause = str(error) if isinstance(error, OctavoError) else summary(error)
            dist.all_gather_object(outcomes, cause, self.group)
            raise
        dist.all_gather_object(outcomes, own, self.group)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, str):
                raise OctavoError(f"Rank {rank} failed: {outcome}")
        return [pickle.loads(outcome) for outcome in outcomes]

    def from_the_first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work. Gathering its result would take a copy for each rank."""
        made: list[Any] = [None]

        def make() -> None:
            made[0] = pickle.dumps(work()) if self.rank == 0 else None

        self.gather(make)
        dist.broadcast_object_list(made, group=self.group, group_src=0)
        return pickle.loads(made[0])


def merge_calibration(prepared: Staged, group: Any = None) -> None:
    """Give every rank's `prepared` the statistics of all. Each calls it once, after its batches.

    `group` is a torch.distributed process group, by default that of all ranks.
    """
    ranks = Ranks(group)

    def statistics() -> Any:
        require(prepared, "observed")
        return _observers(prepared), prepared.meta["samples"].share(ranks.size)

    observers, samples = zip(*ranks.gather(statistics), strict=True)
    if len({tuple(each.label for each in own) for own in observers}) > 1:
        raise OctavoError(
            "The ranks have prepared different graphs. Give prepare the same model, example "
            "and qconfig on each."
        )
    for own, *everyones in zip(_observers(prepared), *observers, strict=True):
        pinned = own.pinned
        own.reset()
        for other in everyones:  # In the same order on every rank.
            own.merge(other)
        own.pinned = pinned
    prepared.meta["samples"] = Samples.interleaved(samples)


def calibrate_together(
    ranks: Ranks, model: nn.Module, shard: Any, prepare: Callable[[Sequence[Call]], Staged]
) -> tuple[Staged, Calibration]:
    """The calibrated model, and the first batches of all shards for `refine`."""
    forward = Forward.of(model)
    calls = read_batches(forward, shard)
    kept = ranks.gather(lambda: keep_within(calls, MEMORY_LIMIT // ranks.size))
    own, data = kept[ranks.rank], Calibration(forward, _interleaved(kept))
    shown = _interleaved(kept)
    prepared: Any = None

    def observe() -> Call | None:
        """Stops at a call for which the model must be captured again."""
        nonlocal prepared
        calibrate(prepared := prepare(shown), own)
        for call in calls:
            if not takes(prepared, call):
                own.append(call)
                return call
            calibrate(prepared, [call])
        return None

    while unforeseen := [call for call in ranks.gather(observe) if call]:
        shown += unforeseen
        data.kept += unforeseen
    merge_calibration(prepared, ranks.group)
    return prepared, data


def _observers(prepared: Staged) -> list[Observer]:
    return [each for graph in graphs_of(prepared) for each in activation_observers(graph)]


def _interleaved(shards: Iterable[list[Call]]) -> list[Call]:
    """The order of the whole, if rank `r` of `n` has `batches[r::n]`."""
    return [call for turn in zip_longest(*shards) for call in turn if call]
