"""A Program compiled for one instruction set, and its plan for each set of input sizes."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from octavo.engines.cpu.arena import allocate
from octavo.engines.cpu.channelwise import depthwise_kernel, is_depthwise, pool_kernel
from octavo.engines.cpu.compiler import function_address
from octavo.engines.cpu.gemm import gemm_kernel
from octavo.engines.cpu.isa import Isa
from octavo.engines.cpu.kernel import LINE, Kernel, Schedule, Split, Workshop, round_up
from octavo.engines.cpu.loops import loop_kernel
from octavo.engines.cpu.matmuls import attention_kernel, matmul_kernel
from octavo.engines.cpu.recurrence import recurrence_kernel
from octavo.engines.cpu.runtime import Entry
from octavo.engines.cpu.scatter import scatter_kernel
from octavo.engines.cpu.winograd import suits_winograd, winograd_kernel
from octavo.engines.slots import assign_slots
from octavo.program.dims import Dim, Sizes, evaluate
from octavo.program.program import Program, input_buffer
from octavo.program.steps import Attention, Loop, MatMul, Pool, Recurrence, Scatter, Step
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
    if is_depthwise(step):
        return depthwise_kernel(step, shop, index)
    return (winograd_kernel if suits_winograd(step, shop) else gemm_kernel)(step, shop, index)


@dataclass(frozen=True)
class KernelFacts:
    name: str
    note: str
    packing_seconds: float
    packed_bytes: int


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a call that follows from the input sizes.

    `places` holds an address for each buffer, or where `in_arena` is 1 an offset into the arena.
    """

    sizes: Sizes
    table: np.ndarray
    places: np.ndarray
    arena_size: int
    scratch_size: int
    threads: int
    outputs: tuple[tuple[tuple[int, ...], np.dtype], ...]


class Executable:
    def __init__(self, program: Program, isa: Isa, timed: bool = False) -> None:
        self.program = program
        shop = Workshop(isa, program.constants, timed)
        self.kernels: list[KernelFacts] = []
        self.input_places = [
            shop.place(input_buffer(i)) for i in range(len(program.interface.inputs))
        ]
        self.output_places = [shop.place(output.buffer) for output in program.outputs]
        self.steps: list[tuple[Dim, Schedule, Dim, int]] = []
        table: list[Dim] = [0] * (len(Entry) * len(program.steps))
        for index, step in enumerate(program.steps):
            packing = shop.packing_seconds
            kernel = generate(step, shop, index)
            if timed:
                self.kernels.append(
                    KernelFacts(
                        kernel.name,
                        kernel.note,
                        shop.packing_seconds - packing,
                        kernel.packed_bytes,
                    )
                )
            row = index * len(Entry)
            table[row + Entry.KERNEL] = function_address(kernel.ir(), kernel.name, isa)
            table[row + Entry.ARGUMENTS] = 8 * len(table)
            self.steps.append((extent(step), kernel.schedule, kernel.scratch_size, len(table)))
            table += kernel.arguments
        self._table = np.array([x if isinstance(x, int) else 0 for x in table], np.int64)
        self._formulas: dict[Dim, list[int]] = {}
        for position, entry in enumerate(table):
            if not isinstance(entry, int):
                self._formulas.setdefault(entry, []).append(position)

        self._slots = [
            (set(slot.values()), [shop.place(name) for name in slot])
            for slot in assign_slots(program)
        ]
        self.places = shop.places
        self.in_arena = np.zeros(len(shop.places), np.int64)
        self.in_arena[[place for _, places in self._slots for place in places]] = 1
        self.arrays: dict[Hashable, np.ndarray] = _gather(shop.packed)
        for name in program.constants.keys() & shop.places.keys():
            self.arrays[name] = np.ascontiguousarray(program.constants[name])
        self._places = np.zeros(len(shop.places), np.int64)
        for buffer, array in self.arrays.items():
            self._places[shop.place(buffer)] = array.ctypes.data

    def plan(self, sizes: Sizes, threads: int) -> Plan:
        size = functools.cache(lambda dim: evaluate(dim, sizes))
        table, places = self._table.copy(), self._places.copy()
        for formula, positions in self._formulas.items():
            table[positions] = (size(formula) + 2**63) % 2**64 - 2**63  # A range may wrap.
        scratch_size = helpers = 0
        for index, (elements, schedule, scratch, arguments) in enumerate(self.steps):
            split = schedule(size, threads) if size(elements) else Split(0, 0)
            table[index * len(Entry) + Entry.TASKS] = split.tasks
            table[index * len(Entry) + Entry.SHARED] = split.shared
            table[arguments] = split.span
            scratch_size = max(scratch_size, size(scratch) if split.tasks else 0)
            helpers = max(helpers, split.tasks - 1 if split.shared else 0)
        arena_size = 0
        for members, slot_places in self._slots:
            places[slot_places] = arena_size
            arena_size += round_up(max(map(size, members)), LINE)
        outputs = tuple(
            (tuple(map(size, x.shape)), np.dtype(x.dtype)) for x in self.program.outputs
        )
        return Plan(
            sizes, table, places, arena_size, scratch_size, min(threads, helpers + 1), outputs
        )


def _gather(arrays: dict[Hashable, np.ndarray]) -> dict[Hashable, np.ndarray]:
    """Copy packed arrays into one block, in the order of their use."""
    block = allocate(sum(round_up(array.nbytes, LINE) for array in arrays.values()))
    copies, start = {}, 0
    for name, array in arrays.items():
        copies[name] = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copies[name][...] = array
        start += round_up(array.nbytes, LINE)
    return copies
