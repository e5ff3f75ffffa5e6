"""A small builder of WGSL compute shaders.

Values are the names of WGSL `let`s. Every dtype up to 32 bits is held in an i32, a float as its
bits. Indices are `Dim`s over the shader's own variables and the inputs' sizes, so that algebra
cancels divisions and proves alignment. Sizes reach a shader as parameters, in a uniform buffer: a
new size compiles nothing, and layers that differ only in size share a shader.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from octavo.engines.vulkan.tuning import Tuning
from octavo.program.dims import Dim, Formula, Shape, ceil_divide, product, symbol
from octavo.program.program import Buffer
from octavo.program.views import View, dense, with_item

_OURS = "\0"  # Starts the names that are made here, which keeps them apart from a model's.
ROUND_NAME = _OURS + "round"
ROUND = symbol(ROUND_NAME)
"""Counts the rounds of a step whose kernels run several times. To a shader it is one more size."""

RUN = 4
"""A thread takes this many neighbouring elements, so that it writes whole words even of bytes."""


@dataclass
class Workshop:
    """What the kernels of one program share. With `exact`, every elementwise float is exact.

    `arrays` are the packed constants. `checks` has the step and node of each code that a shader
    may report.
    """

    tuning: Tuning
    exact: bool
    constants: Mapping[str, np.ndarray]
    buffers: dict[str, Buffer]
    step: int = 0
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    checks: list[tuple[int, int]] = field(default_factory=list)
    scratches: list[str] = field(default_factory=list)
    padded_rows: set[str | None] = field(default_factory=set)
    packing_seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    _packed: dict[Hashable, View] = field(default_factory=dict)

    def packed(self, key: Hashable, make: Callable[[], np.ndarray]) -> View:
        """A constant in the layout that a kernel reads."""
        if key not in self._packed:
            start = time.perf_counter()
            array = make()
            self.packing_seconds[self.step] += time.perf_counter() - start
            view = self._packed[key] = self._new(array.dtype.name, array.shape)
            self.arrays[str(view.buffer)] = array
        return self._packed[key]

    def scratch(self, dtype: str, shape: Shape) -> View:
        """A temporary whose rows are padded to whole runs."""
        view = self._new(dtype, with_item(shape, -1, RUN * ceil_divide(shape[-1], RUN)))
        self.scratches.append(str(view.buffer))
        self.padded_rows.add(view.buffer)
        return view.narrow(-1, 0, shape[-1])

    def _new(self, dtype: str, shape: Shape) -> View:
        name = f"{_OURS}{len(self.buffers)}"
        self.buffers[name] = Buffer(dtype, product(shape))
        return dense(name, dtype, shape)


class Kernel:
    """The body of a shader, in which `group` numbers the workgroup and `thread` counts within it.

    `accesses` says how each buffer is used. `counts` must fit an i32, whereas strides may wrap.
    `turns` bounds how often one thread goes round its loops in all.
    """

    def __init__(self, name: str, shop: Workshop) -> None:
        self.name, self.shop, self.threads = name, shop, shop.tuning.threads
        self.groups: Dim = 1
        self.turns: Dim = 0
        self.lines: list[str] = []
        self.shared: dict[str, str] = {}
        self.accesses: dict[str, set[str]] = {}
        self.parameters: dict[tuple[Hashable, Dim], str] = {}
        self.counts: set[Dim] = set()
        self.has_checks = False
        self._scopes: list[dict[str, str]] = [{}]
        self._variables: set[str] = set()
        self._repeats: Dim = 1

    def emit(self, line: str) -> None:
        self.lines.append("  " * len(self._scopes) + line)

    def let(self, text: str) -> str:
        """Equal texts are computed once, so `text` must not read what changes."""
        if text.isidentifier():
            return text
        for scope in self._scopes:
            if text in scope:
                return scope[text]
        name = self._scopes[-1][text] = self.read(text)
        return name

    def read(self, text: str, keyword: str = "let") -> str:
        """The value that `text` has here and now."""
        name = f"v{len(self.lines)}"
        self.emit(f"{keyword} {name} = {text};")
        return name

    def var(self, text: str) -> str:
        return self.read(text, "var")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.emit("}")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        with self.block("" if condition == "true" else f"if ({condition})"):
            yield

    @contextmanager
    def loop(self, count: Dim) -> Iterator[Dim]:
        if count == 1:
            with self.block(""):
                yield 0
            return
        limit, outer, name = self.size(count), self._repeats, f"v{len(self.lines)}"
        # Where lanes run in lockstep, the turn that only leaves the loop runs its body too.
        self._repeats = outer * (count + 1)
        self.turns += self._repeats
        with self.block(f"for (var {name} = 0; {name} < {limit}; {name}++)"):
            yield self.index(name)
        self._repeats = outer

    def barrier(self) -> None:
        self.emit("workgroupBarrier();")

    def share(self, name: str, element: str, length: int) -> str:
        self.shared[name] = f"array<{element}, {length}>"
        return name

    def parameter(self, value: Dim, role: Hashable = None) -> str:
        """`role` keeps apart values that are equal by chance, so that equal kernels read alike."""
        return self.parameters.setdefault((role, value), f"p{len(self.parameters)}")

    def size(self, count: Dim) -> str:
        self.counts.add(count)
        return self.parameter(count, len(self.lines))

    def index(self, text: str) -> Dim:
        name = _OURS + self.let(text)
        self._variables.add(name)
        return symbol(name)

    def render(self, index: Dim) -> str:
        """The WGSL for an index. No name from the model is in it: those become parameters."""
        factors: dict[tuple[str, ...], Dim] = {}
        for atoms, factor in index.terms if isinstance(index, Formula) else [((), index)]:
            names = tuple(str(atom)[1:] for atom in atoms if atom in self._variables)
            sizes = tuple(atom for atom in atoms if atom not in self._variables)
            term = Formula(((sizes, factor),)) if sizes else factor
            factors[names] = factors.get(names, 0) + term
        offset = factors.pop((), 0)
        small = _constant(offset) if 0 < _constant(offset) < 16 else 0
        terms = [
            " * ".join(names if factor == 1 else (*names, self.parameter(factor, names)))
            for names, factor in sorted(factors.items())
        ]
        terms += [self.parameter(offset - small, (*factors,))] if offset != small else []
        if not terms:
            return self.let(f"i32({small})")
        total = self.let(" + ".join(terms))
        return self.let(f"{total} + {small}") if small else total

    def pin(self, index: Dim) -> Dim:
        """`index`, computed here once. What it is a multiple of stays known."""
        if isinstance(index, int):
            return index
        multiple = math.gcd(16, *(factor for _, factor in index.terms))
        return multiple * self.index(self.render(index // multiple))

    def below(self, index: Dim, count: Dim) -> str:
        """Whether `0 <= index < count`."""
        return self.let(f"u32({self.render(index)}) < u32({self.size(count)})")

    def divide(self, index: Dim, count: Dim, shared: bool = False) -> Dim:
        """A fixed `count` is written out, which is quicker, unless layers are to share the code."""
        if count == 1 or index == 0:
            return index
        self.counts.add(count)
        is_literal = isinstance(count, int) and 0 < count < 2**31 and not shared
        divisor = count if is_literal else self.parameter(count, "divisor")
        return self.index(f"i32(u32({self.render(index)}) / u32({divisor}))")

    def unravel(self, index: Dim, shape: Sequence[Dim], shared: bool = False) -> list[Dim]:
        """The point that has this row-major number. Only the first axis can be out of range."""
        point = []
        for count in reversed(shape[1:]):
            outer = self.divide(index, count, shared)
            point.append(index - outer * count)
            index = outer
        return [index, *reversed(point)] if shape else []

    def each(self, count: Dim) -> Dim:
        """Start a thread for each of `count` items. Gives the item, which may be past the end."""
        self.groups = ceil_divide(count, self.threads)
        return self.index(f"group * {self.threads} + thread")

    def choose(self, choices: Sequence[str], number: Dim) -> str:
        """`choices[number]`. An array with such an index would leave the registers for memory."""
        chosen = self.read(choices[0])
        for place, choice in enumerate(choices[1:], 1):
            chosen = self.read(f"select({chosen}, {choice}, {self.render(number)} == {place})")
        return chosen

    def both(self, *conditions: str) -> str:
        return self.let(" & ".join(x for x in conditions if x != "true") or "true")


def split(index: Dim, by: int) -> tuple[Dim, int] | None:
    """The quotient and the remainder, if the remainder is the same for every thread and size."""
    if isinstance(index, Formula) and any(factor % by for atoms, factor in index.terms if atoms):
        return None
    return index // by, _constant(index) % by


def is_multiple(index: Dim, of: int) -> bool:
    parts = split(index, of)
    return parts is not None and parts[1] == 0


def _constant(index: Dim) -> int:
    if isinstance(index, int):
        return index
    return next((factor for atoms, factor in index.terms if not atoms), 0)
