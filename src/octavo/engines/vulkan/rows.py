"""The kernel of a Loop step that reduces. A team of threads takes each row.

Each level of reductions is a pass along the row, and the last pass stores. A pass computes again
what it needs of the earlier ones, which costs a GPU less than keeping it. Only a rotation is kept:
it mixes the elements of several runs, so a kernel of its own writes it first.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from octavo.engines.vulkan.access import address, store, store_run, validity
from octavo.engines.vulkan.expressions import Element, Expressions
from octavo.engines.vulkan.primitives import primitive
from octavo.engines.vulkan.shader import RUN, Kernel, Workshop
from octavo.engines.vulkan.teams import Fold, Team, adder, team_size
from octavo.program.analysis import reduction_levels
from octavo.program.dims import Dim, ceil_divide, product
from octavo.program.expr import HADAMARD_BLOCK, REDUCTIONS, SCANS, Expr, nodes, varying
from octavo.program.steps import Loop, expressions
from octavo.program.views import View

_FOLDS = {"product": "mul", "peak": "max"}
_BLOCK = 32  # Of `peak_group`. Its two groups are the lower and the upper halves of the runs.


def rows_kernels(step: Loop, shop: Workshop) -> list[Kernel]:
    kernels, stored = [], dict[Expr, View]()
    for node in (x for x in expressions(step) if x.op == "hadamard"):
        kernels.append(Kernel("loop_rotate", shop))
        target = shop.scratch("float32", step.shape)
        _Rows(kernels[-1], step, stored, node.args).rotate(node, target)
        stored[node] = target
    kernels.append(Kernel("loop_reduce", shop))
    _Rows(kernels[-1], step, stored, [each.value for each in step.stores]).store()
    return kernels


class _Rows:
    """Making one works out the reductions that `roots` need."""

    def __init__(
        self, k: Kernel, step: Loop, stored: Mapping[Expr, View], roots: Sequence[Expr]
    ) -> None:
        self.k, self.step, self.expressions = k, step, Expressions(k, step.stores, stored)
        *outer, self.length = step.shape
        is_serial = any(node.op in SCANS for node in self.expressions.nodes)
        size = 1 if is_serial else team_size(k, self.length, product(outer))
        self.team = Team(k, product(outer), size)
        self.row = k.unravel(self.team.item, outer)
        self.varying = varying([each.value for each in step.stores], len(outer))
        self.steady = Element(self.expressions, [*self.row, 0], self.team.valid)
        levels = reduction_levels(nodes(roots, stored.__contains__))
        for level in range(1, max(levels.values()) + 1):
            self.reduce(
                [node for node, x in levels.items() if node.op in REDUCTIONS and x == level]
            )

    def start_pass(self, roots: Sequence[Expr]) -> Callable[[Dim], list[Element]]:
        """Computes what is steady along the row. The result gives the elements of a run."""
        carried = {}
        for node in nodes(roots, lambda x: x not in self.varying or x in self.expressions.stored):
            if node not in self.varying:
                self.steady.value(node)
            elif node.op in SCANS:
                carried[node] = adder(self.k, node.op, node.dtype)
        element = partial(Element, self.expressions, known=self.steady.values, carried=carried)

        def run(first: Dim) -> list[Element]:
            valid = validity(self.k, first, self.length, self.team.valid)
            return [element([*self.row, first + i], valid[i]) for i in range(RUN)]

        return run

    def reduce(self, group: Sequence[Expr]) -> None:
        k, run = self.k, self.start_pass([node.args[0] for node in group])
        peaks = {x: Fold(k, "max", x.dtype, 0) for x in group if x.op == "peak_group"}
        folds = {
            x: Fold(k, _FOLDS[x.op], x.dtype) if x.op in _FOLDS else adder(k, x.op, x.dtype)
            for x in group
            if x not in peaks
        }
        span = _BLOCK if peaks else RUN
        with self.team.share(ceil_divide(self.length, span)) as block:
            halves = {x: [Fold(k, "add", x.dtype) for _ in range(2)] for x in peaks}
            with k.loop(span // RUN) as part:
                for place, element in enumerate(run(block * span + part * RUN)):
                    for node in group:
                        fold = folds[node] if node in folds else halves[node][place // 2]
                        fold.add(element.value(node.args[0]), element.valid)
            for node, peak in peaks.items():
                for half in halves[node]:
                    peak.add(half.result())
        for node, fold in (folds | peaks).items():
            self.steady.values[node] = fold.result(self.team)

    def rotate(self, node: Expr, target: View) -> None:
        k, run, exact = self.k, self.start_pass(node.args), node in self.expressions.exact
        with self.team.share(self.length // HADAMARD_BLOCK) as block:
            starts = range(0, HADAMARD_BLOCK, RUN)
            runs = [run(block * HADAMARD_BLOCK + start) for start in starts]
            values = [element.value(node.args[0]) for each in runs for element in each]
            for distance in (1, 2, 4, 8):
                values = [
                    primitive(
                        k,
                        "sub" if i & distance else "add",
                        "float32",
                        [values[i & ~distance], values[i | distance]],
                        exact,
                    )
                    for i in range(HADAMARD_BLOCK)
                ]
            for start, each in zip(starts, runs, strict=True):
                points, valid = [x.point for x in each], [x.valid for x in each]
                store_run(k, target, points, values[start : start + RUN], valid)

    def store(self) -> None:
        k, team = self.k, self.team
        whole = [each for each in self.step.stores if each.view.shape == self.step.shape]
        for each in (each for each in self.step.stores if each.view.shape != self.step.shape):
            is_first = k.let(f"{k.render(team.member)} == 0")
            value = self.steady.result(each, is_first)
            with k.when(k.both(team.valid, is_first)):
                store(k, each.view, address(each.view, self.row), value)
        if not whole:
            return
        run = self.start_pass([each.value for each in whole])
        with team.share(ceil_divide(self.length, RUN)) as number:
            elements = run(RUN * number)
            points, valid = [x.point for x in elements], [x.valid for x in elements]
            for each in whole:
                store_run(k, each.view, points, [x.result(each) for x in elements], valid)
