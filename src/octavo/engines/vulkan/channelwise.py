"""Pooling and depthwise convolution. A thread, or a team, takes some channels of one position."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from octavo.engines.vulkan.access import address, load, validity
from octavo.engines.vulkan.expressions import Expressions
from octavo.engines.vulkan.primitives import cast, primitive
from octavo.engines.vulkan.shader import RUN, Kernel, Workshop, is_multiple
from octavo.engines.vulkan.teams import Fold, Team, adder, lowest, team_size
from octavo.engines.vulkan.windows import Taps
from octavo.program.dims import Dim, ceil_divide, fixed, product
from octavo.program.steps import Pool, Product, total_dtype

_MOST_UNROLLED, _MOST_ALONE = 9, 1024  # Taps.
_QUAD_BYTES = 16


class _PoolMaximum(Fold):
    def combine(self, total: str, value: str) -> str:
        larger = super().combine(total, value)
        is_float = self.dtype == "float32"
        return self.k.let(f"select({larger}, {value}, is_nan({value}))") if is_float else larger


def channelwise_kernel(step: Product | Pool, shop: Workshop) -> Kernel:
    k = Kernel("depthwise" if isinstance(step, Product) else f"pool_{step.op}", shop)
    (rows, channels), kernel, dtype = step.store.view.shape, step.window.kernel, total_dtype(step)
    count = product(kernel)
    is_short = isinstance(count, int) and count <= _MOST_ALONE
    # Where the channels allow it, a thread takes all the bytes that one load brings.
    is_wide = is_short and step.input.dtype == "uint8" and is_multiple(channels, _QUAD_BYTES)
    width = _QUAD_BYTES if is_wide else RUN
    parts = ceil_divide(channels, width)
    team = Team(k, rows * parts, 1 if is_short else team_size(k, count, rows))
    row, part = k.unravel(team.item, (rows, parts), shared=True)
    row, channel, taps = k.pin(row), width * k.pin(part), Taps(k, step)
    origin = taps.origin(row)
    weigh = _weigher(k, step) if isinstance(step, Product) else lambda value, *_: value
    if isinstance(step, Pool) and step.op == "max":
        start = lowest(step.input.dtype)
        folds: list[Fold] = [_PoolMaximum(k, "max", dtype, start) for _ in range(width)]
    else:
        op = step.op if isinstance(step, Pool) else "sum"
        folds = [adder(k, op, dtype) for _ in range(width)]

    def visit(tap: Sequence[Dim], is_tap: str = "true") -> None:
        index, inside = taps.at(origin, tap, channel)
        for i, fold in enumerate(folds):
            value = weigh(load(k, step.input, index + i), tap, channel + i)
            fold.add(value, k.both(inside, is_tap))

    if isinstance(count, int) and count <= _MOST_UNROLLED:
        for tap in itertools.product(*(range(fixed(size)) for size in kernel)):
            visit(tap)
    else:
        with team.share(count) as number:
            visit(k.unravel(number, kernel), k.below(number, count))
    totals = [fold.result(team) for fold in folds]
    is_leader = k.let(f"{k.render(team.member)} == 0")
    with k.loop(width // RUN) as run:
        first, own = channel + RUN * run, [k.choose(totals[i::RUN], run) for i in range(RUN)]
        valid = validity(k, first, channels, team.valid, is_leader)
        Expressions(k, [step.store]).finish(step.store, row, first, own, valid)
    return k


def _weigher(k: Kernel, step: Product) -> Callable[[str, Sequence[Dim], Dim], str]:
    """Multiplies an input by the weight of its tap and channel."""
    dtype = total_dtype(step)

    def pack() -> np.ndarray:
        weight = np.moveaxis(k.shop.constants[step.weight][..., 0], 0, -1)
        return np.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, -step.groups % RUN)])

    weights = k.shop.packed(("depthwise", step.weight), pack)

    def weigh(value: str, tap: Sequence[Dim], channel: Dim) -> str:
        weight = load(k, weights, address(weights, [*tap, channel]))
        if dtype == "int32":
            value = k.let(f"{value} - {k.parameter(step.zero_point, 'zero point')}")
        return primitive(k, "mul", dtype, [value, cast(k, weight, weights.dtype, dtype, False)])

    return weigh
