"""The memory that calls write to, and the commands that run a plan over it."""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from octavo.engines.vulkan.device import Texture, copy_to_texture, padded
from octavo.engines.vulkan.executable import Dispatch, Executable, Plan
from octavo.engines.vulkan.shader import Kernel
from octavo.program.program import input_buffer

_MOST_KEPT = 1 << 16  # Bytes.


class Command(NamedTuple):
    """A dispatch with its bind group, after the copies into the textures that it reads."""

    dispatch: Dispatch
    group: Any
    copies: list[tuple[Any, Texture, int]]


class Workspace:
    """Buffers grow to the largest call's needs, and stay."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.device = executable, executable.device
        self.fault = self.device.buffer(4) if executable.checks else None
        self._buffers: dict[Hashable, Any] = {}
        self._textures: dict[int, Texture] = {}
        self._commands: dict[Plan, list[Command]] = {}

    @contextmanager
    def borrowing(self, given: Mapping[str, Any]) -> Iterator[None]:
        """For one call over the caller's buffers, whose outputs the caller keeps."""
        theirs = {*given, *(output.buffer for output in self.executable.program.results)}
        self.let_go(theirs)
        self._buffers.update(given.items())
        try:
            yield
        finally:
            self.let_go(theirs)

    def let_go(self, names: Container[Hashable] = ()) -> None:
        """Keeps only small things, which take longer to make than to fill."""
        self.forget()
        small = ((key, x) for key, x in self._buffers.items() if x.size <= _MOST_KEPT)
        self._buffers = {key: x for key, x in small if key not in names}
        self._textures = {key: x for key, x in self._textures.items() if x.size <= _MOST_KEPT}

    def buffer(self, name: str) -> Any:
        constant = self.executable.constants.get(name)
        return constant or self._buffers.get(self.executable.slots.get(name, name))

    def write(self, encoder: Any, inputs: Sequence[object]) -> None:
        """Uploads the inputs that are on the host, once `commands` has made room for them."""
        for number, array in enumerate(inputs):
            if isinstance(array, np.ndarray) and (buffer := self.buffer(input_buffer(number))):
                self.device.write(encoder, buffer, array)

    def clear_unfilled(self, encoder: Any, plan: Plan) -> None:
        """Or a crafted model could read what an earlier call left."""
        for name in self.executable.unfilled:
            encoder.clear_buffer(self.buffer(name), 0, padded(plan.bytes[name]))

    def forget(self) -> None:
        self._commands.clear()

    def commands(self, plan: Plan) -> list[Command]:
        if plan not in self._commands:
            self._make_room(plan)
            bound: dict[Kernel, Command] = {}  # A kernel's rounds share one bind group.
            commands: list[Command] = []
            for dispatch in plan.dispatches:
                if first := bound.get(dispatch.kernel):
                    is_fresh = commands[-1].group is first.group  # Its textures are still filled.
                    commands.append(
                        Command(dispatch, first.group, [] if is_fresh else first.copies)
                    )
                else:
                    commands.append(bound.setdefault(dispatch.kernel, self._bind(plan, dispatch)))
            self._commands[plan] = commands
        return self._commands[plan]

    def _make_room(self, plan: Plan) -> None:
        """Growing forgets the commands, which would keep the old memory alive."""
        for name, size in sorted(plan.bytes.items(), key=lambda item: -item[1]):
            if (buffer := self.buffer(name)) is None or buffer.size < size:
                self.forget()
                self._buffers[self.executable.slots.get(name, name)] = self.device.buffer(size)
        mirrored = (
            each for dispatch in plan.dispatches for each in enumerate(self._mirrored(dispatch))
        )
        for number, name in sorted(mirrored, key=lambda item: -plan.bytes[item[1]]):
            if number not in self._textures or self._textures[number].size < plan.bytes[name]:
                self.forget()
                self._textures[number] = self.device.texture(plan.bytes[name])

    def _mirrored(self, dispatch: Dispatch) -> Iterator[str]:
        for name, form in zip(dispatch.kernel.accesses, dispatch.forms, strict=True):
            if form.is_texture and name not in self.executable.constants:
                yield name

    def _bind(self, plan: Plan, dispatch: Dispatch) -> Command:
        k = dispatch.kernel
        mirrors = {name: self._textures[i] for i, name in enumerate(self._mirrored(dispatch))}
        resources: list[Any] = [
            {"buffer": plan.parameters, "size": -(-len(k.parameters) // 4) * 16}
        ]
        resources += [{"buffer": self.fault}] * k.has_checks
        for name, form in zip(k.accesses, dispatch.forms, strict=True):
            buffer, size = self.buffer(name), padded(plan.bytes[name])
            if form.is_texture:
                resources.append(mirrors.get(name, buffer).view)
                continue
            page = form.page_bytes or size
            for start in range(0, size, page):
                resources.append(
                    {"buffer": buffer, "offset": start, "size": min(page, size - start)}
                )
        entries = [{"binding": number, "resource": x} for number, x in enumerate(resources)]
        group = self.device.handle.create_bind_group(
            layout=dispatch.pipeline.layout, entries=entries
        )
        copies = [(self.buffer(name), x, plan.bytes[name]) for name, x in mirrors.items()]
        return Command(dispatch, group, copies)


def record(encoder: Any, commands: Sequence[Command]) -> None:
    """The commands share a pass unless a copy parts them."""
    computing = None
    for dispatch, group, copies in commands:
        if copies and computing:
            computing.end()
        for copy in copies:
            copy_to_texture(encoder, *copy)
        if copies or not computing:
            computing = encoder.begin_compute_pass()
        computing.set_pipeline(dispatch.pipeline.handle)
        computing.set_bind_group(0, group, [dispatch.offset])
        computing.dispatch_workgroups(*dispatch.grid)
    if computing:
        computing.end()
