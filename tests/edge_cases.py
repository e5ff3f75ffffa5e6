"""Draws one call of a structural op, with arguments from the edges of what PyTorch accepts.

In a shape, a letter is a free size. A case is lowered once, and run at several values of those.
"""

import math
import random
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_leaves, tree_map

from octavo.program.dims import symbol
from octavo.program.interface import Input, Interface
from octavo.program.signature import Signature

aten = torch.ops.aten
DTYPES = [torch.float32] * 4 + [
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
    torch.bool,
]
FACTORS = [0.3, 1 / 3, 0.5, 0.6, 0.7, 1.0, 1.05, 1.2, 1.5, 2.0, 2.1, 2.3, 3.0, math.sqrt(2)]
CASES = {}


class Operand(NamedTuple):
    """A tensor. With `below` it holds indices into an axis of that size, which may be `signed`."""

    shape: tuple
    dtype: torch.dtype = torch.float32
    below: int | str | None = None
    signed: bool = False
    is_finite: bool = False
    is_constant: bool = False

    def draw(self, sizes):
        shape = [sizes.get(n, n) for n in self.shape]
        if self.below is not None:
            limit = max(1, sizes.get(self.below, self.below))
            return torch.randint(-limit * self.signed, limit, shape).to(self.dtype)
        whole = torch.randint(-4, 5, shape).to(self.dtype)  # So few values that ties are common.
        if not self.dtype.is_floating_point:
            return whole
        if self.is_finite or torch.rand(()) < 0.5:
            return whole / 4
        odd = torch.tensor([math.nan, math.inf, -math.inf, -0.0])[torch.randint(4, shape)]
        return odd.where(torch.rand(shape) < 0.1, whole / 4)


class Size(NamedTuple):
    name: str


def _is_leaf(value):
    return isinstance(value, Operand | Size)


class Case:
    def __init__(self, draw_call, seed):
        self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.options = {}
        self.float_dtype = torch.float64 if seed % 8 == 7 else torch.float32
        self.op, *args = draw_call(self)
        self.args = self.replace(args, lambda x: x.draw({}) if x.is_constant else x, lambda x: x)
        self.operands = [x for x in tree_leaves(self.args, _is_leaf) if isinstance(x, Operand)]

    def replace(self, args, operand, size):
        def change(x):
            return operand(x) if isinstance(x, Operand) else size(x) if isinstance(x, Size) else x

        return tree_map(change, args, is_leaf=_is_leaf)

    def draw_inputs(self):
        sizes = {name: self.pick(0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 17) for name in "abcde"}
        sizes["l"] = self.pick(1, 3, 8, 10, 19, 45, 58, 90, 170)
        return sizes, [x.draw(sizes) for x in self.operands]

    def in_pytorch(self, sizes, inputs):
        """The results, or None if PyTorch refuses the call."""
        rest = iter(inputs)
        args = self.replace(self.args, lambda _: next(rest), lambda x: sizes[x.name])
        try:
            return tree_leaves(self.op(*args, **self.options))
        except (RuntimeError, IndexError, ValueError):
            return None

    def graph(self, results):
        graph, root = Graph(), torch.nn.Module()
        inputs = [graph.placeholder(f"x{index}") for index in range(len(self.operands))]
        pairs = list(zip(inputs, self.operands, strict=True))
        homes = {n: (node, axis) for node, x in pairs for axis, n in enumerate(x.shape)}

        def constant(x):
            if not isinstance(x, torch.Tensor):
                return x
            root.register_buffer(name := f"constant{len(graph.nodes)}", x)
            return graph.get_attr(name)

        def size(x):
            return graph.call_function(aten.sym_size.int, homes[x.name])

        rest = iter(inputs)
        args = tree_map(constant, self.replace(self.args, lambda _: next(rest), size))
        result = graph.call_function(self.op, tuple(args), self.options)
        result.meta["dtype"], count = results[0].dtype, len(results)
        returns = self.op._schema.returns
        is_one = len(returns) == 1 and str(returns[0].type) == "Tensor"
        proxy = torch.fx.Proxy(result)
        graph.output((result,) if is_one else tuple(proxy[index].node for index in range(count)))
        module = GraphModule(root, graph)
        specs = tuple(
            Input(
                node.name,
                str(x.dtype).removeprefix("torch."),
                tuple(symbol(n) if isinstance(n, str) else n for n in x.shape),
            )
            for node, x in pairs
        )
        signature = Signature.positional([x.name for x in specs], count)
        module.meta["interface"] = Interface(specs, (), signature)
        return module

    def pick(self, *choices):
        return self.rng.choice(choices)

    def flag(self):
        return self.pick(False, True)

    def several(self, count, *choices):
        return [self.pick(*choices) for _ in range(count)]

    def shape(self, *ranks):
        names = "abcde"[: self.pick(*ranks)]
        return tuple(
            self.pick(name, name, name, name, 1, 2, 5, 6, self.pick(0, 3)) for name in names
        )

    def tensor(self, *ranks):
        return Operand(self.shape(*(ranks or (0, 1, 2, 2, 3, 3, 4))), self.pick(*DTYPES))

    def floats(self, *shape, is_constant=False):
        return Operand(shape, self.float_dtype, is_finite=True, is_constant=is_constant)

    def axis(self, x, more=0):
        rank = max(1, len(x.shape) + more)
        return self.rng.randrange(-rank, rank)

    def size(self, n):
        return Size(n) if isinstance(n, str) else n

    def place(self, x):
        return self.pick(*range(-7, 8), *map(self.size, x.shape))

    def indices(self, x, axis, *shape, signed=False):
        return Operand(shape, torch.int64, x.shape[axis] if x.shape else 1, signed)


def case(draw_call):
    CASES[draw_call.__name__] = draw_call
    return draw_call


def with_axis(shape, axis, *sizes):
    axis %= max(1, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@case
def reshaping(d):
    x = d.tensor()
    axis, sizes = d.axis(x), [*map(d.size, x.shape)]
    return d.pick(
        (aten.reshape.default, x, [*with_axis(sizes, axis, *d.pick([-1], [2, -1], [-1, 1]))]),
        (aten.view.default, x, sizes[::-1]),
        (aten.unflatten.int, x, axis, d.pick([-1, 2], [1, -1], [2, 3])),
        (aten.flatten.using_ints, x, axis, d.axis(x)),
        (aten.unsqueeze.default, x, d.axis(x, 1)),
        (aten.squeeze.dims, x, [i - len(sizes) for i, n in enumerate(sizes) if n == 1]),
        (aten.clone.default, x),
    )


@case
def reordering(d):
    x = d.tensor()
    axes = d.rng.sample(range(len(x.shape)), len(x.shape))
    axes = [axis - len(axes) * d.flag() for axis in axes]
    return d.pick(
        (aten.permute.default, x, axes),
        (aten.transpose.int, x, d.axis(x), d.axis(x)),
        (aten.flip.default, x, axes[: d.pick(0, 1, 2)] if axes else d.pick([], [0], [-1])),
        (aten.diagonal.default, x, d.pick(-9, -2, -1, 0, 1, 3, 9), d.axis(x), d.axis(x)),
    )


@case
def repeating(d):
    x = d.tensor(0, 1, 2, 3)
    lead = d.several(d.pick(0, 1), 0, 1, 3, *map(d.size, x.shape))
    sizes = [d.pick(-1, d.pick(0, 4) if n == 1 else d.size(n)) for n in x.shape]
    counts = d.several(len(x.shape), 0, 1, 1, 2, 3)
    return d.pick((aten.expand.default, x, lead + sizes), (aten.repeat.default, x, lead + counts))


@case
def slicing(d):
    x = d.tensor(1, 2, 3)
    axis = d.axis(x)
    ends = [d.pick(None, d.place(x), d.place(x), d.place(x), 2**63 - 1) for _ in range(2)]
    return d.pick(
        *[(aten.slice.Tensor, x, axis, *ends, d.pick(1, 1, 2, 3, 50))] * 3,
        (aten.select.int, x, axis, d.place(x)),
        (aten.unfold.default, x, axis, d.pick(0, 1, 2, 5, d.size(x.shape[axis])), d.pick(1, 2, 7)),
        (aten.as_strided.default, x, d.several(2, 1, 2, 3), d.several(2, 0, 1, 3), d.pick(None, 2)),
    )


@case
def splitting(d):
    x, sizes = d.tensor(1, 2, 3), d.several(d.pick(1, 2, 3), 0, 1, 4)
    axis = d.axis(x)
    x = x._replace(shape=with_axis(x.shape, axis, sum(sizes)))
    return aten.split_with_sizes.default, x, sizes, axis


@case
def joining(d):
    x = d.tensor(1, 2, 3)
    axis = d.axis(x)
    others = [
        Operand(d.pick(*[with_axis(x.shape, axis, d.pick(0, 2, "e"))] * 5, (0,)), d.pick(*DTYPES))
        for _ in range(d.pick(0, 1, 2))
    ]
    return aten.cat.default, d.pick([x, *others], [*others, x]), axis


@case
def overwriting(d):
    x = d.tensor(1, 2, 3)
    axis = d.axis(x)
    if d.flag():
        part = x._replace(shape=with_axis(x.shape, axis))
        return aten.select_scatter.default, x, part, axis, d.place(x)
    start, step, length = d.pick(-6, -1, 0, 2), d.pick(1, 2, 3), d.pick(0, 1, 2)
    part = x._replace(shape=with_axis(x.shape, axis, length))
    return aten.slice_scatter.default, x, part, axis, start, start + step * length or None, step


@case
def shuffling(d):
    r, lead = d.pick(1, 2, 3), d.shape(0, 1, 2)
    if d.flag():
        return aten.pixel_shuffle.default, Operand((*lead, d.pick(1, 2) * r * r, "c", "d")), r
    # PyTorch leaves an empty tensor in its old shape.
    return aten.pixel_unshuffle.default, Operand((2, 3 * r, d.pick(6, 12)), d.pick(*DTYPES)), r


@case
def padding(d):
    mode, axes = d.pick("constant", "reflect", "replicate", "circular"), d.pick(1, 2, 3)
    widths = d.several(2 * axes, -2, -1, 0, 0, 1, 1, 2, 3)
    x = d.tensor(axes + 1, axes + 2)
    if mode == "constant":
        op = d.pick((aten.pad.default, x, widths, mode), (aten.constant_pad_nd.default, x, widths))
        return *op, d.pick(0, 1, 2.5, -math.inf if x.dtype.is_floating_point else 100)
    if mode == "circular" and min(widths) < 0:  # PyTorch would wrap around what it has cut off.
        x = x._replace(shape=(*x.shape[:-axes], *d.several(axes, 7, 10)))
    return aten.pad.default, x, widths, mode


@case
def gathering(d):
    x = d.tensor()
    axis = d.axis(x)
    narrower = with_axis([d.pick(n, n, 1) for n in x.shape], axis, d.pick(0, 3, "e"))
    table = Operand(d.shape(2))
    return d.pick(
        (aten.index_select.default, x, axis, d.indices(x, axis, *d.pick((), (0,), ("e",)))),
        (aten.gather.default, x, axis, d.indices(x, axis, *narrower[: len(x.shape)])),
        (aten.embedding.default, table, d.indices(table, 0, *d.pick((), ("e",), (2, "e"))), 0),
    )


def _places(d, x):
    shapes = (), (), ("e",), ("e",), (1,), (2, 1)
    places = [d.indices(x, axis, *d.pick(*shapes), signed=True) for axis in range(len(x.shape))]
    places = [each._replace(dtype=d.pick(torch.int64, torch.int32)) for each in places]
    last = d.rng.randrange(len(places))
    return [*(d.pick(None, each) for each in places[:last]), places[last]]


@case
def indexing(d):
    x = d.tensor(1, 2, 3, 4)
    return aten.index.Tensor, x, _places(d, x)


@case
def scattering(d):
    x = d.tensor(1, 2, 3)
    axis = d.axis(x)
    shape = with_axis([d.pick(n, n, 1) for n in x.shape], axis, d.pick(0, 3, "e"))
    index = d.indices(x, axis, *shape)
    values = x._replace(shape=tuple(d.pick(n, n, 17) for n in shape))
    places = _places(d, x)
    row = x._replace(shape=d.pick((), (1, 1), x.shape[len(places) :]))
    return d.pick(
        (aten.scatter.src, x, axis, index, values),
        (aten.scatter.value, x, axis, index, d.pick(0, 3, 1.5)),
        (aten.scatter_add.default, x, axis, index, values),
        *[(aten.index_put.default, x, places, row, d.flag())] * 2,
    )


@case
def sorting(d):
    x = d.tensor(0, 1, 2, 3)
    axis = d.axis(x)
    if x.shape and d.rng.random() < 0.7:
        x = x._replace(shape=with_axis(x.shape, axis, d.pick(1, 2, 20, 33)))
    if d.flag():
        return aten.topk.default, x, d.pick(0, 1, 2, 16, 20), axis, d.flag()
    d.options = {"stable": True, "dim": axis, "descending": d.flag()}
    return aten.sort.stable, x


def _image(d, axes, ranks=(1, 2)):
    lead = ("a", d.pick(1, 3, 8, "b"))[-d.pick(*ranks) :]
    return Operand((*lead, *(d.pick(name, name, 1, 7) for name in "cde"[:axes])), d.float_dtype)


@case
def pooling(d):
    axes = d.pick(1, 2, 3)
    x, count = _image(d, axes), d.pick(1, axes)
    kernel = d.several(count, 1, 2, 3, 4)
    padding = [d.rng.randint(0, size // 2) for size in kernel]
    window = kernel, d.pick([], d.several(count, 1, 2, 3, 5)), padding
    if d.flag():
        op = getattr(aten, f"max_pool{axes}d").default
        return op, x, *window, d.several(count, 1, 1, 2, 3), d.flag()
    divisor = [d.pick(None, None, 3, -2)] if axes > 1 else []
    return getattr(aten, f"avg_pool{axes}d").default, x, *window, d.flag(), d.flag(), *divisor


@case
def adaptive_pooling(d):
    axes = d.pick(1, 2, 3)
    x = _image(d, axes)
    sizes = [d.pick(1, 1, 2, 3, 10, d.size(n)) for n in x.shape[-axes:]]
    return getattr(aten, f"adaptive_avg_pool{axes}d").default, x, sizes


def _resized(d, axes):
    x = _image(d, axes, ranks=(2,))
    x = x._replace(shape=with_axis(x.shape, d.rng.randrange(-axes, 0), "l"), is_finite=True)
    sizes = d.several(axes, 1, 2, 6, 15, d.pick(20, 100, 141), *map(d.size, x.shape[2:]))
    return x, *d.pick((sizes, None), *[(None, d.several(axes, *FACTORS))] * 2)


@case
def nearest_resizing(d):
    axes = d.pick(1, 2, 2, 3)
    x, sizes, factors = _resized(d, axes)
    op = getattr(aten, d.pick("upsample_nearest", "_upsample_nearest_exact") + f"{axes}d").vec
    return (
        op,
        x._replace(dtype=d.pick(torch.float32, torch.float32, torch.float64, torch.uint8)),
        sizes,
        factors,
    )


@case
def smooth_resizing(d):
    name = d.pick("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
    x, sizes, factors = _resized(d, int(name[-2]))
    return getattr(aten, f"upsample_{name}").vec, x, sizes, d.flag(), factors


@case
def products(d):
    rows, depth, columns = (d.pick(name, name, 1, 5) for name in "abc")
    left = d.floats(*d.pick((), (rows,), ("d", rows), (2, 1, rows)), depth)
    right = d.floats(*d.pick((depth,), (depth, columns), ("d", depth, columns)))
    bias = Operand(d.pick((), (columns,), (rows, 1), (rows, columns)), d.float_dtype)
    if d.flag():
        return aten.matmul.default, left, right
    d.options = {"beta": d.pick(0, 1, 0.5), "alpha": d.pick(1, -2)}
    return aten.addmm.default, bias, d.floats(rows, depth), d.floats(depth, columns)


@case
def linear(d):
    depth, columns = d.pick(1, 5, 40), d.pick(0, 1, 7, 20)
    weight = d.floats(*d.pick((), *[(columns,)] * 4), depth, is_constant=d.pick(True, True, False))
    bias = d.floats(*d.pick((), (1,), weight.shape[:-1]), is_constant=d.flag())
    return aten.linear.default, d.floats(*d.shape(0, 1, 2, 3), depth), weight, d.pick(None, bias)


@case
def convolution(d):
    axes, groups, transposed = d.pick(1, 2, 2, 3), d.pick(1, 1, 2, 4), d.flag()
    kernel, stride, padding, dilation = (
        d.several(axes, *each) for each in ((1, 2, 3, 4), (1, 1, 2, 3), (0, 1, 2, 5), (1, 1, 2, 3))
    )
    extra = [d.rng.randrange(max(pair)) * transposed for pair in zip(stride, dilation, strict=True)]
    inner, outer = d.several(2, 1, 1, 3)
    x = d.floats("a", inner * groups, *_image(d, axes).shape[-axes:])
    first, second = (inner, outer) if transposed else (outer, inner)
    weight = d.floats(first * groups, second, *kernel, is_constant=True)
    bias = d.pick(None, d.floats(outer * groups, is_constant=d.flag()))
    window = stride, padding, dilation, transposed, extra, groups
    return aten.convolution.default, x, weight, bias, *window


@case
def attention(d):
    heads, shared = d.pick((1, 1), (4, 4), (4, 1), (6, 2))
    lead, depth = d.pick((), ("a",), (2, "a")), d.pick(1, 8, "d")
    keys = d.pick("b", "c", 1)
    query, key = d.floats(*lead, heads, "b", depth), d.floats(*lead, shared, keys, depth)
    value = d.floats(*lead, shared, keys, d.pick(depth, 3))
    shape = d.pick(("b", keys), (1, keys), ("b", 1), (*lead, 1, 1, keys), (heads, "b", keys))
    mask = d.pick(None, d.floats(*shape), Operand(shape, torch.bool, below=2))
    d.options = {"scale": d.pick(None, None, 0.3, -1.0), "enable_gqa": shared == 2 or d.flag()}
    is_causal = mask is None and d.flag() and d.options["scale"] != -1
    return aten.scaled_dot_product_attention.default, query, key, value, mask, 0.0, is_causal


@case
def recurrence(d):
    name, gates = d.pick(("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1))
    layers, directions, width, depth = *d.several(2, 1, 2), *d.several(2, 1, 3)
    has_biases, batch_first = d.flag(), d.flag()
    parameters = []
    for fed in [depth] * directions + [width * directions] * directions * (layers - 1):
        shapes = [
            (gates * width, fed),
            (gates * width, width),
            *[(gates * width,)] * 2 * has_biases,
        ]
        parameters += [d.floats(*shape, is_constant=True) for shape in shapes]
    batch, length = d.pick("a", 1), d.pick("b", "b", 1)
    x = d.floats(*((batch, length) if batch_first else (length, batch)), depth)
    state = d.floats(layers * directions, batch, width)
    settings = has_biases, layers, 0.5, False, directions == 2, batch_first
    states = [state, state] if name == "lstm" else state
    return getattr(aten, name).input, x, states, parameters, *settings
