"""Proves that a Program is well formed and stays inside its buffers, trusting nothing it claims.

Most of the proof is symbolic and done once. What depends on the input sizes is returned as
obligations, which an engine checks for each new shape before any step runs.
"""

import math
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from octavo.errors import OctavoError
from octavo.program import dims, limits
from octavo.program.accumulators import input_reach, sums_fit
from octavo.program.dims import Condition, Dim, Shape, product
from octavo.program.expr import HADAMARD_BLOCK, ROW_OPS, varying
from octavo.program.program import Buffer, Program
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Step,
    Store,
    expressions,
    may_be_integer,
    may_have_integer_values,
    reads,
    stores,
    total_dtype,
    writes,
)
from octavo.program.structure import slots
from octavo.program.tallies import FULL, MOST_ALLOWANCE, MOST_EXCESS, Tally, clamp_of
from octavo.program.views import ITEM_SIZES, View
from octavo.program.well_typed import holds, is_well_typed

_PRODUCT_DTYPES = {
    ("uint8", "int8"),
    ("int16", "int8"),
    ("float32", "int8"),
    ("float32", "float32"),
}


class Obligation(NamedTuple):
    """`condition` must hold unless `extent`, the size of the step's output, is 0."""

    extent: Dim
    condition: Condition


def extent(step: Step) -> Dim:
    """The number of elements in the step's first output. A step with none is skipped."""
    return product(writes(step)[0].shape)


_proofs: WeakKeyDictionary[Program, list[Obligation]] = WeakKeyDictionary()


def verify(program: Program) -> list[Obligation]:
    """Raise OctavoError if `program` is malformed; otherwise return what is left to check."""
    if program not in _proofs:
        verifier = _Verifier(program)
        verifier.check_size()
        verifier.check_edges()
        for step in program.steps:
            verifier.check_step(step)
        verifier.check_outputs()
        verifier.check_recomputation()
        _proofs[program] = list(verifier.obligations.values())
    return _proofs[program]


class _Verifier:
    def __init__(self, program: Program) -> None:
        self.program, self.buffers = program, program.buffers()
        self.obligations: dict[tuple[Dim, Dim], Obligation] = {}
        self.symbols: set[str] = set()
        self.written: Counter[str | None] = Counter()
        self.where = "the model"
        self.extent: Dim = 1
        self.proved: set[object] = set()  # Layers repeat their shapes and strides.

    def need(self, fact: bool, fault: str) -> None:
        if not fact:
            raise OctavoError(
                f"The model is malformed: in {self.where}, {fault}. Quantize and save it again."
            )

    def at_most(self, count: int, limit: int, things: str) -> None:
        if count > limit:
            raise OctavoError(
                f"The model is too large: {self.where} has {count:,} {things}, and the limit is "
                f"{limit:,}. Split it into smaller models."
            )

    def is_new(self, fact: object) -> bool:
        count = len(self.proved)
        self.proved.add(fact)
        return len(self.proved) > count

    def known(self, *sizes: Dim) -> None:
        for size in sizes:
            if not isinstance(size, int) and self.is_new(size):
                self.need(dims.symbols(size) <= self.symbols, "a size comes from no input")

    def at_least(self, size: Dim, bound: Dim, always: bool = False) -> None:
        gap, when = size - bound, 1 if always else self.extent
        if (when, gap) in self.obligations or dims.is_nonnegative(gap) or when == 0:
            return
        self.known(gap, when)
        self.need(not isinstance(gap, int), f"{size} is less than {bound}")
        self.obligations[when, gap] = Obligation(when, Condition(size, ">=", bound, self.where))

    def check_shape(self, shape: Shape) -> None:
        if not self.is_new(("shape", shape)):
            return
        self.at_most(len(shape), limits.MOST_AXES, "axes in a tensor")
        self.known(*shape)
        for size in shape:
            self.at_least(size, 0, always=True)
        if isinstance(elements := product(shape), int):
            self.at_most(elements, limits.MOST_ELEMENTS, "elements in a tensor")
        self.at_least(limits.MOST_ELEMENTS, elements, always=True)

    def check_size(self) -> None:
        self.at_most(len(self.program.steps), limits.MOST_STEPS, "steps")
        count = 0
        for step in self.program.steps:
            self.at_most(len(stores(step)), limits.MOST_STORES, "results in a step")
            for store in stores(step):
                count += len(store.nodes)
                self.at_most(len(store.nodes), limits.MOST_NODES, "nodes in an expression")
                self.at_most(count, limits.MOST_MODEL_NODES, "nodes or more")
            self.at_most(len(expressions(step)), limits.MOST_STEP_NODES, "nodes in a step")

    def check_edges(self) -> None:
        program, inputs = self.program, self.program.interface.inputs
        names = (dims.symbol_name(size) for spec in inputs for size in spec.shape)
        self.symbols = {name for name in names if name is not None}
        count = len(inputs) + len(program.constants) + len(program.temporaries)
        self.need(len(self.buffers) == count, "two buffers share a name")
        for spec in inputs:
            self.check_shape(spec.shape)
        for buffer in self.buffers.values():
            self.need(buffer.dtype in ITEM_SIZES, f"the dtype {buffer.dtype!r} is unknown")
            self.check_shape((buffer.size,))
        for condition in program.conditions + program.interface.conditions:
            self.known(condition.left, condition.right)

    def check_outputs(self) -> None:
        self.where, outputs = "the outputs", self.program.outputs
        signature = self.program.interface.signature
        ends = len(self.program.interface.inputs), len(outputs)
        self.need(
            (len(signature.input_names), len(signature.output_names)) == ends,
            "the signature does not fit",
        )
        self.need(len({x.buffer for x in outputs}) == len(outputs), "two share a buffer")
        for output in outputs:
            self.check_shape(output.shape)
            self.need(self.written[output.buffer] > 0, "one is never written")
            buffer = self.buffers[output.buffer]
            whole = (buffer.dtype, buffer.size) == (output.dtype, product(output.shape))
            self.need(whole, "one does not match its buffer")
        for output, slot in zip(outputs, slots(signature.output), strict=True):
            self.need(not slot.is_number or product(output.shape) == 1, "a number has a shape")

    def check_recomputation(self) -> None:
        """Its steps are verified when they are first needed."""
        program, self.where = self.program, "the recomputation"
        if sums := program.tallies:
            self.check_shape(sums.shape)
            buffer = program.temporaries.get(sums.buffer)
            fits = len(sums.shape) == 1 and buffer == Buffer("int32", sums.shape[0])
            is_apart = sums.dtype == "int32" and not self.written[sums.buffer]
            self.need(fits and is_apart, "the tallies do not match their buffer")
        if own := program.recomputation:
            edges, others = (
                [*((x.dtype, x.shape) for x in inputs), *((x.dtype, x.shape) for x in outputs)]
                for inputs, outputs in (
                    (program.interface.inputs, program.outputs),
                    (own.inputs, own.outputs),
                )
            )
            is_alike = edges == others and len(own.outputs) == len(program.outputs)
            self.need(is_alike, "its inputs or outputs differ")
            shapes = [shape for _, shape in edges]
            can_cut = own.samples in self.symbols and dims.can_cut(shapes, own.samples)
            self.need(not own.samples or can_cut, "its samples cannot be cut apart")

    def check_tally(self, step: Step, store: Store, tally: Tally) -> None:
        clamp, sums, slots = clamp_of(store.value), self.program.tallies, tally.slots
        self.need(len(stores(step)) == 1 and not isinstance(step, Recurrence), "a tally is shared")
        self.need(getattr(step, "live", None) is None, "a step with a tally skips rows")
        self.need(sums is not None and slots.buffer == sums.buffer, "a tally has no buffer")
        self.check_view(slots)
        self.need(slots.dtype == "int32" and slots.strides == (1,), "a tally's slots lie apart")
        self.known(tally.period, tally.allowance)
        self.at_least(tally.period, 1)
        self.at_least(limits.MOST_ELEMENTS, tally.period)
        self.at_least(tally.allowance, 0)
        self.at_least(MOST_ALLOWANCE, tally.allowance)
        self.need(clamp is not None, "a tally has no clamp")
        assert clamp is not None
        below, above = clamp.low - tally.floor, tally.ceiling - clamp.high
        fits = -FULL < clamp.low <= clamp.high < FULL and min(below, above) >= 0
        fits &= all(holds(store.view.dtype, end) for end in clamp[1:]) and "int" in store.view.dtype
        self.need(fits and max(below, above) <= MOST_EXCESS, "a tally's limits do not fit")

    def check_step(self, step: Step) -> None:
        self.where = step.name or "the model's own forward"
        self.need(bool(writes(step)), "nothing is written")
        self.check_shape(writes(step)[0].shape)
        self.extent = extent(step)
        targets = {view.buffer for view in writes(step)}
        for view in {*reads(step), *writes(step)}:
            self.check_view(view)
        for view in reads(step):
            self.need(view.buffer not in targets, "a buffer is both read and written")
            ready = view.buffer not in self.program.temporaries or self.written[view.buffer] > 0
            self.need(ready, "a buffer is read before it is written")
        self.need(targets <= self.program.temporaries.keys(), "an input or constant is written")
        self.written.update(targets)
        getattr(self, f"check_{step.kind}")(step)
        for store in stores(step):
            if store.tally:
                self.check_tally(step, store, store.tally)

    def check_view(self, view: View) -> None:
        buffer = None if view.buffer is None else self.buffers.get(view.buffer)
        self.need(view.buffer is None or buffer is not None, "a view has no such buffer")
        if not self.is_new(
            (buffer, view.dtype, view.shape, view.strides, view.offset, self.extent)
        ):
            return
        self.need(len(view.shape) == len(view.strides) > 0, "a view has the wrong number of axes")
        self.check_shape(view.shape)
        self.known(view.offset, *view.strides)
        for size in view.shape:
            self.at_least(size, 1)
        if buffer is None:
            self.need(view.dtype == "int64", "a range is not int64")
            for number in (view.offset, *view.strides):
                self.need(not isinstance(number, int) or abs(number) < 2**63, "a range overflows")
            return
        self.need(buffer.dtype == view.dtype, "a view has another dtype than its buffer")
        for size in (view.offset, *view.strides):
            self.at_least(size, 0)
        self.at_least(buffer.size, view.last_index() + 1)

    def check_value(self, store: Store, shape: Shape, total: str | None, totals: int = 1) -> None:
        self.need(store.value.dtype == store.view.dtype, "a value is stored as another dtype")
        for node in store.nodes:
            if not is_well_typed(node, shape, total):
                self.need(False, f"a {node.op!r:.40} node is ill-formed")
            self.need(total is None or node.op not in ROW_OPS, "an epilogue reduces")
            self.need(node.op != "total" or node.number in range(totals), "there is no such total")

    def check_live(self, live: View | None, dtype: str, shape: Shape) -> None:
        fits = live is None or (live.dtype, live.shape) == (dtype, shape)
        self.need(fits, "the live rows do not fit")

    def check_loop(self, step: Loop) -> None:
        self.check_live(step.live, "bool", step.shape)
        self.need(len(step.shape) > 0, "a loop has no axes")
        self.check_shape(step.shape)
        self.at_least(step.shape[-1], 1)
        if any(node.op == "hadamard" for node in expressions(step)):
            self.need(step.shape[-1] % HADAMARD_BLOCK == 0, "a rotated row is not whole blocks")
        for store in step.stores:
            self.check_value(store, step.shape, None)
            if store.view.shape != step.shape:
                self.need(store.view.shape == (*step.shape[:-1], 1), "a store has another shape")
                steady = store.value not in varying([store.value], len(step.shape) - 1)
                self.need(steady, "a row's value changes along the row")

    def check_window(self, step: Product | Pool, columns: Dim) -> None:
        source, axes = step.input, len(step.input.shape) - 2
        self.need(source.buffer is not None and 0 <= axes <= 3, "the input has the wrong rank")
        self.need(isinstance(source.shape[-1], int), "the number of channels is not fixed")
        self.at_most(dims.fixed(source.shape[-1]), limits.MOST_CHANNELS, "channels")
        self.need(source.has_dense_rows(), "the channels are not adjacent")
        for field, sizes in vars(step.window).items():
            self.need(len(sizes) == axes, f"the window's {field} has the wrong length")
            self.known(*sizes)
            for size in sizes:
                self.at_least(size, -limits.LARGEST_WINDOW_FIELD if field == "padding" else 1)
                self.at_least(limits.LARGEST_WINDOW_FIELD, size)
        shape = (source.shape[0] * product(step.window.output), columns)
        self.need(step.store.view.shape == shape, "the output does not match the window")
        self.check_value(step.store, shape, total_dtype(step))

    def check_product(self, step: Product) -> None:
        self.need(step.weight in self.program.constants, "the weight is not a constant")
        weight, dtype = self.program.constants[step.weight], step.input.dtype
        self.need(weight.ndim >= 2 and weight.size > 0, "the weight is no matrix")
        self.check_window(step, len(weight))
        self.check_live(step.live, "int32", step.store.view.shape[:1])
        self.need(step.live is None or weight.ndim == 2, "a convolution has live rows")
        self.need(0 <= step.density <= 1, "the density is no share")
        self.need((dtype, weight.dtype.name) in _PRODUCT_DTYPES, "no kernel takes these dtypes")
        self.need(step.groups > 0 and len(weight) % step.groups == 0, "the groups are uneven")
        fits = weight.shape[-1] * step.groups == step.input.shape[-1]
        self.need(fits and weight.shape[1:-1] == step.window.kernel, "the weight has another shape")
        if dtype == "float32":
            self.need(step.zero_point == 0, "floats have a zero point")
        else:
            self.need(holds(dtype, step.zero_point), "the zero point is outside its dtype")
            self.need(sums_fit(weight, input_reach(dtype, step.zero_point)), "a sum can overflow")

    def check_pool(self, step: Pool) -> None:
        self.check_window(step, step.input.shape[-1])
        self.need(step.input.dtype in ("uint8", "int16", "float32"), "no kernel pools this dtype")
        self.need(set(step.window.spread) <= {1}, "a pool has a spread")
        self.need(step.op != "long_sum" or step.input.dtype == "float32", "a sum is not of floats")
        if step.op == "sum" and step.input.dtype != "float32":
            self.at_least(2**31 // input_reach(step.input.dtype, 0), product(step.window.kernel))

    def check_matrices(self, *operands: tuple[View, Dim, Dim], batch: Shape) -> None:
        for view, rows, columns in operands:
            self.need(view.buffer is not None and view.dtype == "float32", "a matrix is not float")
            self.need(view.shape == (*batch, rows, columns), "the matrices' shapes do not agree")

    def check_matmul(self, step: MatMul) -> None:
        self.need(len(step.output.shape) >= 2, "the output is no matrix")
        *batch, m, n = step.output.shape
        k = step.left.shape[-1]
        operands = (step.left, m, k), (step.right, k, n), (step.output, m, n)
        self.check_matrices(*operands, batch=tuple(batch))
        self.need(step.left.has_dense_rows(), "the rows are not dense")

    def check_attention(self, step: Attention) -> None:
        self.need(min(len(step.output.shape), len(step.key.shape)) >= 2, "an operand is no matrix")
        *batch, queries, width = step.output.shape
        keys, depth = step.key.shape[-2:]
        self.check_matrices(
            (step.query, queries, depth),
            (step.key, keys, depth),
            (step.value, keys, width),
            (step.output, queries, width),
            batch=tuple(batch),
        )
        self.need(step.query.has_dense_rows(), "the queries are not dense")
        self.check_live(step.live, "bool", (*batch, queries))
        self.need(math.isfinite(step.scale), "the scale is not finite")
        self.need(not step.integer or may_be_integer(step), "its scores cannot be integers")
        self.need(
            not step.integer_values or may_have_integer_values(step),
            "its values cannot be integers",
        )
        if (mask := step.mask) is not None:
            self.need(mask.dtype in ("bool", "float32"), "the mask is neither bool nor float")
            self.need(mask.shape == (*batch, queries, keys), "the mask has another shape")

    def check_recurrence(self, step: Recurrence) -> None:
        weight, shape = (
            self.program.constants.get(step.weight, np.zeros(0)),
            step.stores[0].view.shape,
        )
        matrix = weight.dtype == np.float32 and weight.ndim == 2 and weight.size > 0
        self.need(matrix and len(weight) % weight.shape[1] == 0, "the weight is no stack of gates")
        self.need(len(shape) == 3 and shape[2] == weight.shape[1], "the states have another width")
        self.need(len(step.initial) == len(step.stores), "a state has no initial value")
        for start, store in zip(step.initial, step.stores, strict=True):
            self.check_matrices((start, shape[1], shape[2]), batch=())
            self.check_matrices((store.view, shape[1], shape[2]), batch=shape[:1])
            self.check_value(
                store, shape, "float32", len(weight) // weight.shape[1] + len(step.stores)
            )

    def check_scatter(self, step: Scatter) -> None:
        index, value, output = step.index, step.value, step.output
        self.need(len(index.shape) == len(output.shape) == 1, "an operand is no vector")
        self.need(index.buffer is not None and index.dtype == "int64", "the index is not stored")
        self.need(value.buffer is not None and value.shape == index.shape, "the values do not fit")
        self.need(value.dtype == output.dtype, "a value is stored as another dtype")
        self.need(not (step.accumulate and value.dtype == "bool"), "bools are added")
        self.need(self.written[output.buffer] > 1, "the output is not filled first")
