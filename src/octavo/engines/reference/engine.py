"""Runs a Program in NumPy. It is slow and plain: other engines are tested against its bits."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from octavo.engines.engine import Engine
from octavo.engines.faults import failed_check
from octavo.engines.reference.primitives import PRIMITIVES, cast, float_product, lowest, maximum
from octavo.program import expr
from octavo.program.attention import (
    LARGEST_VALUE,
    as_words,
    dither_for,
    float_weights,
    integer_weights,
    largest_word,
    weights_as_words,
)
from octavo.program.dims import Shape, Sizes, evaluate
from octavo.program.expr import CHECKS, ROW_OPS, Expr
from octavo.program.program import Program, input_buffer
from octavo.program.steps import (
    Attention,
    Loop,
    MatMul,
    Pool,
    Product,
    Recurrence,
    Scatter,
    Store,
    total_dtype,
)
from octavo.program.tallies import FULL, clamp_of
from octavo.program.verify import extent
from octavo.program.views import ITEM_SIZES, View


class ReferenceEngine(Engine):
    def _alike(self, program: Program) -> "ReferenceEngine":
        return ReferenceEngine(program)

    def _execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        sizes = self.sizes(tuple(array.shape for array in inputs))
        temporaries = self.program.temporaries.values()
        self.budget.check_memory(
            sizes, sum(evaluate(x.size, sizes) * ITEM_SIZES[x.dtype] for x in temporaries)
        )
        run = _Run(self.program, inputs, sizes)
        for index, step in enumerate(self.program.steps):
            if evaluate(extent(step), sizes):
                try:
                    with np.errstate(all="ignore"):
                        getattr(run, step.kind)(step)
                except _CheckFailed as failure:
                    raise failed_check(
                        self.program, index, failure.args[0], inputs, sizes
                    ) from None
        return [run.memory[x.buffer].reshape(run.ints(x.shape)) for x in self.program.results]


class _CheckFailed(Exception):
    pass


def _word_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left @ right).astype(np.int64).astype(np.int32).astype(np.float32)


class _Run:
    """The memory of one call, and a method for each kind of step."""

    def __init__(self, program: Program, inputs: Sequence[np.ndarray], sizes: Sizes) -> None:
        self.constants, self.sizes = program.constants, sizes
        self.memory = {input_buffer(index): array.ravel() for index, array in enumerate(inputs)}
        self.memory |= {name: array.ravel() for name, array in program.constants.items()}
        for name, buffer in program.temporaries.items():
            self.memory[name] = np.zeros(evaluate(buffer.size, sizes), buffer.dtype)

    def ints(self, dims: Shape) -> tuple[int, ...]:
        return tuple(evaluate(dim, self.sizes) for dim in dims)

    def array(self, view: View) -> np.ndarray:
        shape, strides = self.ints(view.shape), self.ints(view.strides)
        offset = evaluate(view.offset, self.sizes)
        if view.buffer is None:
            ranges = zip(np.indices(shape, sparse=True), strides, strict=True)
            start = np.array(offset, np.int64)
            return np.broadcast_to(sum((i * s for i, s in ranges if s), start), shape)
        flat = self.memory[view.buffer][offset:]
        # Nothing bounds the stride of an axis that has one element.
        steps = [s * flat.itemsize * (n > 1) for n, s in zip(shape, strides, strict=True)]
        return np.lib.stride_tricks.as_strided(flat, shape, steps)

    def evaluate(
        self,
        roots: list[Expr],
        shape: tuple[int, ...],
        totals: Sequence[np.ndarray] = (),
        time: slice = slice(None),
    ) -> list[np.ndarray]:
        """Values keep a size of 1 on the axes along which they repeat."""
        values: dict[Expr, np.ndarray] = {}
        order = expr.nodes(roots)
        readers = Counter([arg for node in order for arg in node.args] + roots)
        for number, node in enumerate(order):
            args = [values[arg] for arg in node.args]
            if node.view is not None:
                value = self.read(self.array(node.view)[time], args, number)
            elif node.op == "const":
                value = np.full((1,) * len(shape), node.number, node.dtype)
            elif node.op == "total":
                value = totals[int(node.number)]
            elif node.op in CHECKS:
                if not args[0].all():
                    raise _CheckFailed(number)
                value = args[1]
            elif node.op == "cast":
                value = cast(args[0], node.dtype)
            elif node.op == "bitcast":
                value = args[0].view(node.dtype)
            elif node.op in ROW_OPS:
                row = np.broadcast_to(args[0], (*args[0].shape[:-1], shape[-1]))
                value = PRIMITIVES[node.op](row)
            else:
                value = PRIMITIVES[node.op](*args)
            values[node] = value
            readers.subtract(node.args)
            for arg in set(node.args):
                if not readers[arg]:
                    del values[arg]
        return [values[root] for root in roots]

    def read(self, source: np.ndarray, indices: list[np.ndarray], number: int) -> np.ndarray:
        rank = source.ndim - len(indices)
        for index, size in zip(indices, source.shape[rank:], strict=True):
            if ((index < 0) | (index >= size)).any():
                raise _CheckFailed(number)
        source = source[tuple(slice(None if stride else 1) for stride in source.strides[:rank])]
        if indices:
            source = source[(*np.indices(source.shape[:rank], sparse=True), *indices)]
        return source.view(np.uint8) != 0 if source.dtype == bool else source

    def loop(self, step: Loop) -> None:
        self.store(step.stores, self.ints(step.shape))

    def store(
        self, stores: Sequence[Store], shape: tuple[int, ...], totals: Sequence[np.ndarray] = ()
    ) -> None:
        clamp = clamp_of(stores[0].value) if stores[0].tally else None
        roots = [store.value for store in stores] + ([clamp.unclamped] if clamp else [])
        values = self.evaluate(roots, shape, totals)
        for store, value in zip(stores, values, strict=False):
            self.array(store.view)[...] = value
        if clamp and (tally := stores[0].tally):
            kept, clipped = (
                np.clip(values[-1], *x) for x in ((tally.floor, tally.ceiling), clamp[1:])
            )
            offsets, slots = (
                self.array(replace(stores[0].view, buffer=None)),
                self.array(tally.slots),
            )
            period, allowance = self.ints((tally.period, tally.allowance))
            excess = np.broadcast_to(np.abs(kept - clipped), offsets.shape)
            sums = slots + np.bincount(
                (offsets // period % len(slots)).ravel(), excess.ravel(), len(slots)
            )
            slots[:] = np.where(sums > allowance, FULL, sums)

    def taps(self, step: Product | Pool, source: np.ndarray, fill: float) -> Iterator[np.ndarray]:
        """For each tap in row-major order, what it reads at every output position: [M, C]."""
        window = step.window
        kernel, strides, output = map(self.ints, (window.kernel, window.stride, window.output))
        for tap in itertools.product(*map(range, kernel)):
            patch = source
            for axis, (t, stride, count) in enumerate(zip(tap, strides, output, strict=True)):
                place = np.arange(count) * stride + t * window.dilation[axis] - window.padding[axis]
                place, between = np.divmod(place, window.spread[axis])
                outside = (between != 0) | (place < 0) | (place >= source.shape[axis + 1])
                patch = patch.take(place, axis + 1, mode="clip")
                np.moveaxis(patch, axis + 1, 0)[outside] = fill
            yield patch.reshape(-1, source.shape[-1])

    def product(self, step: Product) -> None:
        weight = self.constants[step.weight]
        right = weight.reshape(step.groups, len(weight) // step.groups, -1).swapaxes(1, 2)
        patches = np.stack(list(self.taps(step, self.array(step.input), step.zero_point)), axis=1)
        rows, taps, _ = patches.shape
        by_group = patches.reshape(rows, taps, step.groups, -1).transpose(2, 0, 1, 3)
        left = by_group.reshape(step.groups, rows, -1)
        if step.input.dtype == "float32":
            total = float_product(left, right.astype(np.float32))
        else:  # Exact: every partial sum is an integer below 2^31.
            total = (left.astype(np.float64) - step.zero_point) @ right.astype(np.float64)
        self.finish(step, total.swapaxes(0, 1).reshape(rows, -1))

    def pool(self, step: Pool) -> None:
        source = self.array(step.input)
        start = lowest(source.dtype) if step.op == "max" else 0
        total = np.array(start, "float64" if step.op == "long_sum" else total_dtype(step))
        for patch in self.taps(step, source, start):
            if step.op != "max":
                total = total + patch
            else:
                total = np.where(patch != patch, patch, maximum(patch, total))  # NaN wins.
        self.finish(step, total)

    def finish(self, step: Product | Pool, total: np.ndarray) -> None:
        self.store([step.store], total.shape, [total.astype(total_dtype(step))])

    def matmul(self, step: MatMul) -> None:
        self.array(step.output)[...] = float_product(self.array(step.left), self.array(step.right))

    def attention(self, step: Attention) -> None:
        mask = None if step.mask is None else expr.load(step.mask)
        first, second = expr.total("float32"), expr.total("float32", 1)
        if step.integer:
            largest = largest_word(*self.ints(step.key.shape[-1:]))
            (query, query_scale), (key, key_scale) = (
                self.words(x, largest) for x in (step.query, step.key)
            )
            totals = [_word_product(query, key.mT) * key_scale.mT, query_scale]
            roots = integer_weights(first, second, step.scale, mask)
        else:
            totals = [float_product(self.array(step.query), self.array(step.key).mT)]
            roots = float_weights(first, step.scale, mask)
        shape = totals[0].shape
        if step.integer_values:
            value, value_scale = self.words(step.value, LARGEST_VALUE)
            roots = weights_as_words(
                *roots, expr.total("float32", 2), dither_for(expr.total("int64", 3))
            )
            totals += [value_scale.mT, np.arange(shape[-1])]
            weights, factor = self.evaluate(list(roots), shape, totals)
            sums = _word_product(np.broadcast_to(weights, shape), value)
        else:
            weights, factor = self.evaluate(list(roots), shape, totals)
            sums = float_product(weights, self.array(step.value))
        self.array(step.output)[...] = sums * factor

    def words(self, view: View, largest: int) -> tuple[np.ndarray, np.ndarray]:
        """The integers, as doubles whose products are exact, and each row's scale."""
        shape = self.ints(view.shape)
        words, scales = self.evaluate(list(as_words(expr.load(view), largest)), shape)
        return np.broadcast_to(words, shape).astype(np.float64), scales

    def recurrence(self, step: Recurrence) -> None:
        weight = self.constants[step.weight]
        states = [self.array(view)[None] for view in step.initial]
        times = range(evaluate(step.stores[0].view.shape[0], self.sizes))
        for time in reversed(times) if step.backwards else times:
            gates = np.split(float_product(states[0], weight.T), len(weight) // weight.shape[1], -1)
            roots, now, shape = (
                [store.value for store in step.stores],
                slice(time, time + 1),
                gates[0].shape,
            )
            states = [
                np.broadcast_to(x, shape) for x in self.evaluate(roots, shape, gates + states, now)
            ]
            for store, state in zip(step.stores, states, strict=True):
                self.array(store.view)[now] = state

    def scatter(self, step: Scatter) -> None:
        output = self.array(step.output)
        for place, value in zip(self.array(step.index), self.array(step.value), strict=True):
            if 0 <= place < len(output):
                output[place] = output[place] + value if step.accumulate else value
