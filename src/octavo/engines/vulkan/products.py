"""Linear and convolution as a matrix product whose rows are gathered from the input's windows.

Packed dot products take signed bytes, so a uint8 goes in 128 lower, and an int16 as its high byte
and its low byte 128 lower. Taps outside the input read the zero point. What the sum then lacks,
`(128 - zero_point) * sum(weight)`, is a constant of the column. Partial sums may wrap.
"""

from collections.abc import Sequence

import numpy as np

from octavo.engines.vulkan.access import address, load, quad, word_from
from octavo.engines.vulkan.expressions import Element, Expressions
from octavo.engines.vulkan.gemm import Operands, multiply
from octavo.engines.vulkan.shader import RUN, Kernel, Workshop
from octavo.engines.vulkan.tuning import Tile
from octavo.engines.vulkan.windows import Origin, Taps
from octavo.program.dims import Dim, fixed
from octavo.program.steps import Product
from octavo.program.views import ITEM_SIZES

_NAMES = {"uint8": "u8", "int16": "i16", "int8": "s8", "float32": "f32"}
_EVEN_BYTES, _SIGN_BITS = "0x00ff00ff", "i32(-0x7f7f7f80)"


def product_kernel(step: Product, shop: Workshop, tile: Tile) -> Kernel:
    dtypes = step.input.dtype, shop.constants[step.weight].dtype.name
    k = Kernel("gemm_" + "".join(_NAMES[dtype] for dtype in dtypes), shop)
    multiply(k, _Product(k, step), tile)
    return k


class _Product(Operands):
    """A batch is a group of channels. A turn takes `depth` channels of one tap."""

    def __init__(self, k: Kernel, step: Product) -> None:
        super().__init__(k)
        self.step, self.dtype, self.taps = step, step.input.dtype, Taps(k, step)
        self.expressions = Expressions(k, [step.store])
        weight = k.shop.constants[step.weight]
        self.channels, self.is_float = weight.shape[-1], self.dtype == "float32"
        self.depth = 16 // ITEM_SIZES[self.dtype]
        while self.depth > 4 and -self.channels % self.depth >= 4:
            self.depth //= 2
        self.chunks = -(-self.channels // self.depth)
        self.batches, self.rows = step.groups, step.store.view.shape[0]
        self.columns = len(weight) // step.groups
        self.turns = weight[0].size // self.channels * self.chunks
        self.quads = self.depth * weight.itemsize // 4
        layout = step.weight, step.groups, self.dtype
        self.weights = k.shop.packed(layout, lambda: self._packed(weight))
        if not self.is_float:
            self.lacking = k.shop.packed((*layout, step.zero_point), lambda: self._lacking(weight))

    def _packed(self, weight: np.ndarray) -> np.ndarray:
        """[group, run, turn, quad, column], of words."""
        columns = fixed(self.columns)
        weight = weight.reshape(self.step.groups, columns, -1, self.channels)
        padding = (0, 0), (0, -columns % RUN), (0, 0), (0, -self.channels % self.depth)
        weight = np.pad(weight, padding)
        if self.dtype == "int16":  # The order in which `left` leaves the bytes.
            weight = np.ascontiguousarray(weight.reshape(-1, 2, 2).swapaxes(1, 2))
        words = weight.reshape(self.step.groups, -1, RUN, fixed(self.turns), self.depth)
        return np.ascontiguousarray(words.view(np.int32).transpose(0, 1, 3, 4, 2))

    def _lacking(self, weight: np.ndarray) -> np.ndarray:
        sums = weight.reshape(self.step.groups, fixed(self.columns), -1).sum(-1, dtype=np.int64)
        sums = np.pad(sums, ((0, 0), (0, -sums.shape[1] % RUN))).reshape(len(sums), -1, RUN)
        return (sums * (128 - self.step.zero_point)).astype(np.int32)

    def origin(self, row: Dim) -> Origin:
        return self.taps.origin(row)

    def left(self, origin: Origin, turn: Dim) -> str:
        k, source, kernel = self.k, self.step.input, self.step.window.kernel
        number = 0 if self.turns == self.chunks else k.divide(turn, self.chunks, shared=True)
        channel = self.depth * k.pin(turn - number * self.chunks) if self.chunks > 1 else 0
        tap = [k.pin(place) for place in k.unravel(number, kernel)]
        index, inside = self.taps.at(origin, tap, self.batch * self.channels + channel)
        if self.is_float:  # Beside a weight of 0 a stray integer is harmless, but a NaN is not.
            inside = k.both(inside, k.below(turn, self.turns))
            tail = self.channels % 4 or 4
            valid = [inside] * tail + [k.both(inside, k.below(channel + 3, self.channels))] * 3
            words = [f"select(0, {load(k, source, index + i)}, {valid[i]})" for i in range(4)]
        else:
            words = self._signed_bytes(index, inside)
        return k.let(f"vec4<i32>({', '.join([*words, '0', '0', '0'][:4])})")

    def _signed_bytes(self, index: Dim, inside: str) -> list[str]:
        k, source, size = self.k, self.step.input, ITEM_SIZES[self.dtype]
        zeros = np.full(4 // size, self.step.zero_point, self.dtype).view(np.int32).item()
        words = [word_from(k, source, index + i) for i in range(0, self.depth, 4 // size)]
        if inside != "true":
            words = [k.let(f"select({k.parameter(zeros, 'zeros')}, {x}, {inside})") for x in words]
        if self.dtype == "uint8":
            return [f"{word} ^ {_SIGN_BITS}" for word in words]
        return [
            bytes_
            for a, b in zip(words[::2], words[1::2], strict=True)
            for bytes_ in (
                f"(({a} >> 8u) & {_EVEN_BYTES}) | ({b} & ~{_EVEN_BYTES})",
                f"(({a} & {_EVEN_BYTES}) | (({b} & {_EVEN_BYTES}) << 8u)) ^ {_SIGN_BITS}",
            )
        ]

    def right(self, run: Dim, turn: Dim) -> list[str]:
        k, first = self.k, address(self.weights, [self.batch, run, turn]) // 4
        quads = [quad(k, self.weights, first + i) for i in range(self.quads)]
        if not k.shared:
            return quads
        is_turn = k.below(turn, self.turns)  # The last stage may reach past the end.
        return [k.let(f"select(vec4<i32>(), {each}, {is_turn})") for each in quads]

    def floats(self, right: Sequence[str]) -> list[str]:
        if self.quads == 4:
            return super().floats(right)
        return [self.k.let(f"byte_as_float({right[0]}, {byte}u)") for byte in range(4)]

    def accumulate(self, sums: str, left: str, right: Sequence[str]) -> None:
        if self.is_float:
            return super().accumulate(sums, left, right)
        for i, weights in enumerate(right):
            if self.dtype == "uint8":
                self.k.emit(f"{sums} += dots({left}[{i}], {weights});")
            else:
                high, low = (f"dots({left}[{2 * i + half}], {weights})" for half in range(2))
                self.k.emit(f"{sums} += {high} * 256 + {low};")

    def start_run(self, run: Dim) -> str | None:
        first = self.batch * self.columns + RUN * run
        for node in self.expressions.nodes:
            if node.op == "load" and node.view is not None and node.view.strides[0] == 0:
                for step in range(RUN):
                    Element(self.expressions, (0, first + step), "true").value(node)
        if self.is_float:
            return None
        return quad(self.k, self.lacking, address(self.lacking, [self.batch, run]) // 4)

    def finish(self, row: Dim, column: Dim, totals: Sequence[str], valid: Sequence[str]) -> None:
        column += self.batch * self.columns
        self.expressions.finish(self.step.store, row, column, totals, valid)
