"""Dot-product steps: all that an instruction set adds to the GEMM driver.

A step adds, to each 32-bit lane of `total`, the dot product of the lane's four bytes of
activations (the same in every lane) and of weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from octavo.engines.cpu.builder import Value, Variable

Step: TypeAlias = Callable[[Value, Value, Value], Value]


def floats(total: Value, a: Value, w: Value) -> Value:
    return a.bits_as("float32").intrinsic("fma", w.bits_as("float32"), total)


def floats_by_bytes(total: Value, a: Value, w: Value) -> Value:
    return floats(total, a, w.to("float32"))


def part_sums(a: Value, w: Value, dtype: str) -> Value:
    """Each `dtype` in the lanes of `a` plus that of `w`, wrapping."""
    return (a.bits_as(dtype) + w.bits_as(dtype)).bits_as("int32")


def portable_bytes(total: Value, a: Value, w: Value) -> Value:
    for shift in (0, 8, 16, 24):
        total = total + (a >> shift & 255) * (w << 24 - shift >> 24)
    return total


def portable_words(total: Value, a: Value, w: Value) -> Value:
    return total + (a << 16 >> 16) * (w << 16 >> 16) + (a >> 16) * (w >> 16)


def avx2_add(x: Value, y: Value) -> Value:
    """An add that LLVM can neither reassociate nor move, either of which would spill the tile."""
    mnemonic = {"int16": "vpaddw", "int32": "vpaddd"}[x.dtype]
    call = f'call {x.type} asm sideeffect "{mnemonic} $2, $1, $0", "=x,0,x"({x}, {y})'
    return x.k.emit(call, x.dtype, x.lanes)


def avx2_pair_sums(a: Value, w: Value) -> Value:
    """Sums of two products as int16. They saturate unless the weights keep the pair bound."""
    return a.k.call(
        "llvm.x86.avx2.pmadd.ub.sw", [a.bits_as("int8"), w.bits_as("int8")], "int16", 16
    )


def avx2_word_sums(a: Value, w: Value) -> Value:
    return a.k.call("llvm.x86.avx2.pmadd.wd", [a.bits_as("int16"), w.bits_as("int16")], "int32", 8)


def avx2_widen(shorts: Value) -> Value:
    return avx2_word_sums(shorts, shorts.k.value(1, "int16", 16))


@dataclass(frozen=True)
class TwoPart:
    """An AVX2 step: a multiplication, and an add of its own."""

    multiply: Callable[[Value, Value], Value]

    def __call__(self, total: Value, a: Value, w: Value) -> Value:
        return avx2_add(total, self.multiply(a, w))


avx2_words, avx2_shorts = TwoPart(avx2_word_sums), TwoPart(avx2_pair_sums)
avx2_bytes = TwoPart(lambda a, w: avx2_widen(avx2_pair_sums(a, w)))


def add_to_each(
    step: Step, totals: Sequence[Variable], left: Sequence[Value], right: Sequence[Value]
) -> None:
    """Take one step for each total. Multiplications first is 4% faster than taking turns."""
    if isinstance(step, TwoPart):
        for total, product in zip(totals, [*map(step.multiply, left, right)], strict=True):
            total.set(avx2_add(total.get(), product))
    else:
        for total, a, w in zip(totals, left, right, strict=True):
            total.set(step(total.get(), a, w))


def vnni_bytes(total: Value, a: Value, w: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return a.k.call(name, [total, a.bits_as("int8"), w.bits_as("int8")], "int32")


def vnni_words(total: Value, a: Value, w: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"
    return a.k.call(name, [total, a.bits_as("int16"), w.bits_as("int16")], "int32")


def sdot_bytes(total: Value, a: Value, w: Value) -> Value:
    """`sdot` is signed on both sides, so this takes the activations as 128 lower than they are."""
    signed = (a ^ 0x80808080).bits_as("int8")
    return a.k.call(
        "llvm.aarch64.neon.sdot.v4i32.v16i8", [total, signed, w.bits_as("int8")], "int32"
    )


def neon_words(total: Value, a: Value, w: Value) -> Value:
    products = a.bits_as("int16").to("int32") * w.bits_as("int16").to("int32")
    halves = [products.shuffle(range(start, start + 4)) for start in (0, 4)]
    return total + a.k.call("llvm.aarch64.neon.addp.v4i32", halves, "int32")
