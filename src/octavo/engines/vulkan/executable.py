"""A Program compiled for one adapter, and its plan for each set of input sizes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from octavo.engines.budget import Budget
from octavo.engines.slots import filled_buffers, share_slots
from octavo.engines.vulkan.bindings import Form, assemble, is_written
from octavo.engines.vulkan.device import Device, Pipeline, copy_to_texture
from octavo.engines.vulkan.kernels import generate
from octavo.engines.vulkan.shader import ROUND_NAME, Kernel, Workshop
from octavo.engines.vulkan.tuning import Tuning
from octavo.errors import OctavoError
from octavo.program.dims import Dim, Sizes, evaluate
from octavo.program.program import Program
from octavo.program.stored import StoredConstants
from octavo.program.views import ITEM_SIZES

_OWN_BINDINGS = 6  # Beside its expressions' operands: a step's input, weights, results and fault.
_MOST_COUNT = 2**31 - 2**16  # The threads past a tensor's end must not wrap either.


class Dispatch(NamedTuple):
    """`offset` places its parameters."""

    step: int
    kernel: Kernel
    pipeline: Pipeline
    forms: tuple[Form, ...]
    grid: tuple[int, int]
    offset: int


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a call that follows from the input sizes. `bytes` has each buffer's."""

    sizes: Sizes
    dispatches: list[Dispatch]
    bytes: dict[str, int]
    parameters: Any
    outputs: list[tuple[tuple[int, ...], np.dtype]]


class Executable:
    """`constants` are on the device, as buffers or textures. `slots` places the temporaries."""

    def __init__(self, program: Program, device: Device, tuning: Tuning, exact: bool) -> None:
        self.program, self.device, self.tuning = program, device, tuning
        self._most_bindings = device.limits["max-storage-buffers-per-shader-stage"]
        self._alignment = max(4, device.limits["min-uniform-buffer-offset-alignment"] // 4)
        shop = Workshop(tuning, exact, program.constants, program.buffers())
        self.launches = generate(program, shop, self._most_bindings - _OWN_BINDINGS)
        self.checks, self.packing_seconds = shop.checks, shop.packing_seconds
        touched = [launch.buffers for launch in self.launches]
        self._bytes = {
            name: shop.buffers[name].size * ITEM_SIZES[shop.buffers[name].dtype]
            for names in [*touched, [x.buffer for x in program.results]]
            for name in names
        }
        inner = {*program.temporaries, *shop.scratches} - {x.buffer for x in program.results}
        slots = share_slots({x: size for x, size in self._bytes.items() if x in inner}, touched)
        self.slots = {name: number for number, slot in enumerate(slots) for name in slot}
        filled = filled_buffers(program, skips_dead_rows=False)
        self.unfilled = (self._bytes.keys() & program.temporaries.keys()) - filled
        self.constants = {
            name: self._upload(arrays[name])
            for arrays in (program.constants, shop.arrays)
            for name in self._bytes.keys() & arrays.keys()
        }
        if isinstance(program.constants, StoredConstants):
            program.constants.release(program.constants)
        self._pipelines: dict[tuple[Kernel, tuple[Form, ...]], Pipeline] = {}
        for choices in (choices for launch in self.launches for choices in launch.stages):
            for k in choices:
                self._pipeline(k, self._forms(k, lambda size: size if isinstance(size, int) else 0))

    def _upload(self, array: np.ndarray) -> Any:
        device, encoder = self.device, self.device.encoder()
        result = buffer = device.upload(array, encoder)
        if device.form(array.nbytes, self.tuning.reads_textures).is_texture:
            result = device.texture(array.nbytes)
            copy_to_texture(encoder, buffer, result, array.nbytes)
        device.submit(encoder)
        return result

    def _forms(self, k: Kernel, size: Callable[[Dim], int]) -> tuple[Form, ...]:
        textures = self.tuning.reads_textures
        return tuple(
            self.device.form(size(self._bytes[name]), textures and not is_written(accesses))
            for name, accesses in k.accesses.items()
        )

    def _pipeline(self, k: Kernel, forms: tuple[Form, ...]) -> Pipeline:
        """A tensor that outgrows one binding is the only thing that compiles after loading."""
        if (k, forms) not in self._pipelines:
            if sum(x.pages for x in forms if not x.is_texture) + k.has_checks > self._most_bindings:
                raise OctavoError(
                    f"One step's tensors are more than {self.device.adapter.name} can bind at "
                    'once. Use smaller inputs, or device="cpu".'
                )
            source = assemble(k, forms, self.device.adapter.kind == "software")
            self._pipelines[k, forms] = self.device.pipeline(source)
        return self._pipelines[k, forms]

    def plan(self, sizes: Sizes, budget: Budget) -> Plan:
        in_round = functools.cache(lambda number: _sizer({**sizes, ROUND_NAME: number}))
        size = in_round(0)
        needs = {name: size(dim) for name, dim in self._bytes.items()}
        self.device.check_size(max(needs.values(), default=0))
        by_size = sorted(needs.keys() - self.constants.keys(), key=needs.__getitem__)
        budget.check_memory(sizes, sum({self.slots.get(x, x): needs[x] for x in by_size}.values()))
        dispatches: list[Dispatch] = []
        table: list[int] = []
        for step, extent, rounds, stages in self.launches:
            if not size(extent):
                continue
            chosen = [self._choose(choices, step, size) for choices in stages]
            for number, (k, forms) in itertools.product(range(size(rounds)), chosen):
                if groups := in_round(number)(k.groups):
                    offset = 4 * len(table)
                    table += (in_round(number)(value) % 2**32 for _, value in k.parameters)
                    table += [0] * (-len(table) % self._alignment)
                    pipeline, grid = self._pipeline(k, forms), self._grid(groups)
                    dispatches.append(Dispatch(step, k, pipeline, forms, grid, offset))
        outputs = [(tuple(map(size, x.shape)), np.dtype(x.dtype)) for x in self.program.results]
        return Plan(sizes, dispatches, needs, self.device.uniform(np.array(table, "u4")), outputs)

    def _choose(
        self, choices: Sequence[Kernel], step: int, size: Callable[[Dim], int]
    ) -> tuple[Kernel, tuple[Form, ...]]:
        k = next((k for k in choices if size(k.groups) >= self.tuning.enough_groups), choices[-1])
        self._check_reach(k, step, size)
        return k, self._forms(k, size)

    def _grid(self, groups: int) -> tuple[int, int]:
        rows = -(-groups // self.device.limits["max-compute-workgroups-per-dimension"])
        return -(-groups // rows), rows

    def _check_reach(self, k: Kernel, step: int, size: Callable[[Dim], int]) -> None:
        where, name = self.program.steps[step].name or "The model", self.device.adapter.name
        if max(map(size, [k.groups, *k.counts])) > _MOST_COUNT:
            cause = "counts past 2^31, which the Vulkan engine cannot"
        elif (turns := size(k.turns)) >= self.tuning.most_turns:
            cause = (
                f"loops {turns:,} times, and {name} stops a shader at {self.tuning.most_turns:,}"
            )
        else:
            return
        raise OctavoError(f'{where} {cause}. Use smaller inputs, or device="cpu".')


def _sizer(sizes: Sizes) -> Callable[[Dim], int]:
    return functools.cache(lambda dim: evaluate(dim, sizes))
