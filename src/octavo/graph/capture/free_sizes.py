"""Settle which input sizes a captured graph is right for.

A trace holds only under its assumptions, but most of them are artefacts of PyTorch's kernels. Each
is tried at the nearest sizes that break it and at some farther on, and is kept only if the graph
then differs from the eager model. A branch in the model's own code is always kept. Sizes that the
eager model rejects need no condition, since lowering derives what the layers need.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice

from octavo.graph.capture.errors import NotCapturable
from octavo.graph.capture.export import Assumptions, Trace
from octavo.graph.capture.formulas import Translator
from octavo.graph.capture.probes import Outcome, Prober
from octavo.graph.capture.resize import Axis
from octavo.program import dims
from octavo.program.dims import Condition, Dim, Shape, Sizes

# Probes are small, so that they cost little however large the example is.
_PROBE_BATCH, _PROBE_SIZE = 3, 16
_FARTHEST_PROBE = 1100
_MOST_SPLITS = 32
_MOST_ELEMENTS = 2**16
_BEYOND_ANY_SIZE = 2**31 - 2

_AT_ONE = "it takes another path at size 1"
_BY_THE_CODE = "its code loops over this size, tests it or turns it into a plain number"
_UNTRACED = "it uses this size in a way that tracing cannot follow"
_TOO_INTRICATE = "the sizes that it derives from this one are too intricate to trace"


@dataclass(frozen=True)
class FreeSizes:
    """`gaps` describe the sizes that the eager model accepts and the graph does not."""

    shapes: tuple[Shape, ...]
    conditions: tuple[Condition, ...]
    gaps: tuple[str, ...]
    translator: Translator


def settle_sizes(trace: Trace, prober: Prober) -> FreeSizes:
    known = _pinned(trace.assumptions({}))
    known |= _Search(trace.assumptions(known), prober).ties()
    search = _Search(traced := trace.assumptions(known), prober)
    search.try_other_values()
    search.keep_branches()
    search.try_size_one()
    search.try_guards()
    search.try_larger_sizes()
    search.find_fixed_axes(trace.held)
    search.find_tied_axes()
    return FreeSizes(traced.shapes, tuple(search.kept), tuple(search.gaps), traced.translator)


def _pinned(traced: Assumptions) -> dict[str, Dim]:
    """The symbols that an equation leaves a single value, which export did not solve for."""
    pinned: dict[str, Dim] = {}
    for equation in (*traced.branches, *traced.guards):
        names = dims.symbols(equation.left - equation.right)
        if equation.relation == "==" and len(names) == 1:
            size = traced.sizes[name := names.pop()]
            nearby = range(max(size - _FARTHEST_PROBE, 1), size + _FARTHEST_PROBE)
            if not any(value != size and equation.holds({name: value}) for value in nearby):
                pinned[name] = size
    return pinned


class _Search:
    def __init__(self, traced: Assumptions, prober: Prober) -> None:
        self.traced, self.prober = traced, prober
        self.kept: list[Condition] = []
        self.gaps: list[str] = []
        self._reported: set[str] = set()
        self.axes = {
            (index, axis): dim
            for index, shape in enumerate(traced.shapes)
            for axis, dim in enumerate(shape)
        }
        self.homes: dict[str, Axis] = {}
        for axis, dim in self.axes.items():
            if name := dims.symbol_name(dim):
                self.homes.setdefault(name, axis)
        self.base = self._small_sizes()

    def ties(self) -> dict[str, Dim]:
        """Join sizes that the trace left apart, but that cannot differ.

        An attention mask that is only ever indexed gets a batch size of its own.
        """
        alike = defaultdict(list)
        for name, (_, axis) in self.homes.items():
            alike[axis, self.traced.sizes[name]].append(name)
        ties: dict[str, Dim] = {}
        for names in alike.values():
            if len(names) > 1 and self._can_double(names):
                for group in self._independent_groups(names):
                    ties.update(dict.fromkeys(group[1:], dims.symbol(group[0])))
        return ties

    def try_other_values(self) -> None:
        """Code can skip a test of values while it is traced, and state is traced as a constant."""
        if self.prober.louder_outcome(self._axis_sizes(self.base)) is Outcome.DIFFERS:
            raise NotCapturable(
                "its result changes from call to call, or its code tests values unless it is traced"
            )

    def keep_branches(self) -> None:
        for branch in self.traced.branches:
            if _holds_above_one(branch):
                continue  # It is left to `try_size_one`.
            outcomes = {self._outcome(sizes) for sizes in self._nearest_failures(branch)}
            if not (outcomes == {Outcome.AGREES} and self._singles_out_one(branch)):
                # If no probe ran, the branch only raises an error, or lies very far out.
                self._keep(branch, is_gap=bool(outcomes - {Outcome.REJECTED}))

    def try_size_one(self) -> None:
        ones: dict[str, int] = {}
        for name in self.homes:
            alone, together = self.base | {name: 1}, self.base | ones | {name: 1}
            trials = [sizes for sizes in (alone, together) if _all_hold(self.kept, sizes)]
            outcomes = [self._outcome(sizes) for sizes in trials]
            if any(outcome.is_wrong for outcome in outcomes):
                self._keep(Condition(dims.symbol(name), "!=", 1, _AT_ONE), is_gap=True)
            elif outcomes == [Outcome.AGREES] * 2:
                ones[name] = 1

    def try_guards(self) -> None:
        unproven = []
        for guard in self.traced.guards:
            if _holds_above_one(guard) or _bounds_an_index_type(guard):
                continue
            outcomes = [self._outcome(sizes) for sizes in self._nearest_failures(guard)]
            if any(outcome.is_wrong for outcome in outcomes):
                self._keep(guard, is_gap=True)
            elif outcomes:
                unproven.append(guard)
            elif _is_upper_bound(guard) and not self._is_kept(guard):
                self._keep(guard, is_gap=False)
            elif guard.relation == "==" and self._fails_far_out(guard):
                self._keep(guard, is_gap=True)  # Such as the number of pieces of a split.
        # Two paths often meet at their boundary, as a slice does with all that it is cut from.
        for guard in unproven:
            if Outcome.DIFFERS in map(self._outcome, self._farther_failures(guard)):
                self._keep(guard, is_gap=True)

    def try_larger_sizes(self) -> None:
        """A test of a size's type leaves no assumption, and the path for size 1 is not traced."""
        batches = [name for name, (_, axis) in self.homes.items() if axis == 0]
        for names in batches, [name for name in self.homes if name not in batches]:
            if self._differs_when_larger(self.base, names):
                blamed = [name for name in names if self._differs_when_larger(self.base, [name])]
                for name in blamed or names:
                    fixed = Condition(dims.symbol(name), "==", self.traced.sizes[name], _UNTRACED)
                    self._keep(fixed, is_gap=True)
        margins = (x.left - x.right for x in self.traced.branches if _holds_above_one(x))
        for name in sorted(set().union(*map(dims.symbols, margins))):
            others = [other for other in self.homes if other != name]
            if self._differs_when_larger(self.base | {name: 1}, others, factor=16):
                self._keep(Condition(dims.symbol(name), "!=", 1, _AT_ONE), is_gap=True)

    def find_fixed_axes(self, held: set[Axis]) -> None:
        base = self._axis_sizes(self.base)
        fixed = {axis: dim for axis, dim in self.axes.items() if isinstance(dim, int)}
        names = self.prober.subject.signature.input_names
        tried: dict[tuple[tuple[Axis, ...], int], bool] = {}
        for (index, axis), size in fixed.items():
            equal = tuple(other for other in fixed if fixed[other] == size)
            groups = [((index, axis),), tuple(x for x in equal if x[1] == axis), equal]
            trials = [(group, other) for other in (2 * size, size - 1) for group in groups if other]
            if size == 1:  # It may broadcast against another input.
                trials += [(groups[0], base[x]) for x in base if x[1] == axis and base[x] > 1]
            for trial in trials:
                if trial not in tried:
                    tried[trial] = self.prober.accepts(base | dict.fromkeys(*trial))
                if tried[trial]:
                    cause = _TOO_INTRICATE if (index, axis) in held else _BY_THE_CODE
                    self.gaps.append(
                        f"{names[index]}.shape[{axis}] is fixed at {size}, although the float "
                        f"model accepts other sizes: {cause}."
                    )
                    break

    def find_tied_axes(self) -> None:
        """A test such as `height == width` leaves one symbol for both, and no condition."""
        base = self._axis_sizes(self.base)
        for (index, axis), dim in self.axes.items():
            home = self.homes.get(dims.symbol_name(dim) or "", (index, axis))
            is_repeat = home[0] == index and home[1] != axis
            if is_repeat and self.prober.accepts(base | {(index, axis): 2 * base[home]}):
                name = self.prober.subject.signature.input_names[index]
                self.gaps.append(f"The quantized graph needs {name}.shape[{axis}] == {dim}.")

    def _keep(self, condition: Condition, is_gap: bool) -> None:
        self.kept.append(condition)
        # A line that runs in every block of a model is reported once.
        is_new = condition.source in (_AT_ONE, _UNTRACED) or condition.source not in self._reported
        if is_gap and is_new:
            self._reported.add(condition.source)
            self.gaps.append(
                f"The quantized graph needs {condition.left} {condition.relation} "
                f"{condition.right} ({condition.source})."
            )

    def _singles_out_one(self, test: Condition) -> bool:
        """Whether `test` fails only where a derived size is 1, as in `if frames > 1`."""
        if (test.relation, test.right) not in ((">=", 2), ("!=", 1)):
            return False
        below = self._nearest_failures(Condition(test.left, ">=", 1))
        return all(self._outcome(sizes) is Outcome.REJECTED for sizes in below)

    def _is_kept(self, guard: Condition) -> bool:
        return replace(guard, source="") in (replace(x, source="") for x in self.kept)

    def _small_sizes(self) -> dict[str, int]:
        """Small sizes under which every assumption holds. Equal sizes stay equal."""
        assumed = (*self.traced.branches, *self.traced.guards)
        equal = defaultdict(list)
        for name, size in self.traced.sizes.items():
            equal[size].append(name)
        sizes = dict(self.traced.sizes)
        for size, names in equal.items():
            leads = all(self.homes[name][1] == 0 for name in names)
            for smaller in range(
                _PROBE_BATCH if leads else _PROBE_SIZE, min(size, _FARTHEST_PROBE)
            ):
                if _all_hold(assumed, trial := sizes | dict.fromkeys(names, smaller)):
                    sizes = trial
                    break
        return sizes if self._outcome(sizes) is Outcome.AGREES else dict(self.traced.sizes)

    def _nearest_failures(self, condition: Condition) -> Iterator[Sizes]:
        """The nearest failure below and above, moving each of its sizes alone and all together."""
        for group, size, limit in self._directions(condition):
            for values in range(size, 0, -1), range(size + 1, limit):
                yield from islice(self._failures(condition, group, values), 1)

    def _farther_failures(self, condition: Condition) -> Iterator[Sizes]:
        """Beyond the nearest, at a fraction or multiple of a size that the model takes."""
        for group, size, limit in self._directions(condition):
            for sizes in islice(self._failures(condition, group, range(size, 0, -1)), 1):
                halves = (size >> shift for shift in range(1, size.bit_length()))
                lower = (value for value in halves if value < sizes[group[0]])
                yield from islice(self._failures(condition, group, lower), 1)
            for sizes in islice(self._failures(condition, group, range(size + 1, limit)), 1):
                higher = range((sizes[group[0]] // size + 1) * size, 2 * limit, size)
                yield from islice(self._failures(condition, group, higher), 1)

    def _fails_far_out(self, condition: Condition) -> bool:
        return any(
            any(self._failures(condition, group, (size << shift for shift in range(1, 24))))
            for group, size, _ in self._directions(condition)
        )

    def _directions(self, condition: Condition) -> Iterator[tuple[tuple[str, ...], int, int]]:
        """Each group of sizes that move together, with where it starts and how far it may go."""
        names = tuple(sorted(dims.symbols(condition.left - condition.right)))
        for group in dict.fromkeys([*((name,) for name in names), names] if names else []):
            size = min(self.base[name] for name in group)
            yield group, size, size + _FARTHEST_PROBE // len(group) ** 2

    def _failures(
        self, condition: Condition, group: Sequence[str], values: Iterable[int]
    ) -> Iterator[Sizes]:
        trials = (self.base | dict.fromkeys(group, value) for value in values)
        return (x for x in trials if not condition.holds(x) and _all_hold(self.kept, x))

    def _differs_when_larger(
        self, start: dict[str, int], names: Sequence[str], factor: int = 4
    ) -> bool:
        affordable = max(_MOST_ELEMENTS, self._elements(self.traced.sizes))
        while factor > 1:
            sizes = start | {name: factor * start[name] for name in names}
            is_legal = self._elements(sizes) <= affordable and _all_hold(self.kept, sizes)
            if is_legal and (outcome := self._outcome(sizes)) is not Outcome.REJECTED:
                return outcome is Outcome.DIFFERS
            factor //= 2
        return False

    def _elements(self, sizes: Sizes) -> int:
        return sum(
            math.prod(dims.evaluate(x, sizes) for x in shape) for shape in self.traced.shapes
        )

    def _independent_groups(self, names: list[str]) -> Iterator[list[str]]:
        subsets = (x for size in range(1, len(names) // 2 + 1) for x in combinations(names, size))
        for subset in islice(subsets, _MOST_SPLITS):
            rest = [name for name in names if name not in subset]
            if self._can_double(subset) and self._can_double(rest):
                yield list(subset)
                yield from self._independent_groups(rest)
                return
        yield names

    def _can_double(self, names: Sequence[str]) -> bool:
        doubled = self.base | {name: 2 * self.base[name] for name in names}
        return self._outcome(doubled) is Outcome.AGREES

    def _outcome(self, sizes: Sizes) -> Outcome:
        axis_sizes = self._axis_sizes(sizes)
        if min(axis_sizes.values(), default=0) < 0:
            return Outcome.REJECTED
        return self.prober.outcome(axis_sizes)

    def _axis_sizes(self, sizes: Sizes) -> dict[Axis, int]:
        return {axis: dims.evaluate(dim, sizes) for axis, dim in self.axes.items()}


def _all_hold(conditions: Sequence[Condition], sizes: Sizes) -> bool:
    return all(condition.holds(sizes) for condition in conditions)


def _holds_above_one(condition: Condition) -> bool:
    """True for tests such as `size > 1` and `size != 0`, which tracing takes for granted."""
    margin = condition.left - condition.right
    for size in map(dims.symbol, dims.symbols(margin)):
        if condition.relation == ">=" and isinstance(offset := margin - size, int):
            return offset >= -2
        if condition.relation == "!=" and margin in (size, -size, size - 1, 1 - size):
            return True
    return False


def _is_upper_bound(condition: Condition) -> bool:
    return condition.relation == ">=" and isinstance(condition.left, int)


def _bounds_an_index_type(condition: Condition) -> bool:
    sides = (condition.left, condition.right)
    return any(isinstance(side, int) and side >= _BEYOND_ANY_SIZE for side in sides)
