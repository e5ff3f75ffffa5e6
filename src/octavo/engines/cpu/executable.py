"""A Program compiled for one instruction set, and its plan for each set of input sizes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import NamedTuple, assert_never

import numpy as np

from octavo.engines.budget import Budget
from octavo.engines.cpu.arena import Recycler, Shelf, return_free_memory
from octavo.engines.cpu.attention import attention_kernel
from octavo.engines.cpu.channelwise import pool_kernel
from octavo.engines.cpu.compiler import Function, link
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import (
    FAULT_BUFFER,
    LINE,
    NODES_PER_STEP,
    Argument,
    Check,
    Kernel,
    Place,
    Schedule,
    Split,
    Workshop,
    round_up,
)
from octavo.engines.cpu.loops import loop_kernel
from octavo.engines.cpu.matmuls import matmul_kernel
from octavo.engines.cpu.products import product_kernel
from octavo.engines.cpu.recurrence import recurrence_kernel
from octavo.engines.cpu.runtime import Entry
from octavo.engines.cpu.scatter import scatter_kernel
from octavo.engines.cpu.twins import pattern
from octavo.engines.slots import assign_slots, filled_buffers
from octavo.program.dims import Dim, Sizes, evaluate
from octavo.program.program import Program, input_buffer
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Step,
    reads,
)
from octavo.program.stored import StoredConstants
from octavo.program.verify import extent


def generate(step: Step, shop: Workshop, index: int) -> Kernel:
    if extent(step) == 0:  # It never runs, so the verifier has not bounded its sizes.
        idle = Kernel("empty", shop, index)
        idle.schedule = lambda size, threads: Split(0, 0)
        return idle
    match step:
        case Loop():
            return loop_kernel(step, shop, index)
        case Pool():
            return pool_kernel(step, shop, index)
        case MatMul():
            return matmul_kernel(step, shop, index)
        case Attention():
            return attention_kernel(step, shop, index)
        case Scatter():
            return scatter_kernel(step, shop, index)
        case Recurrence():
            return recurrence_kernel(step, shop, index)
        case Product():
            return product_kernel(step, shop, index)
        case _:
            assert_never(step)


class KernelFacts(NamedTuple):
    name: str
    note: str
    packing_seconds: float
    packed_bytes: int


class Compiled(NamedTuple):
    """What is kept of a step's kernel."""

    function: Function
    arguments: list[Argument]
    schedule: Schedule
    scratch_size: Dim
    facts: KernelFacts

    def for_twin(self, buffers: dict[Hashable, str]) -> "Compiled":
        arguments = [
            Place(buffers.get(x.buffer, x.buffer)) if isinstance(x, Place) else x
            for x in self.arguments
        ]
        return self._replace(arguments=arguments)


class _Slot(NamedTuple):
    """`members` are its temporaries in order of use: their sizes, and whether they are filled."""

    members: list[tuple[Dim, bool]]
    places: list[int]


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a call that follows from the input sizes.

    `places` holds an address for each buffer, or where `in_arena` is 1 an offset into the arena.
    `memory_size` covers the arena, the threads' scratch and their counters. Each of `stretches` is
    the first step of a native call and the one after its last. Each output has its allocator.
    `unwritten` are the parts of the arena that a step might read before any has written them.
    """

    sizes: Sizes
    table: np.ndarray
    places: np.ndarray
    arena_size: int
    scratch_size: int
    memory_size: int
    threads: int
    unwritten: list[slice]
    stretches: tuple[tuple[int, int], ...]
    outputs: tuple[tuple[Callable[..., np.ndarray], tuple[int, ...], np.dtype], ...]


class Executable:
    def __init__(self, program: Program, isa: Isa, timed: bool = False) -> None:
        self.program = program
        self.places: dict[Hashable, int] = {FAULT_BUFFER: 0}  # Rows in the table of addresses.
        self.arrays: dict[Hashable, np.ndarray] = {}
        self.input_places = [
            self._place(input_buffer(i)) for i in range(len(program.interface.inputs))
        ]
        self.output_places = [self._place(output.buffer) for output in program.results]
        self.steps = self._generate(Workshop(isa, program.constants, timed))
        self.kernels = [step.facts for step in self.steps]
        self._extents = [*map(extent, program.steps)]
        self._fill_table()
        filled = filled_buffers(program)
        self._slots = [
            _Slot(
                [*dict.fromkeys((size, name in filled) for name, size in slot.items())],
                [*map(self._place, slot)],
            )
            for slot in assign_slots(program)
        ]
        self.in_arena = np.zeros(len(self.places), np.int64)
        self.in_arena[[place for slot in self._slots for place in slot.places]] = 1
        self._addresses = np.zeros(len(self.places), np.int64)
        for buffer, place in self.places.items():
            if isinstance(buffer, str) and buffer in program.constants:
                self.arrays[buffer] = np.ascontiguousarray(program.constants[buffer])
            if buffer in self.arrays:
                self._addresses[place] = self.arrays[buffer].ctypes.data
        # An output that the steps might not fill must not show what the process had there before.
        self._allocators = [
            Recycler().empty if x.buffer in filled else np.zeros for x in program.results
        ]
        self._release(program.constants.keys() - self.places.keys())
        if isinstance(program.constants, StoredConstants):
            return_free_memory()

    def _release(self, constants: Iterable[str]) -> None:
        if isinstance(self.program.constants, StoredConstants):
            self.program.constants.release(constants)

    def _place(self, buffer: Hashable) -> int:
        return self.places.setdefault(buffer, len(self.places))

    def _generate(self, shop: Workshop) -> list[Compiled]:
        """Weight by weight, so that only one at a time is in memory both plain and packed."""
        program, compiled = self.program, {}
        twins: dict[Hashable, tuple[Compiled, list[str]]] = {}
        viewed = {view.buffer for step in program.steps for view in reads(step)}
        shelf = Shelf(2 * sum(array.nbytes for array in program.constants.values()) + (1 << 12))
        for weight, indices in _by_weight(program.steps):
            for index in indices:
                step = program.steps[index]
                likeness, buffers = pattern(step) if weight is None else (None, [])
                if likeness in twins:
                    twin, its_buffers = twins[likeness]
                    compiled[index] = twin.for_twin(dict(zip(its_buffers, buffers, strict=True)))
                    continue
                compiled[index] = _compile(step, shop, index)
                if weight is None and not (shop.was_consulted or shop.packed):
                    twins[likeness] = compiled[index], buffers
            self.arrays |= {k: shelf.put(x) for k, x in shop.packed.items() if k not in self.arrays}
            shop.forget()
            if weight is not None and weight not in viewed:
                self._release([weight])
        shop.close()
        return [compiled[index] for index in range(len(program.steps))]

    def _fill_table(self) -> None:
        """A row of `Entry` for each step, and then each step's arguments."""
        wanted = (x for step in self.steps for x in (step.function, *step.arguments))
        self._code = link(x for x in wanted if isinstance(x, Function))
        table = [0] * (len(Entry) * len(self.steps))
        self._formulas: dict[Dim, list[int]] = defaultdict(list)
        self._spans: list[int] = []
        for index, step in enumerate(self.steps):
            table[index * len(Entry) + Entry.KERNEL] = self._code[step.function.key].address
            table[index * len(Entry) + Entry.ARGUMENTS] = 8 * len(table)
            self._spans.append(len(table))
            for argument in step.arguments:
                if isinstance(argument, Place):
                    argument = 8 * self._place(argument.buffer)
                elif isinstance(argument, Check):
                    argument = index * NODES_PER_STEP + argument.node
                elif isinstance(argument, Function):
                    argument = self._code[argument.key].address
                elif not isinstance(argument, int):
                    self._formulas[argument].append(len(table))
                    argument = 0
                table.append(_wrapped(argument))
        self._table = np.array(table, np.int64)

    def plan(self, sizes: Sizes, threads: int, budget: Budget) -> Plan:
        """Raises an OctavoError if the call would need more memory than `budget` allows."""
        size = functools.cache(lambda dim: evaluate(dim, sizes))
        splits = [
            step.schedule(size, threads) if size(elements) else Split(0, 0)
            for step, elements in zip(self.steps, self._extents, strict=True)
        ]
        threads = min(threads, max([1, *(split.tasks for split in splits if split.shared)]))
        running = (step for step, split in zip(self.steps, splits, strict=True) if split.tasks)
        scratch_size = max([0, *(size(step.scratch_size) for step in running)])
        slot_sizes = [round_up(max(size(n) for n, _ in x.members), LINE) for x in self._slots]
        arena_size, counters = sum(slot_sizes), len(splits) * (threads + 1) * LINE
        memory_size = arena_size + threads * scratch_size + counters
        outputs = tuple(
            (allocator, tuple(map(size, x.shape)), np.dtype(x.dtype))
            for allocator, x in zip(self._allocators, self.program.results, strict=True)
        )
        budget.check_memory(sizes, memory_size + sum(prod(s) * t.itemsize for _, s, t in outputs))

        table, places = self._table.copy(), self._addresses.copy()
        for formula, positions in self._formulas.items():
            table[positions] = _wrapped(size(formula))
        if splits:
            rows = table[: len(splits) * len(Entry)].reshape(-1, len(Entry))
            rows[:, Entry.TASKS], table[self._spans], rows[:, Entry.SHARED] = zip(
                *splits, strict=True
            )
        unwritten: list[slice] = []
        for slot, start in zip(self._slots, accumulate([0, *slot_sizes]), strict=False):
            places[slot.places], written = start, 0
            for member, is_filled in slot.members:
                if size(member) > written and not is_filled:
                    unwritten.append(slice(start + written, start + size(member)))
                written = max(written, size(member))
        stretches = budget.stretches(sizes)
        return Plan(
            sizes,
            table,
            places,
            arena_size,
            scratch_size,
            memory_size,
            threads,
            unwritten,
            stretches,
            outputs,
        )


def _compile(step: Step, shop: Workshop, index: int) -> Compiled:
    packing = shop.packing_seconds
    k = generate(step, shop, index)
    facts = KernelFacts(k.name, k.note, shop.packing_seconds - packing, k.packed_bytes)
    function = Function(k.name, shop.isa, functools.partial(str, k.ir()))
    return Compiled(function, k.arguments, k.schedule, k.scratch_size, facts)


def _by_weight(steps: Sequence[Step]) -> Iterator[tuple[str | None, list[int]]]:
    """The steps that use each weight. Those with no weight come one by one."""
    groups: dict[str | int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        groups[getattr(step, "weight", index)].append(index)
    return ((key if isinstance(key, str) else None, group) for key, group in groups.items())


def _wrapped(number: int) -> int:
    """As int64. A range may wrap, and nothing bounds the stride of an axis with one element."""
    return (number + 2**63) % 2**64 - 2**63
