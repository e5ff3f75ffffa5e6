"""The primitives of `program.expr` in LLVM IR. `reference/primitives.py` defines their bits."""

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np

from octavo.engines.cpu.builder import IS_X86, Value, Variable
from octavo.engines.cpu.kernel import Kernel
from octavo.engines.cpu.strips import CHUNK, Chunk
from octavo.program.expr import LONG_SUMS, Expr
from octavo.program.tallies import clamp_of
from octavo.program.views import ITEM_SIZES

_NEAREST_CAP, _DEEPEST_LOOK = 2.0**30, 6


def running_dtype(node: Expr) -> str:
    """That of a reduction's or a scan's total on the way."""
    return "float64" if node.op in LONG_SUMS else node.dtype


class Fold:
    def __init__(self, k: Kernel, node: Expr) -> None:
        lowest = -math.inf if node.is_float else np.iinfo(node.dtype).min
        folds: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
            "sum": (operator.add, 0),
            "long_sum": (operator.add, 0),
            "product": (operator.mul, 1),
            "peak": (k.maximum, lowest),
        }
        self.k, (self.combine, self.neutral) = k, folds[node.op]
        self.dtype, self.running_dtype = node.dtype, running_dtype(node)
        self.lanes = k.variable(k.value(self.neutral, self.running_dtype, CHUNK))

    def add(self, value: Value, chunk: Chunk) -> None:
        if chunk.mask is not None:
            value = self.k.select(chunk.mask, value, self.neutral)
        for part in _chunks_of(value):
            self.lanes.set(self.combine(part.to(self.running_dtype), self.lanes.get()))

    def result(self) -> Value:
        return self.lanes.get().fold(self.combine).to(self.dtype)


class GroupPeak:
    """An accumulator group spans two chunks, so each even chunk leaves its sums to the next."""

    def __init__(self, k: Kernel, node: Expr) -> None:
        self.k = k
        self.carried, self.peak = (k.variable(k.value(0, node.dtype, 4)) for _ in range(2))

    def add(self, value: Value, chunk: Chunk) -> None:
        k = self.k
        if chunk.mask is not None:
            value = k.select(chunk.mask, value, 0)
        quad, *later = (part.fold(operator.add, 4) for part in _chunks_of(value))
        if later:
            quad = quad + later[0]
        else:
            quad = self.carried.get() + quad
            is_even = (k.value(chunk.first) & CHUNK).equals(0)
            self.carried.set(k.select(is_even.spread(4), quad, 0))
        self.peak.set(k.maximum(quad + quad.shuffle([1, 0, 3, 2]), self.peak.get()))

    def result(self) -> Value:
        return self.peak.get().fold(self.k.maximum)


def _chunks_of(value: Value) -> list[Value]:
    return [value.shuffle(range(start, start + CHUNK)) for start in range(0, value.lanes, CHUNK)]


def running_sum(node: Expr, x: Value, carried: Variable) -> Value:
    x = x.spread(CHUNK).to(running_dtype(node))
    zeros = x.k.value(0, x.dtype, CHUNK)
    for distance in (1, 2, 4, 8):
        x = x + zeros.shuffle(range(CHUNK - distance, 2 * CHUNK - distance), x)
    x = x + carried.get()
    carried.set(x.shuffle([CHUNK - 1]))
    return x.to(node.dtype)


def hadamard(x: Value) -> Value:
    """An fma by 1 or -1 adds in some lanes and subtracts in others."""
    for distance in (1, 2, 4, 8):
        signs = x.k.vector([-1 if lane & distance else 1 for lane in range(x.lanes)], "float32")
        x = x.intrinsic("fma", signs, x.shuffle([lane ^ distance for lane in range(x.lanes)]))
    return x


def nearest(k: Kernel, node: Expr, x: Value) -> Value:
    """Below the range of int32, x86's conversion gives the lowest value, as saturating does."""
    if not _largest(k, node.args[0], _DEEPEST_LOOK) <= _NEAREST_CAP / 2:
        x = k.minimum(x, _NEAREST_CAP)
    if x.lanes == 1 or not IS_X86:
        return x.intrinsic("rint").to("int32")
    return k.call(f"llvm.lrint.v{x.lanes}i32.{x.suffix}", [x], "int32")


def _largest(k: Kernel, node: Expr, depth: int) -> float:
    """A bound, but for rounding, on a sum of integers times constants. Otherwise inf or NaN."""
    sizes = [_largest(k, arg, depth - 1) for arg in node.args if depth]
    largest = math.inf
    if node.op == "const":
        largest = abs(node.number)
    elif sizes and node.op in ("add", "sub", "mul", "cast"):
        largest = math.prod(sizes) if node.op == "mul" else sum(sizes)
    elif node.op == "load" and node.dtype == "float32":
        assert node.view is not None
        if (array := k.shop.find(str(node.view.buffer))) is not None:
            largest = float(np.abs(array).max(initial=0))
    if node.is_float:
        return largest
    # An integer that may have wrapped is still one of its dtype.
    return largest if node.dtype == "int32" and largest < 2**31 else 256.0 ** ITEM_SIZES[node.dtype]


def cast(k: Kernel, node: Expr, values: Mapping[Expr, Value]) -> Value:
    """x86 narrows several registers with a single move across lanes. LLVM would use more."""
    (source,) = node.args
    x, lanes = values[source], k.isa.lanes
    takes_low_bits = (source.op, x.dtype, node.dtype) == ("bitcast", "int32", "int16")
    if takes_low_bits and x.lanes == 2 * lanes == 2 * CHUNK:
        halves = [x.shuffle(range(at, at + CHUNK)).bits_as("int16") for at in (0, CHUNK)]
        return halves[0].shuffle(range(0, 4 * CHUNK, 2), halves[1])
    packs = "avx2" in k.isa.features and x.lanes >= 2 * CHUNK
    if (x.dtype, node.dtype) != ("int32", "uint8") or not packs:
        return x.to(node.dtype)
    unclamped, low, high = _without_clamp(source)
    # Packing saturates. Of a clamp that an earlier pass made, only the result is at hand.
    x = values.get(unclamped, x) if unclamped is not source else x & 255
    name = "llvm.x86.avx2.pack{}" if k.isa.is_avx2 else "llvm.x86.avx512.pack{}.512"
    parts = [x.shuffle(range(start, start + lanes)) for start in range(0, x.lanes, lanes)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    words = [k.call(name.format("ssdw"), pair, "int16", 2 * lanes) for pair in pairs]
    packed = k.call(name.format("uswb"), [words[0], words[-1]], "uint8", 4 * lanes)
    order = [at for part in range(len(parts)) for at in range(part, lanes, 4)]
    ordered = packed.bits_as("int32").shuffle(order).bits_as("uint8")
    return k.minimum(k.maximum(ordered, low), high)


def _without_clamp(node: Expr) -> tuple[Expr, int, int]:
    """`x` and the limits, if `node` is `min(high, max(low, x))` within a byte."""
    clamp = clamp_of(node) if node.op == "min" else None
    return clamp if clamp and 0 <= clamp.low <= clamp.high <= 255 else (node, 0, 255)


def _maximum(a: Value, b: Value) -> Value:
    k = a.k
    if isinstance(k, Kernel) and str(a) == str(k.value(0, "float32")):
        a = k.argument(0, "float32")  # For a 0 that it can see, LLVM takes two instructions.
    return k.maximum(a, b)


def _floor_divide(a: Value, b: Value) -> Value:
    """As NumPy does it: by 0 gives 0, and by -1 wraps. The hardware would trap on both."""
    k = a.k
    a, b = k.unify(a, b)
    special = b.equals(0) | b.equals(-1)
    divisor = k.select(special, 1, b)
    quotient = k.emit(f"sdiv {a}, {divisor.name}", a.dtype, a.lanes)
    rounded_up = (quotient * divisor).differs(a) & ((a ^ divisor) < 0)
    return k.select(special, a * b, quotient - rounded_up.to(a.dtype))


def _fmod(a: Value, b: Value) -> Value:
    """An fma gives the exact remainder while the quotient is short. The rest is the C library's.

    The rounded quotient can be one too large, which leaves a negative remainder.
    """
    k = a.k
    a, b = k.unify(a, b)
    x, y = a.intrinsic("fabs"), b.intrinsic("fabs")
    quotient = (x / y).intrinsic("floor")
    rest = (0.0 - quotient).intrinsic("fma", y, x)
    result = k.variable(k.select(rest < 0.0, rest + y, rest).intrinsic("copysign", a))
    is_long = (quotient >= 2.0 ** np.finfo(a.dtype).nmant) & y.differs(0) | y.equals(math.inf)
    with k.when(is_long.any()):
        result.set(k.emit(f"frem {a}, {b.name}", a.dtype, a.lanes))
    return result.get()


def _shift(shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, count: shift(x, count & 8 * ITEM_SIZES[x.dtype] - 1)


PRIMITIVES: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fmod": _fmod,
    "floordiv": _floor_divide,
    "fma": lambda a, b, c: a.intrinsic("fma", b, c),
    "min": lambda a, b: a.k.minimum(a, b),
    "max": _maximum,
    "neg": lambda x: x.k.emit(f"fneg {x}", x.dtype, x.lanes),
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "round": lambda x: x.intrinsic("rint"),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "select": lambda condition, a, b: a.k.select(condition, a, b),
    "rarely": lambda condition, a, b: a.k.select(condition, a, b),
}
