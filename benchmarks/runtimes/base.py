"""What the race needs of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from benchmarks.cache import Cache
from benchmarks.tasks import Batch

Arrays = dict[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]
Runner = Callable[[Arrays], np.ndarray]
"""Gives the model's main output, in a buffer that the next call may reuse."""


class Runtime(ABC):
    packages: tuple[str, ...] = ()
    """The packages whose versions decide its results, beside torch and transformers."""

    def __init__(self, name: str, cache: Cache, threads: int) -> None:
        self.name, self.cache, self.threads = name, cache, threads
        self.workload = cache.workload
        self.is_int8 = not name.endswith("-float")

    @abstractmethod
    def open(self, shapes: Shapes | None = None) -> Runner:
        """Load the model: for any input sizes, or tuned to `shapes` alone."""


def to_arrays(batches: Iterable[Batch]) -> list[Arrays]:
    return [{name: tensor.numpy() for name, tensor in batch.items()} for batch in batches]


def to_tensors(arrays: Arrays) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
