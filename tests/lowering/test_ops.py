"""Each op, lowered in float: the reference engine against PyTorch, and the CPU against its bits."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_checks import ALL_ISAS, FASTEST, run_everywhere
from torch import nn

from octavo.graph.capture import capture
from octavo.lowering.context import Unsupported
from octavo.lowering.lower import lower

ROWS = [(3, 37), (1, 37), (5, 37)]
TOKENS = [(2, 7, 24), (1, 2, 24), (3, 45, 24)]
IMAGES = [(2, 8, 11, 14), (1, 8, 6, 21)]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Each(nn.ModuleList):
    def forward(self, x):
        return [module(x) for module in self]


def check(model, shapes, isas=FASTEST):
    torch.manual_seed(0)
    model = Function(model).eval()
    inputs = [2 * torch.randn(shape) for shape in shapes]
    program = lower(capture(model, inputs[0]))
    results = run_everywhere(program, *([x.numpy()] for x in inputs), isas=isas)
    for x, outputs in zip(inputs, results, strict=True):
        with torch.no_grad():
            expected = torch.utils._pytree.tree_leaves(model(x))
        for index, (want, got) in enumerate(zip(expected, outputs, strict=True)):
            np.testing.assert_allclose(
                got, want.numpy(), 3e-5, 3e-5, err_msg=f"output {index}", strict=True
            )
    return program


def test_float_functions():
    names = [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "sin",
        "cos",
        "tan",
        "atan",
        "asin",
        "acos",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "erf",
        "sigmoid",
        "isnan",
        "isinf",
        "neg",
        "abs",
        "sign",
        "floor",
        "ceil",
        "trunc",
        "round",
    ]
    check(lambda x: [getattr(torch, name)(x) for name in names], ROWS)


def test_activations():
    kinds = [
        "ReLU",
        "ReLU6",
        "GELU",
        "SiLU",
        "Mish",
        "Hardswish",
        "Hardsigmoid",
        "Hardtanh",
        "LeakyReLU",
        "ELU",
        "SELU",
        "CELU",
        "Softplus",
        "Softsign",
        "Tanhshrink",
        "LogSigmoid",
        "Softshrink",
        "Hardshrink",
        "PReLU",
    ]
    check(
        Each([*(getattr(nn, kind)() for kind in kinds), nn.GELU("tanh"), nn.PReLU(8), nn.GLU(1)]),
        IMAGES,
    )


def test_arithmetic():
    def function(x):
        y = x.flip(-1)
        powers = [x**n for n in (0, 2, 3, -1, 0.5, -1.5, 11)] + [x.abs() ** y, 2**x]
        quotients = [x / y, x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")]
        limits = [x.clamp(-1, 1), x.clamp(max=y), x.maximum(y), x.log().minimum(y)]
        return powers, quotients, limits, torch.add(x, y, alpha=2), 1 - x, x.atan2(y)

    check(function, ROWS)


def test_integers_and_bools():
    def function(x):
        n, m = (10 * x).long(), (x.flip(0) * 3).int() | 1
        small, flag = n.to(torch.uint8), x > 0
        quotients = n // m, n % m, n.fmod(m), n.div(m, rounding_mode="trunc"), n / m
        logic = flag & (n != 3), ~flag ^ (n <= m), torch.logical_or(x, n), flag + flag, small > 200
        return quotients, logic, small + 100, small * m, n**2, -m, x.where(flag, n), flag * 2.5

    check(function, ROWS)


def test_reductions():
    def function(x):
        holed = x.masked_fill(x > 4, math.nan)
        sums = (
            x.sum(),
            x.sum(1),
            x.sum((0, 2), keepdim=True),
            (x > 0).sum(-1),
            x.mean(1),
            x.mean(-1),
        )
        extrema = (
            x.amax(1),
            holed.amin(-1),
            tuple(holed.max(2)),
            x.round().argmin(1),
            x.long().min(),
        )
        spreads = x.var(-1), x.std(1, correction=0), x.norm(dim=-1), x.logsumexp(-1)
        return (
            sums,
            extrema,
            spreads,
            (x > 3).any(1),
            (x > -3).all(-1),
            x.cumsum(1),
            (x > 0).cumsum(-1),
        )

    check(function, TOKENS, ALL_ISAS)


def test_norms():
    modules = Each(
        [
            nn.LayerNorm(14),
            nn.LayerNorm((11, 14), bias=False),
            nn.RMSNorm(14),
            nn.GroupNorm(2, 8),
            nn.BatchNorm2d(8),
            nn.InstanceNorm2d(8, affine=True),
            nn.Softmax(1),
            nn.LogSoftmax(-1),
            nn.LocalResponseNorm(3),
        ]
    )
    for tensor in modules.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    check(modules, [(2, 8, 11, 14), (1, 8, 11, 14)])


def test_layouts():
    def function(x):
        slices = x[:, 1:], x[:, -1], x[:, :-1:2, 3:-2], x[:, -3:], x[:, : x.shape[1] // 2], x[:, 9:]
        joins = torch.cat([x, x[:, :1].long()], 1), torch.stack([x, -x], -1), x.repeat(2, 1, 2)
        views = (
            x.transpose(0, 2).flatten(1),
            x.unfold(2, 5, 3),
            x.diagonal(1, 1, 2),
            x[None].expand(2, -1, -1, -1),
        )
        return slices, joins, views, x.chunk(3, -1), x.roll(1, 1), x.tril(), x.triu(2), x, x

    check(function, TOKENS)


def test_writes_through_views():
    def function(x):
        y = x.exp()
        y[:, 0] = 1
        y[..., 2:8:2] *= x[..., :3]
        return y

    check(function, TOKENS)


def test_indexing():
    table = torch.randn(9, 5)

    def function(x):
        ids = x.abs().long() % 9
        rows = torch.arange(x.shape[0])
        picks = x[rows, -1 - ids[:, 0, 0] % 2], x[:, :, ids[0, 0]], x[rows, :, ids[:, 0, 1]]
        others = x.gather(2, ids[..., :5]), x.index_select(-1, ids[0, 0]), x.flip(1, 2)
        return F.embedding(ids, table), table[ids, 2], picks, others

    check(function, TOKENS)


def test_scattering():
    def function(x):
        ids, rows = x.abs().long() % 5, torch.arange(x.shape[0])
        put = x.index_put((rows, ids[:, 0, 0] % 2), x[0, 0])
        added = x.index_put((rows * 0,), x, accumulate=True)
        return (
            put,
            added,
            x.scatter(2, ids[..., :1], 7),
            x.scatter_add(-1, ids[:1], x),
            x.prod(-1) / 1e6,
        )

    check(function, TOKENS)
    check(lambda x: x.scatter(1, torch.arange(36, -1, -2)[None], x.flip(0)), ROWS)


def test_sorting():
    def function(x):
        x = x * torch.ones(24)  # Fixes the axis.
        tied = x.round().masked_fill(x > 4, math.nan)
        orders = [tied.sort(stable=True, descending=flag) for flag in (False, True)]
        return orders, x.topk(3), x.topk(2, 1, largest=False), x.topk(20), x.int().sort(stable=True)

    check(function, TOKENS)


def test_grid_sampling():
    def function(x):
        grid = x[:, :2].permute(0, 2, 3, 1) / 3
        return [
            F.grid_sample(x, grid, padding_mode=mode, align_corners=False)
            for mode in ("zeros", "border")
        ]

    check(function, IMAGES)


def test_sizes_as_numbers():
    def function(x):
        length = x.shape[1]
        ranges = torch.arange(length), torch.arange(length, 0, -2), torch.ones(length, length)
        return x / length, x * length**-0.5, x + (length // 2), ranges, torch.full_like(x, length)

    check(function, TOKENS)


def test_padding():
    def function(x):
        borders = [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")]
        return borders, F.pad(x, (1, -2, 0, 1, 2, 0), value=0.5)

    check(function, IMAGES)


def test_resizing():
    def function(x):
        odd = (x.shape[2] + 3, 2 * x.shape[3] - 5)
        return (
            [F.interpolate(x, odd, mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
            [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear")],
            F.interpolate(x, odd, mode="bilinear", align_corners=True),
            F.interpolate(x[:, 0], 9, mode="linear"),
            F.interpolate(x[:, None], scale_factor=2, mode="trilinear"),
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2),
        )

    check(function, IMAGES)


def test_pooling():
    def function(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x.log(), 2, dilation=2, ceil_mode=True),
            F.max_pool3d(x[:, None], 2),
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, 1),
        )

    check(function, IMAGES)
    check(nn.MaxPool1d(3), TOKENS)
    check(Each([nn.AdaptiveAvgPool2d((4, 15)), nn.AdaptiveAvgPool2d((11, 7))]), IMAGES[:1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    stacked = kind(24, 19, num_layers=2, bidirectional=True, batch_first=True)
    check(Each([stacked, kind(24, 16, bias=False)]), [*TOKENS, (7, 1, 24)])


def test_float_layers():
    layers = [
        nn.Conv2d(8, 20, 3, 2, 1),
        nn.Conv2d(8, 16, (1, 4), padding="same", groups=8),
        nn.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1, groups=2, dilation=2),
        nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8),
        nn.Sequential(nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
    ]
    check(Each(layers), IMAGES, ALL_ISAS)


def test_matmul():
    def function(x):
        return (
            x @ x.mT,
            x.mT @ x[0],
            x @ x[0, 0],
            x[0, 0] @ x.mT,
            torch.einsum("btd,bsd->dts", x, x),
        )

    check(function, TOKENS, ALL_ISAS)


def test_attention():
    def function(x):
        q, k, v = x.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        real = (torch.arange(x.shape[1]) < 20 * torch.arange(x.shape[0])[:, None])[:, None, None]
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.3),
            attend(q, k, v, real),  # The first sequence is masked entirely.
            attend(q, k, v, ~real * torch.finfo(x.dtype).min),
            attend(q[:, :, :1], k, v[..., :3], x[:, None, None, :, 0]),
            attend(q, k[:, :1], v[:, :1], enable_gqa=True),
        )

    check(function, TOKENS, ALL_ISAS)


def test_pointwise_ops_fuse_into_the_product_before_them():
    layer = nn.Linear(24, 24).requires_grad_(False)

    def function(x):
        y = layer(x)
        return y * y.sigmoid() + x

    assert [step.kind for step in check(function, TOKENS).steps] == ["product"]


def test_an_op_without_a_step_is_named():
    with pytest.raises(Unsupported, match="cummax"):
        lower(capture(Function(lambda x: x.cummax(0)[0]), torch.randn(3, 4)))
