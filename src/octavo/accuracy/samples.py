"""Cutting batches into pieces, and sharing them out between fitting and checking.

Pieces bound the memory of a backward pass whatever the batch size. How many are used depends on
the model's count of multiply-adds, never on a clock.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.accuracy.running import Inputs, is_out_of_memory, run
from octavo.accuracy.signals import is_signal
from octavo.errors import OctavoError
from octavo.graph.nodes import axis_of, is_float, is_layout, is_observer
from octavo.graph.watches import levels
from octavo.program.dims import symbol_name
from octavo.program.input_sizes import read_sizes

_PIECE_BYTES = 256 * 2**20
_PIECES_WANTED = 24
HELD_OUT_EVERY = 4
_ONE_IN, _FAR_FAINTER = 8, 100  # In power.


class Allowance(NamedTuple):
    """Pieces are taken until they hold `samples` and `multiply_adds`, or number `pieces`."""

    samples: int
    multiply_adds: float
    pieces: int


_FITTING = Allowance(samples=16, multiply_adds=6e10, pieces=96)
_RANGING = Allowance(samples=16, multiply_adds=7e10, pieces=96)
_HELD_OUT = Allowance(samples=12, multiply_adds=4e10, pieces=32)
_REVIEWED = Allowance(samples=0, multiply_adds=1e10, pieces=32)
ONE_LOOK = Allowance(samples=1, multiply_adds=5e8, pieces=8)


class Shares(NamedTuple):
    """`ranging` only helps to fit ranges. `held_out` is kept from fitting, to measure on.

    `reviewed` are other pieces, in which the worst sample is sought too.
    """

    fitting: list[Inputs]
    ranging: list[Inputs]
    held_out: list[Inputs]
    reviewed: list[Inputs]


def digest(tensors: Iterable[Tensor]) -> bytes:
    """Equal for equal contents, on every machine."""
    state = hashlib.blake2b(digest_size=16)
    for tensor in tensors:
        state.update(repr(tuple(tensor.shape)).encode())
        state.update(_bytes_by_row(tensor.reshape(1, tensor.numel())))
    return state.digest()


def least_usual(levels: Tensor) -> Tensor:
    """A sample below this level is one of a few that are far fainter than the rest."""
    return levels.sort(0).values[len(levels) // _ONE_IN] / _FAR_FAINTER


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
        leading = (symbol_name(dim) for x in self.interface.inputs for dim in x.shape[:1])
        self.batch_size = self.symbol or next(filter(None, leading), None)
        """The size that counts samples, even where they meet, as in a loss."""

    def share_out(self, batches: Sequence[Inputs]) -> Shares:
        """Every fourth distinct sample is held out. The batches' contents set their order."""
        distinct = self._without_faint(list(self._distinct(sorted(batches, key=digest))))
        count = sum(map(self.samples, distinct))
        others, held_out = list[Inputs](), list[Inputs]()
        start = 0 if count > 1 else 1
        for batch in distinct:
            is_held = (start + torch.arange(self.samples(batch))) % HELD_OUT_EVERY == 0
            held_out += self._chosen(batch, is_held)
            others += self._chosen(batch, ~is_held)
            start += len(is_held)
        size = -(-count // _PIECES_WANTED)
        others, held_out = self.cut(others, size), self.cut(self.joined(held_out, size), size)
        fitting = self.within(_FITTING, others)
        taken = set(map(id, fitting))
        ranging = self.within(_RANGING, [piece for piece in others if id(piece) not in taken])
        reviewed = self.within(_REVIEWED if held_out else _HELD_OUT, others)
        return Shares(fitting, ranging, self.within(_HELD_OUT, held_out), reviewed)

    def cut(self, batches: Sequence[Inputs], most_samples: int | None = None) -> list[Inputs]:
        return [piece for batch in batches for piece in self._pieces(batch, most_samples)]

    def within(self, allowance: Allowance, pieces: list[Inputs]) -> list[Inputs]:
        """At even steps, since the samples of one batch tend to be alike."""
        work = max(1, self._work_per_value * sum(map(_values, pieces)))
        samples = max(1, sum(map(self.samples, pieces)))
        wanted = max(
            math.ceil(allowance.samples / samples * len(pieces)),
            round(allowance.multiply_adds / work * len(pieces)),
        )
        count = min(len(pieces), allowance.pieces, wanted)
        return [pieces[index * len(pieces) // count] for index in range(count)]

    def samples(self, batch: Inputs) -> int:
        return self.sizes(batch)[self.symbol] if self.symbol else 1

    def sizes(self, batch: Inputs) -> dict[str, int]:
        return read_sizes(self.interface, [x.shape for x in batch])

    def axis(self, node: Node) -> int | None:
        """The axis of that tensor along which its samples lie."""
        return axis_of(node.meta.get("dims", ()), self.symbol)

    def _pieces(self, batch: Inputs, most_samples: int | None) -> Iterator[Inputs]:
        count = self.samples(batch)
        fitting = int(count * _PIECE_BYTES / max(1, self._bytes_per_value * _values(batch)))
        size = max(1, min(fitting, most_samples or count))
        if self.symbol is None or size >= count:
            yield batch
            return
        for rows in torch.arange(count).tensor_split(-(-count // size)):
            yield self._take(batch, self.symbol, rows)

    def _distinct(self, batches: Sequence[Inputs]) -> Iterator[Inputs]:
        seen: set[bytes] = set()
        for batch in batches:
            is_new = []
            for mark in self._marks(batch):
                is_new.append(mark not in seen)
                seen.add(mark)
            yield from self._chosen(batch, torch.tensor(is_new, dtype=torch.bool))

    def _without_faint(self, batches: list[Inputs]) -> list[Inputs]:
        """A few samples that are far fainter than the rest would raise every layer.

        They are left to be recomputed. Only a model's lone input can show which they are.
        """
        nodes = self.module.graph.find_nodes(op="placeholder")
        if (
            self.symbol is None
            or len(nodes) > 1
            or not is_signal(nodes[0], [x for (x,) in batches if x.numel()])
        ):
            return batches
        found = [levels(nodes[0], x, self.symbol).mean(1) for (x,) in batches]
        least = least_usual(torch.cat(found).nan_to_num(0.0))
        pairs = zip(batches, found, strict=True)
        return [x for batch, own in pairs for x in self._chosen(batch, ~(own < least))]

    def _marks(self, batch: Inputs) -> list[bytes]:
        """A digest of each sample, and of what its whole batch is given."""
        if self.symbol is None:
            return [digest(batch)]
        pairs = list(zip(batch, self._input_axes(self.symbol), strict=True))
        common = digest(x for x, axis in pairs if axis is None)
        rows = (_bytes_by_row(x.movedim(axis, 0)) for x, axis in pairs if axis is not None)
        return [
            hashlib.blake2b(b"".join(parts), digest_size=16, key=common).digest()
            for parts in zip(*rows, strict=True)
        ]

    def _chosen(self, batch: Inputs, is_chosen: Tensor) -> list[Inputs]:
        """Those samples as one batch, or no batch if there are none."""
        if not is_chosen.any():
            return []
        if self.symbol is None or is_chosen.all():
            return [batch]
        return [self._take(batch, self.symbol, is_chosen.nonzero().flatten())]

    def joined(self, batches: list[Inputs], most_samples: int) -> list[Inputs]:
        """Small neighbours of one shape run faster as one."""
        joined: list[Inputs] = []
        for batch in batches:
            has_room = joined and self.samples(joined[-1]) + self.samples(batch) <= most_samples
            if has_room and self.symbol and (both := self._cat(joined[-1], batch, self.symbol)):
                joined[-1] = both
            else:
                joined.append(batch)
        return joined

    def _cat(self, first: Inputs, second: Inputs, symbol: str) -> Inputs | None:
        if self.sizes(first) | {symbol: 0} != self.sizes(second) | {symbol: 0}:
            return None
        triples = list(zip(first, second, self._input_axes(symbol), strict=True))
        if not all(torch.equal(a, b) for a, b, axis in triples if axis is None):
            return None
        return [a if axis is None else torch.cat([a, b], axis) for a, b, axis in triples]

    def _input_axes(self, symbol: str) -> list[int | None]:
        return [axis_of(x.shape, symbol) for x in self.interface.inputs]

    def _take(self, batch: Inputs, symbol: str, rows: Tensor) -> Inputs:
        pairs = zip(batch, self._input_axes(symbol), strict=True)
        return [x if axis is None else x.index_select(axis, rows) for x, axis in pairs]

    def _separates(self, symbol: str, batches: Sequence[Inputs]) -> bool:
        """Whether a second sample gives the same outputs alone as it does beside the first."""
        batch = max(batches, key=lambda each: (min(self.sizes(each)[symbol], 2), digest(each)))
        count = self.sizes(batch)[symbol]
        if not count:
            return False
        try:
            first, second = (self._take(batch, symbol, torch.tensor([x])) for x in (0, count - 1))
            if digest(first) == digest(second):
                first = [*map(_altered, first, self._input_axes(symbol))]
            pair = self._cat(first, second, symbol) or ()
            self.sizes(pair)
            together, alone = run(self.module, pair), run(self.module, second)
        except (OctavoError, RuntimeError, IndexError) as error:  # It takes no such batch.
            if is_out_of_memory(error):
                raise
            return False
        outputs: Any = self.module.graph.output_node().args[0]
        for node, both, own in zip(outputs, together, alone, strict=True):
            axis = axis_of(node.meta.get("dims", ()), symbol)
            part = (both if axis is None else both.narrow(axis, 1, 1)).double().nan_to_num()
            own = own.double().nan_to_num()
            if part.shape != own.shape or torch.dist(part, own) > 1e-3 * own.norm():
                return False
        return True


def _altered(x: Tensor, sample_axis: int | None) -> Tensor:
    """Another sample that the model is likely to accept."""
    if sample_axis is None:
        return x
    return x.flip(-1) / 2 if x.is_floating_point() else x.flip(-1)


def _bytes_by_row(x: Tensor) -> Any:
    flat = x.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return flat.view(len(x), len(flat) // max(1, len(x))).numpy()


def _values(batch: Inputs) -> int:
    return sum(x.numel() for x in batch)
