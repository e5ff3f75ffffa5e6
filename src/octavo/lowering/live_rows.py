"""Finds the tokens that no output depends on, and marks the steps that may skip them.

A classifier reads one token of its last layer, and attention never reads the keys that a padding
mask rules out. Working back from the outputs, each buffer gets a *demand*: the tokens that its
readers need, as fixed positions and masks, or None for all of them. A step that treats each token
by itself passes its own demand on. A mask alone proves nothing: where an encoder's padded rows
are outputs, they are computed.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from octavo.program.dims import Dim, Shape, exact_quotient, product
from octavo.program.expr import Expr, apply, load
from octavo.program.program import Buffer, Program
from octavo.program.steps import (
    Attention,
    Loop,
    Product,
    Step,
    Store,
    expressions,
    has_tally,
    padding_mask,
    reads,
    writes,
)
from octavo.program.views import View, dense, positions, size_as_number

Demand: TypeAlias = frozenset[Dim | View] | None  # Positions, and masks of shape [batch, length].


def mark_live_rows(program: Program) -> Program:
    last = next((x for x in reversed(program.steps) if isinstance(x, Attention)), None)
    if last is None or len(last.key.shape) < 3 or last.key.shape[-2] == 1:
        return program
    tokens = _Tokens(last.key.shape[0], last.key.shape[-2], program.buffers())
    program = _masks_first(program)
    return _Marker(program, tokens).mark(_demands(program, tokens))


def _masks_first(program: Program) -> Program:
    """Move the steps that make masks from the inputs alone ahead of all that could use them."""
    late: set[str | None] = set()
    first: list[Step] = []
    rest: list[Step] = []
    for step in program.steps:
        is_mask = all(view.dtype == "bool" for view in writes(step))
        if is_mask and not any(view.buffer in late for view in reads(step) + writes(step)):
            first.append(step)
        else:
            rest.append(step)
            late.update(view.buffer for view in writes(step))
    return replace(program, steps=(*first, *rest))


@dataclass(frozen=True)
class _Tokens:
    """Recognises views of buffers that hold one run of elements for each token."""

    batch: Dim
    length: Dim
    buffers: dict[str, Buffer]

    def width(self, view: View) -> int | None:
        size = self.buffers[view.buffer].size if view.buffer else 0
        width = exact_quotient(size, self.batch * self.length)
        return width if isinstance(width, int) and width > 0 else None

    def strides(self, view: View) -> Shape | None:
        """How many tokens each axis moves on by, if the other axes stay within one token."""
        if (width := self.width(view)) is None:
            return None
        moves: dict[tuple[Dim, Dim], Dim] = {
            (self.batch * self.length, width): 1,
            (self.length, width): 1,
            (self.batch, self.length * width): self.length,
        }
        strides = tuple(moves.get(axis, 0) for axis in zip(view.shape, view.strides, strict=True))
        within = tuple(0 if moved else s for moved, s in zip(strides, view.strides, strict=True))
        reach = replace(view, strides=within).last_index()
        return strides if isinstance(reach, int) and 0 <= reach < width else None

    def all_of(self, view: View) -> Shape | None:
        """The view's `strides`, if it visits every token."""
        strides = self.strides(view)
        visited = product(n for n, moved in zip(view.shape, strides or (), strict=False) if moved)
        return strides if visited == self.batch * self.length else None

    def one_of(self, view: View) -> Demand:
        """The position that the view reads in each sequence, if there is only one."""
        token = exact_quotient(view.offset, self.width(view) or 0)
        strides = self.strides(replace(view, offset=0))
        if token is None or strides is None or 1 in strides:
            return None
        return frozenset([token % self.length])

    def as_mask(self, view: View, strides: Shape) -> Demand:
        """`view` as a mask of tokens, if it moves along those axes only that `strides` does."""
        moving = [axis for axis, moved in enumerate(strides) if moved]
        if view.buffer is None or any(
            s != 0 for a, s in enumerate(view.strides) if a not in moving
        ):
            return None
        moved = view.permute(sorted(moving, key=lambda axis: strides[axis] == 1))
        mask = moved.reshape((self.batch, self.length))
        return None if mask is None else frozenset([mask])


def _demands(program: Program, tokens: _Tokens) -> dict[int, tuple[Demand, Shape]]:
    """For each step that may skip tokens, those that it must not, and its axes' token strides."""
    asked: dict[str | None, list[Demand]] = defaultdict(list)
    only_summed: dict[str | None, bool] = {}
    for output in program.outputs:
        asked[output.buffer].append(None)
        only_summed[output.buffer] = False
    written_at = {view.buffer: i for i, step in enumerate(program.steps) for view in writes(step)}
    found: dict[int, tuple[Demand, Shape]] = {}
    for index, step in reversed(list(enumerate(program.steps))):
        strides = _own_strides(step, tokens)
        wanted = [demand for view in writes(step) for demand in asked[view.buffer]]
        demand = _union(wanted) if strides else None
        if strides and demand is None and only_summed.get(writes(step)[0].buffer):
            demand = _multiplied_mask(step, strides, tokens)
        if strides and demand is None:
            demand = _selecting_mask(step, strides, tokens)
        masks = [term for term in demand or () if isinstance(term, View)]
        if strides and demand and all(written_at.get(mask.buffer, -1) < index for mask in masks):
            found[index] = demand, strides
        else:
            demand = None
        for view, needed in _needs(step, demand, strides, tokens):
            asked[view.buffer].append(needed)
            only_summed[view.buffer] = only_summed.get(view.buffer, True) and _is_plain_sum(step)
    return found


def _union(demands: list[Demand]) -> Demand:
    return None if None in demands else frozenset().union(*filter(None, demands))


def _own_strides(step: Step, tokens: _Tokens) -> Shape | None:
    """The token strides of the step's outputs, if it treats each token by itself."""
    linear = isinstance(step, Product) and not step.window.kernel and step.groups == 1
    if has_tally(step) or not (linear or isinstance(step, Loop | Attention)):
        return None
    strides, *others = {tokens.all_of(view) for view in writes(step)}
    return None if others or strides is None or strides[-1] != 0 else strides


def _needs(
    step: Step, demand: Demand, strides: Shape | None, tokens: _Tokens
) -> Iterator[tuple[View, Demand]]:
    views = reads(step)
    if isinstance(step, Attention):
        seen, views = padding_mask(step), [step.query, *([step.mask] if step.mask else [])]
        for view in (step.key, step.value):
            own = tokens.all_of(view)
            by_key = seen is not None and own is not None and own[-2:] == (1, 0)
            yield view, tokens.as_mask(seen, (*own[:-2], 0, 1)) if by_key and seen and own else None
    for view in views:
        follows = demand is not None and tokens.all_of(view) == strides
        yield view, demand if follows else tokens.one_of(view)


def _is_plain_sum(step: Step) -> bool:
    """Whether the step sums what it reads, so that it cannot tell 0 from -0."""
    ops = [node.op for node in expressions(step)]
    return isinstance(step, Loop) and ops in (["load", "sum"], ["load", "long_sum"])


def _multiplied_mask(step: Step, strides: Shape, tokens: _Tokens) -> Demand:
    """The mask by which a loop multiplies its result, as mean pooling does."""
    if not isinstance(step, Loop) or len(step.stores) > 1 or step.stores[0].value.op != "mul":
        return None
    for factor in step.stores[0].value.args:
        source = factor.args[0] if factor.op == "cast" else factor
        if source.op == "load" and source.view and (mask := tokens.as_mask(source.view, strides)):
            return mask
    return None


def _selecting_mask(step: Step, strides: Shape, tokens: _Tokens) -> Demand:
    """The mask outside which a loop writes +0, which is also what it writes where it skips."""
    if not isinstance(step, Loop) or len(step.stores) > 1 or step.stores[0].value.op != "select":
        return None
    test, _, otherwise = step.stores[0].value.args
    source = test.args[0] if test.op == "cast" else test
    is_zero = otherwise.op == "const" and repr(otherwise.number) in ("0", "0.0")
    if is_zero and source.op == "load" and source.view:
        return tokens.as_mask(source.view, strides)
    return None


class _Marker:
    """Adds the steps that work out each demand at run time, ahead of its first use."""

    def __init__(self, program: Program, tokens: _Tokens) -> None:
        self.program, self.shape = program, (tokens.batch, tokens.length)
        self.temporaries = dict(program.temporaries)
        self.steps: list[Step] = []
        self.made: dict[Demand, tuple[View, View]] = {}

    def mark(self, demands: dict[int, tuple[Demand, Shape]]) -> Program:
        for index, step in enumerate(self.program.steps):
            if index in demands and isinstance(step, Loop | Product | Attention):
                demand, strides = demands[index]
                flags, counts = self.live_views(demand, step.name)
                shape = step.shape if isinstance(step, Loop) else writes(step)[0].shape[:-1]
                flags = replace(flags, shape=shape, strides=strides[: len(shape)])
                step = replace(step, live=counts if isinstance(step, Product) else flags)
            self.steps.append(step)
        return replace(self.program, steps=tuple(self.steps), temporaries=self.temporaries)

    def live_views(self, demand: Demand, name: str) -> tuple[View, View]:
        if demand not in self.made:
            tests = map(self.test, sorted(demand or (), key=repr))
            flags = self.add_loop(name, self.shape, functools.reduce(operator.or_, tests))
            flat = dense(flags.buffer, "bool", (product(self.shape),))
            counts = self.add_loop(name, flat.shape, apply("running_sum", load(flat).to("int32")))
            self.made[demand] = flags, counts
        return self.made[demand]

    def test(self, term: Dim | View) -> Expr:
        if isinstance(term, View):
            return load(term).to("bool")
        return load(positions(self.shape, 1)).equals(load(size_as_number(term, self.shape)))

    def add_loop(self, name: str, shape: Shape, value: Expr) -> View:
        view = dense(f"live.{len(self.temporaries)}", value.dtype, shape)
        self.temporaries[str(view.buffer)] = Buffer(value.dtype, product(shape))
        self.steps.append(Loop(name, shape, (Store(view, value),)))
        return view
