"""Generates the evaluation of a step's expressions at one point, for loops and epilogues alike."""

from collections.abc import Mapping, Sequence

from octavo.engines.vulkan.access import address, call, load, store_run
from octavo.engines.vulkan.exactness import estimable, exact_nodes, is_operation, is_small
from octavo.engines.vulkan.primitives import OPERATORS, cast, constant, primitive, wide_parameter
from octavo.engines.vulkan.shader import RUN, Kernel
from octavo.engines.vulkan.teams import Fold
from octavo.program.dims import Dim
from octavo.program.expr import CHECKS, SCANS, Expr, nodes
from octavo.program.steps import Store
from octavo.program.tallies import FULL, clamp_of
from octavo.program.views import View


class Expressions:
    """What holds for every point: the nodes that are exact, and the code of each check.

    The nodes in `stored` are read from there.
    """

    def __init__(
        self, k: Kernel, stores: Sequence[Store], stored: Mapping[Expr, View] | None = None
    ) -> None:
        self.stored = dict(stored or {})
        self.k, shop, roots = k, k.shop, [store.value for store in stores]
        self.nodes = nodes(roots)
        self.exact = set(self.nodes) if shop.exact else exact_nodes(roots)
        self.codes: dict[Expr, str] = {}
        self.estimates: dict[Expr, list[Expr]] = {}
        for number, node in enumerate(self.nodes):
            if node.op == "gather" or node.op in CHECKS:
                self.codes[node] = k.parameter(~len(shop.checks), "check")  # The first is largest.
                shop.checks.append((shop.step, number))
                k.has_checks = True
            if shop.tuning.skips_branches and node in self.exact and (terms := estimable(node)):
                self.estimates[node] = terms

    def finish(
        self, store: Store, row: Dim, column: Dim, totals: Sequence[str], valid: Sequence[str]
    ) -> None:
        """The epilogue of the run of sums that starts at `row` and `column`."""
        points = [(row, column + step) for step in range(RUN)]
        elements = [
            Element(self, point, is_valid, totals=[total])
            for point, total, is_valid in zip(points, totals, valid, strict=True)
        ]
        store_run(self.k, store.view, points, [x.result(store) for x in elements], valid)


class Element:
    """The values of the nodes at `point`. Checks count only where `valid` is true.

    `known` has the results of reductions, and `carried` the total of each running sum.
    """

    def __init__(
        self,
        expressions: Expressions,
        point: Sequence[Dim],
        valid: str,
        known: Mapping[Expr, str] | None = None,
        totals: Sequence[str] = (),
        carried: Mapping[Expr, Fold] | None = None,
    ) -> None:
        self.expressions, self.k, self.point, self.valid = expressions, expressions.k, point, valid
        self.values, self.totals, self.carried = dict(known or {}), totals, carried or {}

    def value(self, root: Expr) -> str:
        estimates, stored = self.expressions.estimates, self.expressions.stored
        for node in nodes([root], lambda x: x in self.values or x in estimates or x in stored):
            if node in stored and node not in self.values:
                self.values[node] = self.read(node, stored[node], ())
            elif node not in self.values:
                self.values[node] = self.estimate(node) if node in estimates else self.compute(node)
        return self.values[root]

    def result(self, store: Store, is_own: str = "true") -> str:
        """The value to store. Its clipping is tallied, by the one thread for which it `is_own`."""
        k, value = self.k, self.value(store.value)
        if (tally := store.tally) and (clamp := clamp_of(store.value)):
            x = self.value(clamp.unclamped)
            low, high = k.parameter(clamp.low, "low"), k.parameter(clamp.high, "high")
            floor, ceiling = (
                k.parameter(tally.floor, "floor"),
                k.parameter(tally.ceiling, "ceiling"),
            )
            excess = k.let(f"abs(clamp({x}, {floor}, {ceiling}) - clamp({x}, {low}, {high}))")
            with k.when(k.both(self.valid, is_own, k.let(f"{excess} > 0"))):
                sample = k.divide(address(store.view, self.point), tally.period, shared=True)
                _, slot = k.unravel(sample, (1, *tally.slots.shape), shared=True)
                place = tally.slots, address(tally.slots, [slot])
                before = k.read(call(k, "add_word", *place, excess))
                allowance = k.parameter(tally.allowance, "allowance")
                with k.when(
                    f"u32({before}) > u32({allowance}) || {before} + {excess} > {allowance}"
                ):
                    k.emit(call(k, "set_word", *place, str(FULL)) + ";")
        return value

    def compute(self, node: Expr) -> str:
        k, args = self.k, [self.values[arg] for arg in node.args]
        exact = node in self.expressions.exact
        if node.view is not None:
            return self.read(node, node.view, args)
        match node.op:
            case "const" if node.dtype == "int32":  # Layers then share code across zero points.
                return k.parameter(int(node.number), self.expressions.nodes.index(node))
            case "const":
                return constant(k, node.number, node.dtype)
            case "total":
                return self.totals[int(node.number)]
            case "bitcast":
                return args[0]
            case "cast":
                (source,) = node.args
                return cast(k, args[0], source.dtype, node.dtype, exact and not is_small(source))
        if node.op in SCANS:
            self.carried[node].add(args[0])
            return self.carried[node].result()
        if node.op in CHECKS:
            self.check(node, args[0])
            return args[1]
        return primitive(k, node.op, node.args[-1].dtype, args, exact)

    def read(self, node: Expr, view: View, indices: Sequence[str]) -> str:
        k, point = self.k, list(self.point)
        if view.buffer is None:
            terms = [
                f"i64({k.render(place)}) * {wide_parameter(k, stride)}"
                for place, stride in zip(point, view.strides, strict=True)
                if stride != 0
            ]
            return k.let(" + ".join([wide_parameter(k, view.offset), *terms]))
        for index, size in zip(indices, view.shape[len(point) :], strict=True):
            inside = k.let(f"u64({index}) < u64({wide_parameter(k, size)})")
            self.check(node, inside)
            point.append(k.index(f"select(0, i32({index}), {inside})"))
        return load(k, view, address(view, point))

    def check(self, node: Expr, is_fine: str) -> None:
        code = f"u32({self.expressions.codes[node]})"
        self.k.emit(f"fault = max(fault, select(0u, {code}, {self.valid} & !{is_fine}));")

    def estimate(self, node: Expr) -> str:
        """A `nearest` in the adapter's own floats, redone exactly where that leaves a doubt."""
        k, terms, bounded = self.k, self.expressions.estimates[node], []
        guess: dict[Expr, str] = {}
        size: dict[Expr, str] = {}
        for term in terms:
            if is_operation(term):
                a, b = term.args
                guess[term] = k.let(f"{guess[a]} {OPERATORS[term.op]} {guess[b]}")
                size[term] = k.let(f"{size[a]} {'*' if term.op == 'mul' else '+'} {size[b]}")
                continue
            if term.op == "cast" and term.args[0].dtype not in ("int64", "float32"):
                guess[term] = k.let(f"f32({self.value(term.args[0])})")
            else:
                guess[term] = k.let(f"as_float({self.value(term)})")
                bounded.append(k.let(f"float_abs({self.value(term)}) < 0x4f800000"))
            size[term] = k.let(f"abs({guess[term]})")
        error = f"{size[terms[-1]]} * {len(terms) * 2.0**-22!r}"
        is_sure = k.both(*bounded, f"is_clear_of_ties({guess[terms[-1]]}, {error})")
        result, outside = k.var(f"i32(round({guess[terms[-1]]}))"), dict(self.values)
        with k.when(f"!{is_sure}"):
            k.emit(f"{result} = float_nearest({self.value(node.args[0])});")
        self.values = outside
        return k.read(result)
