"""Cutting batches into pieces, and sharing them out between fitting and checking.

Pieces bound the memory of a backward pass whatever the batch size. How many are used depends on
the model's count of multiply-adds, never on a clock.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from octavo.accuracy.running import Inputs, run
from octavo.errors import OctavoError
from octavo.graph.nodes import is_float, is_layout, is_observer
from octavo.program.dims import Shape, symbol_name
from octavo.program.input_sizes import read_sizes

_PIECE_BYTES = 256 * 2**20
_PIECES_WANTED = 24


class Allowance(NamedTuple):
    """Pieces are taken until they hold `samples` and `multiply_adds`, or number `pieces`."""

    samples: int
    multiply_adds: float
    pieces: int


_FITTING = Allowance(samples=16, multiply_adds=6e10, pieces=96)
_RANGING = Allowance(samples=16, multiply_adds=7e10, pieces=96)
_CHECKING = Allowance(samples=12, multiply_adds=4e10, pieces=32)
ONE_LOOK = Allowance(samples=1, multiply_adds=5e8, pieces=8)


class Shares(NamedTuple):
    """`ranging` only helps to fit ranges. `checking` is set aside, unless there is one sample."""

    fitting: list[Inputs]
    ranging: list[Inputs]
    checking: list[Inputs]


def set_aside(count: int) -> int:
    """How many of the last batches are kept from fitting."""
    return max(1, count // 4) if count > 1 else 0


class Cutter:
    """Cuts along the size whose samples the graph treats apart from each other, if it has one."""

    def __init__(self, module: GraphModule, batches: Sequence[Inputs]) -> None:
        self.module, self.interface = module, module.meta["interface"]
        nodes = module.graph.nodes
        example = (node.meta["shape"] for node in nodes if node.op == "placeholder")
        values = max(1, sum(map(math.prod, example)))
        choices = (node.meta["choice"] for node in nodes if "choice" in node.meta)
        computed = (x for x in nodes if x.op == "call_function" and is_float(x))
        written = (x.meta["shape"] for x in computed if not (is_layout(x) or is_observer(x)))
        self._work_per_value = sum(choice.multiply_adds for choice in choices) / values
        self._bytes_per_value = 4 * sum(map(math.prod, written)) / values
        first_axes = (symbol_name(dim) for x in self.interface.inputs for dim in x.shape[:2])
        symbols = filter(None, dict.fromkeys(first_axes))
        self.symbol = next((each for each in symbols if self._separates(each, batches)), None)

    def share_out(self, batches: Sequence[Inputs]) -> Shares:
        size = -(-sum(map(self._samples, batches)) // _PIECES_WANTED)
        if len(batches) == 1:
            batches = self.cut(batches, size)
        cut = len(batches) - set_aside(len(batches))
        fitting, checking = self.cut(batches[:cut], size), self.cut(batches[cut:], size)
        chosen = self.within(_FITTING, fitting)
        taken = set(map(id, chosen))
        others = self.within(_RANGING, [piece for piece in fitting if id(piece) not in taken])
        return Shares(chosen, others, self.within(_CHECKING, checking or fitting))

    def cut(self, batches: Sequence[Inputs], most_samples: int | None = None) -> list[Inputs]:
        return [piece for batch in batches for piece in self._pieces(batch, most_samples)]

    def _pieces(self, batch: Inputs, most_samples: int | None) -> Iterator[Inputs]:
        count = self._samples(batch)
        fitting = int(count * _PIECE_BYTES / max(1, self._bytes_per_value * _values(batch)))
        size = max(1, min(fitting, most_samples or count))
        if self.symbol is None or size >= count:
            yield batch
            return
        for start in range(0, count, size):
            yield self._narrow(batch, self.symbol, start, min(size, count - start))

    def within(self, allowance: Allowance, pieces: list[Inputs]) -> list[Inputs]:
        """At even steps, since neighbours in a data set tend to be alike."""
        work = max(1, self._work_per_value * sum(map(_values, pieces)))
        samples = max(1, sum(map(self._samples, pieces)))
        share = max(allowance.samples / samples, allowance.multiply_adds / work)
        count = min(len(pieces), allowance.pieces, math.ceil(share * len(pieces)))
        return [pieces[index * len(pieces) // count] for index in range(count)]

    def _samples(self, batch: Inputs) -> int:
        return self._sizes(batch)[self.symbol] if self.symbol else 1

    def _sizes(self, batch: Inputs) -> dict[str, int]:
        return read_sizes(self.interface, [x.shape for x in batch])

    def _narrow(self, batch: Inputs, symbol: str, start: int, count: int) -> Inputs:
        shapes = (x.shape for x in self.interface.inputs)
        return [
            x[_window(dims, symbol, start, count)] for x, dims in zip(batch, shapes, strict=True)
        ]

    def _separates(self, symbol: str, batches: Sequence[Inputs]) -> bool:
        """Whether a second sample gives the same outputs alone as it does beside the first."""
        batch = next((each for each in batches if self._sizes(each)[symbol] > 1), None)
        if batch is None:
            return False
        try:
            pair, second = (self._narrow(batch, symbol, *span) for span in ((0, 2), (1, 1)))
            self._sizes(pair), self._sizes(second)
            together, alone = run(self.module, pair), run(self.module, second)
        except (OctavoError, RuntimeError, IndexError):
            return False
        outputs: Any = self.module.graph.output_node().args[0]
        for node, both, own in zip(outputs, together, alone, strict=True):
            part = both[_window(node.meta.get("dims", ()), symbol, 1, 1)].double().nan_to_num()
            own = own.double().nan_to_num()
            if part.shape != own.shape or torch.dist(part, own) > 1e-3 * own.norm():
                return False
        return True


def _window(dims: Shape, symbol: str, start: int, count: int) -> tuple[slice, ...]:
    part = slice(start, start + count)
    return tuple(part if symbol_name(dim) == symbol else slice(None) for dim in dims)


def _values(batch: Inputs) -> int:
    return sum(x.numel() for x in batch)
