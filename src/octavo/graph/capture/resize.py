"""Make inputs of other sizes from an example."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, count, islice
from typing import TypeAlias

import torch
from torch import Tensor

from octavo.graph.capture.legal_indices import LegalIndices
from octavo.graph.capture.subject import Subject

Axis: TypeAlias = tuple[int, int]  # Which input, and which of its axes.

_MOST_COMBINATIONS = 64


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Cut or repeat along the given axes, so that ids and masks keep legal values."""
    result = list(tensors)
    for (index, axis), size in sizes.items():
        if 0 < (old := result[index].shape[axis]) != size:
            result[index] = result[index].index_select(axis, torch.arange(size) % old)
    return result


def axes_of(tensors: Sequence[Tensor]) -> dict[Axis, int]:
    return {(i, axis): size for i, x in enumerate(tensors) for axis, size in enumerate(x.shape)}


def accepts_sizes(subject: Subject, sizes: Mapping[Axis, int]) -> bool:
    tensors = resized(subject.example, sizes)
    with LegalIndices():
        return subject.accepts(tensors)


def grow_single_axes(subject: Subject) -> dict[Axis, int]:
    """Larger sizes for the example's axes of size 1, as far as the model accepts them.

    Export fixes a size of 1. Each group of axes that must grow together gets a size that no other
    axis has, so that nothing is accepted through a coincidence.
    """
    axes = axes_of(subject.example)
    single = [axis for axis, size in axes.items() if size == 1]
    grown: dict[Axis, int] = {}

    def try_growing(group: Iterable[Axis], size: int) -> None:
        trial = dict.fromkeys(group, size)
        if not trial.keys() & grown.keys() and accepts_sizes(subject, grown | trial):
            grown.update(trial)

    for group in dict.fromkeys(_groups(single)):
        taken = {*axes.values(), *grown.values()}
        try_growing(group, next(size for size in count(2) if size not in taken))
    # An axis that broadcast against a growing one can only follow it.
    for axis in single:
        for size in sorted({size for (index, _), size in grown.items() if index != axis[0]}):
            try_growing([axis], size)
    return grown


def _groups(axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """The same axis of all inputs is the likeliest group, as with token ids and their mask."""
    for position in sorted({axis for _, axis in axes}):
        yield tuple(each for each in axes if each[1] == position)
    subsets = (x for size in range(1, len(axes) + 1) for x in combinations(axes, size))
    yield from islice(subsets, _MOST_COMBINATIONS)
