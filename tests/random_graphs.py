"""Builds a random reference graph op by op, keeping the ops that PyTorch runs at every size.

Inputs and constants are small multiples of 1/2, and scales are powers of two, so most ops round
nothing. Ops that would magnify a rounding error, such as comparisons, take only such exact values.
"""

import contextlib
import operator
import random
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map

from octavo.graph import ops
from octavo.program.dims import symbol
from octavo.program.interface import Input, Interface
from octavo.program.signature import Signature

aten = torch.ops.aten
DTYPES = [torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SIZES = [{"a": 3, "b": 7, "c": 10}, {"a": 2, "b": 19, "c": 6}, {"a": 1, "b": 1, "c": 9}]


class Value(NamedTuple):
    node: Node
    results: list  # One for each call.
    is_exact: bool

    @property
    def shape(self):
        """None for an axis that differs between the calls."""
        shapes = zip(*(x.shape for x in self.results), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes]

    @property
    def rank(self):
        return self.results[0].ndim

    @property
    def has_elements(self):
        return all(x.numel() for x in self.results)


class Rejected(Exception):
    pass


class RandomGraph:
    def __init__(self, seed):
        self.rng, self.graph, self.root = random.Random(seed), Graph(), torch.nn.Module()
        torch.manual_seed(seed)
        shape = self.input_shape()
        inputs = [self.numbers(*(sizes.get(n, n) for n in shape)) for sizes in SIZES]
        self.calls = [[x.numpy()] for x in inputs]
        self.values = [Value(self.graph.placeholder("x"), inputs, True)]
        self.outputs = self.build()
        self.graph.output(tuple(x.node for x in self.outputs))
        self.graph.eliminate_dead_code()
        self.module = GraphModule(self.root, self.graph)
        spec = Input("x", "float32", tuple(symbol(n) if n in SIZES[0] else n for n in shape))
        signature = Signature.positional(["x"], len(self.outputs))
        self.module.meta["interface"] = Interface((spec,), (), signature)

    def input_shape(self):
        shape = [self.pick(free, self.pick(1, 2, 4, 8, 17, 33)) for free in ("a", 6, "b", "c")]
        rank = self.pick(1, 2, 3, 3, 4, 4, 4)
        return self.pick(shape[:1] + shape[5 - rank :], shape[:rank])

    def build(self):
        """Add the ops, and give the outputs. Empty tensors go no further than a join."""
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.values) < 9:
            x = self.pick(self.values[-1], self.values[-1], self.pick(*self.values))
            move = self.pick(*moves) if x.has_elements else self.pick(self.add_join, self.add_cast)
            with contextlib.suppress(Rejected):
                self.values.append(move(x))
        read = {node for value in self.values for node in _sources(value.node)}
        return [x for x in self.values if x.node not in read or self.rng.random() < 0.1]

    def pick(self, *choices):
        return self.rng.choice(choices)

    def numbers(self, *shape):
        return torch.randint(-6, 7, shape) / 2

    def constant(self, tensor):
        name = f"constant{len(self.graph.nodes)}"
        self.root.register_buffer(name, tensor)
        return Value(self.graph.get_attr(name), [tensor] * len(SIZES), True)

    def call(self, op, *args, rounds=False, jumps=False, **kwargs):
        """`rounds` marks an op with an inexact result, and `jumps` one that magnifies errors."""
        operands = []

        def fill(part):
            def replace(x):
                return (operands.append(x), part(x))[1] if isinstance(x, Value) else x

            return tree_map(replace, args, is_leaf=lambda x: isinstance(x, Value))

        try:
            results = [op(*fill(lambda x, i=i: x.results[i]), **kwargs) for i in range(len(SIZES))]
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise Rejected from error
        # PyTorch scatters into overlapping views as they lie in memory.
        results = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in results]
        is_exact = all(x.is_exact for x in operands)
        tensors = [x for x in results if isinstance(x, torch.Tensor)]
        self.need(is_exact or not jumps)
        self.need(all(x.numel() < 30_000 and x.ndim < 6 for x in tensors))
        self.need(all((x.abs() < 500).all() for x in tensors if x.is_floating_point()))
        node = self.graph.call_function(op, fill(lambda x: x.node), kwargs)
        return Value(node, results, is_exact and not rounds)

    def need(self, fact):
        if not fact:
            raise Rejected

    def floats(self, x, *ranks):
        """`x` as a float tensor that is never empty, if it has one of these ranks."""
        self.need((not ranks or x.rank in ranks) and x.has_elements)
        is_float = x.results[0].is_floating_point()
        return x if is_float else self.call(aten._to_copy.default, x, dtype=torch.float32)

    def axis(self, x):
        return self.rng.randrange(-max(1, x.rank), max(1, x.rank))

    def axes(self, x):
        return self.rng.sample(range(x.rank), self.rng.randint(min(1, x.rank), x.rank))

    def size(self, x, axis):
        self.need(x.rank)
        return x.shape[axis] or self.call(aten.sym_size.int, x, axis % x.rank)

    def place(self, x, axis):
        if self.rng.random() < 0.8:
            return self.rng.randint(-4, 4)
        half = self.call(operator.floordiv, self.size(x, axis), 2)
        return self.pick(half, self.call(operator.neg, half))

    def partner(self, x):
        """An earlier tensor, or a new one, that may broadcast against `x`."""
        if self.rng.random() < 0.7:
            y = self.pick(*self.values)
            for axis in range(-min(x.rank, y.rank), 0):  # A free axis never broadcasts.
                sizes = [[t.shape[axis] for t in value.results] for value in (x, y)]
                self.need(sizes[0] == sizes[1] or 1 in (x.shape[axis], y.shape[axis]))
            return y
        shape = [self.pick(1, n or 1) for n in x.shape[self.rng.randint(0, x.rank) :]]
        return self.constant(self.numbers(*shape).abs().to(self.pick(*DTYPES)))

    def indices(self, x, axis, *shape, low=0):
        self.need(x.rank and (least := min(t.shape[axis] for t in x.results)))
        return self.constant(torch.randint(low * least, least, shape))

    def snap(self, x):
        low, high, dtype = self.pick(
            (0, 255, torch.uint8), (0, 15, torch.uint8), (-128, 127, torch.int8),
            (-32768, 32767, torch.int16),
        )  # fmt: skip
        grid = self.pick(0.5, 0.25), self.pick(0, 7)
        q = self.call(ops.quantize_per_tensor, self.floats(x), *grid, low, high, dtype, jumps=True)
        return self.call(ops.dequantize_per_tensor, q, *grid)

    def maybe_snap(self, x):
        return self.snap(x) if x.is_exact and self.rng.random() < 0.6 else x

    def weight(self, *shape, axis=0):
        if self.rng.random() < 0.3:
            return self.constant(self.numbers(*shape))
        scales = 2.0 ** torch.randint(-2, 0, (shape[axis],))
        points = torch.full((shape[axis],), self.pick(0, 0, 0, 1))
        integers = torch.randint(-3, 4, shape, dtype=torch.int8)
        constants = map(self.constant, (integers, scales, points))
        return self.call(ops.dequantize_per_channel, *constants, axis)

    def add_grid(self, x):
        return self.snap(x)

    def add_cast(self, x):
        dtype = self.pick(*DTYPES)
        if x.results[0].is_floating_point() and dtype not in (torch.float32, torch.bool):
            x = self.call(aten._to_copy.default, x, dtype=torch.int64, jumps=True)
        return self.call(aten._to_copy.default, x, dtype=dtype, jumps=True)

    def add_function(self, x):
        if self.rng.random() < 0.3:
            return self.call(self.pick(aten.tanh.default, aten.gelu.default), x, rounds=True)
        name = self.pick("relu", "neg", "abs", "sign", "floor", "round", "logical_not", "hardtanh")
        return self.call(getattr(aten, name).default, x, jumps=True)

    def add_binary(self, x):
        names = "add", "sub", "mul", "lt", "ge", "eq", "bitwise_and", "remainder", "fmod"
        name = self.pick("add", *names)
        options = {"alpha": self.pick(1, 1, 3)} if name in names[:2] else {}
        y = self.pick(*[self.partner(x)] * 4, 2, 0, 0.5, self.size(x, 0) if x.rank else True)
        is_tensor = isinstance(y, Value) and isinstance(y.results[0], torch.Tensor)
        op = getattr(getattr(aten, name), "Tensor" if is_tensor else "Scalar")
        return self.call(op, x, y, jumps=name in names[3:], **options)

    def add_choice(self, x):
        y = self.partner(x)
        test = self.call(aten.gt.Scalar, self.partner(x), 0, jumps=True)
        return self.call(
            *self.pick(
                (aten.where.self, test, x, y),
                (aten.maximum.default, x, y),
                (aten.clamp.Tensor, x, y),
                (aten.clamp.default, x, self.pick(None, 0, 0.5), 2),
                (self.pick(aten.tril.default, aten.triu.default), x, self.pick(-1, 0, 2)),
            )
        )

    def add_range(self, x):
        numbers = self.call(aten.arange.start_step, 0, self.size(x, -1), 1)
        return self.call(self.pick(aten.add.Tensor, aten.mul.Tensor), x, numbers)

    def add_permutation(self, x):
        return self.call(aten.permute.default, x, self.rng.sample(range(-x.rank, 0), x.rank))

    def add_reshape(self, x):
        sizes, cut = [self.size(x, axis) for axis in range(x.rank)], self.rng.randint(0, x.rank)
        middle = self.pick([-1], [-1, 2], [2, -1], [1, -1])
        shape = sizes[:cut] + middle + sizes[cut + self.pick(1, 2) :]
        return self.call(aten.reshape.default, x, shape)

    def add_axis(self, x):
        if self.rng.random() < 0.3:
            ones = [axis for axis in self.axes(x) if x.shape[axis] == 1]
            return self.call(aten.squeeze.dims, x, ones)
        y = self.call(aten.unsqueeze.default, x, axis := self.axis(x))
        shape = [-1] * y.rank
        shape[axis] = self.pick(1, 3, self.size(self.values[0], 0))
        return self.call(aten.expand.default, y, shape)

    def add_slice(self, x):
        axis = self.axis(x)
        ends = [self.pick(None, *[self.place(x, axis)] * 2) for _ in range(2)]
        y = self.call(aten.slice.Tensor, x, axis, *ends, self.pick(1, 1, 2, 3))
        # A length that is 1 at these sizes by chance would be taken for one that broadcasts.
        self.need(y.shape[axis] != 1 or x.shape[axis] or ends in ([None, 1], [-1, None]))
        return y

    def add_view(self, x):
        axis = self.axis(x)
        self.need(x.rank)
        return self.call(
            *self.pick(
                (aten.select.int, x, axis, self.place(x, axis)),
                (aten.unfold.default, x, axis, self.pick(1, 2, 3), self.pick(1, 2)),
                (aten.diagonal.default, x, self.pick(-1, 0, 2), axis, self.axis(x)),
                (aten.repeat.default, x, [self.pick(1, 1, 2) for _ in range(x.rank or 1)]),
                (aten.flip.default, x, [axis]),
                (aten.transpose.int, x, axis, self.axis(x)),
            )
        )

    def add_join(self, x):
        return self.call(aten.cat.default, [x, self.pick(x, *self.values)], self.axis(x))

    def add_overwrite(self, x):
        axis = self.axis(x)
        read, write, where = self.pick(
            (aten.select.int, aten.select_scatter.default, [self.place(x, axis)]),
            (aten.slice.Tensor, aten.slice_scatter.default, [self.place(x, axis), None, 2]),
        )
        part = self.call(aten.neg.default, self.call(read, x, axis, *where))
        return self.call(write, x, part, axis, *where)

    def add_padding(self, x):
        mode = self.pick("constant", "constant", "reflect", "replicate", "circular")
        padding = [self.pick(-1, 0, 1, 2) for _ in range(self.pick(2, 4))]
        self.need(mode != "circular" or min(n for t in x.results for n in (4, *t.shape[-2:])) > 2)
        value = self.pick(0.0, 1.0) if mode == "constant" else None
        return self.call(aten.pad.default, self.floats(x), padding, mode, value)

    def add_lookup(self, x):
        axis = self.axis(x)
        if self.rng.random() < 0.5:
            places = [
                self.pick(None, self.indices(x, a, *self.pick((), (3,), (2, 1)), low=-1))
                for a in range(x.rank)
            ]
            self.need(any(places))
            return self.call(aten.index.Tensor, x, places)
        if self.rng.random() < 0.5:
            return self.call(aten.index_select.default, x, axis, self.indices(x, axis, 3))
        self.need(x.rank)
        best = self.call(aten.argmax.default, x, axis, True, jumps=True)
        return self.call(aten.gather.default, x, axis, best)

    def add_reduction(self, x):
        self.floats(x)
        op = self.pick(aten.sum.dim_IntList, aten.amin.default, aten.mean.dim, aten.any.dims)
        flags = {"rounds": op is aten.mean.dim, "jumps": op is aten.any.dims}
        return self.call(op, x, self.axes(x), self.pick(True, False), **flags)

    def add_row_function(self, x):
        y = self.floats(x)
        if self.rng.random() < 0.5:
            return self.call(aten.cumsum.default, x, self.axis(x))
        if self.rng.random() < 0.5:
            return self.call(aten.softmax.int, y, self.axis(y), rounds=True, jumps=True)
        sizes = [self.size(y, axis) for axis in range(-min(y.rank, self.pick(1, 2)), 0)]
        return self.call(aten.layer_norm.default, y, sizes, None, None, 0.1, rounds=True)

    def add_linear(self, x):
        x = self.maybe_snap(self.floats(x))
        self.need(x.rank and x.shape[-1])
        if self.rng.random() < 0.2:
            rows = self.call(ops.quantize_per_row, x, 127, 0.0, torch.int8, jumps=True)
            parts = (self.call(operator.getitem, rows, index) for index in (0, 1))
            x = self.call(ops.dequantize_per_row, *parts, rounds=True)
        columns = self.pick(1, 5, 20, x.shape[-1])
        bias = self.pick(None, self.constant(self.numbers(columns)))
        return self.call(aten.linear.default, x, self.weight(columns, x.shape[-1]), bias)

    def add_convolution(self, x):
        x = self.maybe_snap(self.floats(x, 3, 4, 5))
        self.need(channels := x.shape[1])
        groups = self.pick(*(n for n in (1, 1, 2, channels) if channels % n == 0))
        each, transposed = self.pick(1, 3, channels // groups), self.pick(False, False, True)
        kernel, stride, padding, dilation, extra = (
            [self.pick(*choices) for _ in range(x.rank - 2)]
            for choices in ((1, 2, 3, 3), (1, 1, 2), (0, 1, 1, 2), (1, 1, 2), (0, 0, transposed))
        )
        shape = (channels, each) if transposed else (each * groups, channels // groups)
        weight = self.weight(*shape, *kernel, axis=int(transposed))
        bias = self.pick(None, self.constant(self.numbers(each * groups)))
        window = stride, padding, dilation, transposed, [*map(int, extra)], groups
        return self.floats(self.call(aten.convolution.default, x, weight, bias, *window))

    def add_pool(self, x):
        x = self.maybe_snap(self.floats(x, 3, 4))
        window = [[self.pick(*n), self.pick(*n)] for n in ((1, 2, 3), (1, 2, 3), (0, 1))]
        op, *settings = self.pick(
            (aten.max_pool2d.default, *window, [1, self.pick(1, 2)], self.pick(True, False)),
            (aten.avg_pool2d.default, *window, self.pick(True, False), self.pick(True, False)),
            (aten.adaptive_avg_pool2d.default, window[0]),
        )
        return self.call(op, x, *settings, rounds=op is not aten.max_pool2d.default)

    def add_resize(self, x):
        x = self.floats(x, 4)
        sizes = [self.pick(1, 4, 13, self.size(x, axis)) for axis in (3, 2)]
        nearest = self.rng.random() < 0.4
        odd = () if nearest else (1.05, 2.1)  # Nearest would depend on the tensor's layout.
        factors = [self.pick(0.5, 1.0, 1.5, 2.0, *odd) for _ in range(2)]
        sizes, factors = self.pick((sizes, None), (None, factors))
        if nearest:
            return self.call(aten.upsample_nearest2d.vec, x, sizes, factors)
        op = self.pick(aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)
        return self.call(op, x, sizes, self.pick(True, False), factors, rounds=True)

    def add_matmul(self, x):
        x, y = self.floats(x), self.floats(self.pick(x, *self.values))
        y = self.call(aten.transpose.int, y, -1, -2)
        return self.call(aten.matmul.default, *self.pick((x, y), (y, x)))

    def add_attention(self, x):
        x, other = self.floats(x, 3, 4), self.floats(self.pick(x, *self.values), 3, 4)
        keys = self.call(aten.gt.Scalar, self.call(aten.select.int, other, -1, 0), -1, jumps=True)
        mask = self.pick(None, self.call(aten.unsqueeze.default, keys, -2))
        operands = x, other, other, mask, 0.0, mask is None and self.pick(True, False)
        return self.call(
            aten.scaled_dot_product_attention.default, *operands, rounds=True, jumps=True
        )


def _sources(node):
    return {s for near in node.all_input_nodes for s in (near, *_sources(near))}
