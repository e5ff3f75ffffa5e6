"""A small typed layer over LLVM IR: vectors with operators, and loops as context managers.

A `Value` is a scalar or a vector. Python numbers and scalars widen to the other operand's type.
Pointers count in bytes. No fast-math flag is ever set, so floats round exactly as written.
"""

import functools
import math
import platform
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from octavo.program.views import FLOATS, ITEM_SIZES

Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

_TYPES = {name: f"i{8 * size}" for name, size in ITEM_SIZES.items()}
_TYPES |= {"bool": "i1", "float32": "float", "float64": "double", "ptr": "ptr"}


@functools.cache
def llvm_type(dtype: str, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def _operator(
    signed: str, unsigned: str = "", floating: str = "", swap: bool = False
) -> Callable[["Value", Number], "Value"]:
    opcodes = {"float32": floating, "float64": floating, "uint8": unsigned, "bool": unsigned}

    def method(a: "Value", b: Number) -> "Value":
        k = a.k
        if not isinstance(b, Value):
            b = k.value(b, a.dtype, a.lanes)
        elif a.lanes != b.lanes:
            a, b = k.unify(b, a)[::-1] if swap else k.unify(a, b)
        if swap:
            a, b = b, a
        opcode = opcodes.get(a.dtype) or signed
        dtype = "bool" if "cmp" in opcode else a.dtype
        return k.emit(f"{opcode} {a.type} {a.name}, {b.name}", dtype, a.lanes)

    return method


class Value:
    __slots__ = ("dtype", "k", "lanes", "name", "type")

    def __init__(self, k: "Builder", name: str, dtype: str, lanes: int = 1) -> None:
        self.k, self.name, self.dtype, self.lanes = k, name, dtype, lanes
        self.type = llvm_type(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth yet; use `when` or `select`")

    def __add__(self, other: Number) -> "Value":
        if self.dtype != "ptr":
            return self._plus(other)
        offset = self.k.value(other, "int64")
        instruction = f"getelementptr i8, {self.type} {self.name}, {offset.type} {offset.name}"
        return self.k.emit(instruction, "ptr", offset.lanes)

    _plus = __radd__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __rsub__ = _operator("sub", floating="fsub", swap=True)
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("fdiv")
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swap=True)  # Of sizes only.
    __mod__, __rmod__ = _operator("urem"), _operator("urem", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _operator("icmp eq", floating="fcmp oeq")
    differs = _operator("icmp ne", floating="fcmp une")
    is_index_below = _operator("icmp ult")  # False for negative values too.

    def __invert__(self) -> "Value":
        return self ^ -1

    def to(self, dtype: str) -> "Value":
        """Convert as the `cast` primitive does."""
        target, unsigned = llvm_type(dtype, self.lanes), self.dtype in ("bool", "uint8")
        if dtype == "bool" != self.dtype:
            return self.differs(0)
        if target == self.type:
            return Value(self.k, self.name, dtype, self.lanes)
        if self.dtype in FLOATS and dtype not in FLOATS:
            name = f"llvm.fpto{'u' if dtype == 'uint8' else 's'}i.sat"
            return self.k.call(f"{name}.{_suffix(dtype, self.lanes)}.{self.suffix}", [self], dtype)
        if self.dtype in FLOATS:
            opcode = "fpext" if dtype == "float64" else "fptrunc"
        elif dtype in FLOATS:
            opcode = "uitofp" if unsigned else "sitofp"
        elif ITEM_SIZES[dtype] < ITEM_SIZES[self.dtype]:
            opcode = "trunc"
        else:
            opcode = "zext" if unsigned else "sext"
        return self.k.emit(f"{opcode} {self} to {target}", dtype, self.lanes)

    def bits_as(self, dtype: str) -> "Value":
        lanes = self.lanes * ITEM_SIZES[self.dtype] // ITEM_SIZES[dtype]
        return self.k.emit(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes)

    def as_integer(self) -> "Value":
        return self.k.emit(f"ptrtoint {self} to i64", "int64")

    def as_address(self) -> "Value":
        return self.k.emit(f"inttoptr {self} to ptr", "ptr")

    def spread(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        vector = llvm_type(self.dtype, lanes)
        first = self.k.emit(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by `other`."""
        if len(lanes) == 1:
            return self.k.emit(f"extractelement {self}, i32 {lanes[0]}", self.dtype)
        order = self.k.vector(lanes, "int32")
        second = f"{self.type} poison" if other is None else other
        return self.k.emit(f"shufflevector {self}, {second}, {order}", self.dtype, len(lanes))

    def fold(self, combine: Callable[["Value", "Value"], "Value"], lanes: int = 1) -> "Value":
        """Combine the upper half with the lower until `lanes` are left."""
        value = self
        while (half := value.lanes // 2) >= lanes:
            value = combine(value.shuffle(range(half, 2 * half)), value.shuffle(range(half)))
        return value

    def any(self) -> "Value":
        if self.lanes == 1:
            return self
        return self.k.call(f"llvm.vector.reduce.or.{self.suffix}", [self], "bool", 1)

    def intrinsic(self, name: str, *others: Number) -> "Value":
        """An LLVM intrinsic whose operands and result share one type, such as `fma`."""
        operands = self.k.unify(self, *others)
        return self.k.call(f"llvm.{name}.{operands[0].suffix}", operands, self.dtype)

    @property
    def suffix(self) -> str:
        return _suffix(self.dtype, self.lanes)


class Variable:
    """A value that changes in loops and branches. LLVM keeps it in a register."""

    def __init__(self, slot: Value, initial: Value) -> None:
        self._slot, self._like = slot, initial
        self.set(initial)

    def get(self) -> Value:
        like = self._like
        return like.k.emit(f"load {like.type}, {self._slot}", like.dtype, like.lanes)

    def set(self, value: Number) -> None:
        like = self._like
        like.k.do(f"store {like.k.value(value, like.dtype, like.lanes)}, {self._slot}")


class Builder:
    """Builds one function that returns nothing."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.name = name
        self.parameters = [Value(self, f"%p{i}", dtype) for i, dtype in enumerate(parameters)]
        self._declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def ir(self) -> str:
        head = f"define void @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join(
            [head, *self._entry, *self._lines, "ret void", "}", *self._declarations.values()]
        )

    def emit(self, instruction: str, dtype: str, lanes: int = 1) -> Value:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Code made here runs first, so its values can be used anywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def value(self, x: Number, dtype: str = "int64", lanes: int = 1) -> Value:
        """`x` as a Value of at least `lanes` lanes. `dtype` is that of a Python number."""
        if isinstance(x, Value):
            return x.spread(lanes) if lanes > 1 else x
        literal = _literal(x, dtype)
        name = literal if lanes == 1 else f"splat ({_TYPES[dtype]} {literal})"
        return Value(self, name, dtype, lanes)

    def vector(self, items: Sequence[int], dtype: str) -> Value:
        return Value(self, _vector_literal(tuple(items), dtype), dtype, len(items))

    def unify(self, *operands: Number) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        dtype = values[0].dtype if values else "int64"
        lanes = max((x.lanes for x in values), default=1)
        return [self.value(x, dtype, lanes) for x in operands]

    def variable(self, initial: Number) -> Variable:
        value = self.value(initial)
        with self.at_entry():
            slot = self.emit(f"alloca {value.type}", "ptr")
        return Variable(slot, value)

    def local(self, size: int) -> Value:
        """That many bytes on the stack."""
        with self.at_entry():
            return self.emit(f"alloca [{size} x i8], align 16", "ptr")

    def call(
        self, callee: "str | Value", args: Sequence[Number], dtype: str = "", lanes: int = 0
    ) -> Value:
        """Call a function by name or address. The result has the first argument's lanes, unless
        `lanes` is given, and is void without a `dtype`."""
        values = [self.value(arg) for arg in args]
        lanes = lanes or (values[0].lanes if values else 1)
        result = llvm_type(dtype, lanes) if dtype else "void"
        if isinstance(callee, str):
            types = ", ".join(value.type for value in values)
            self._declarations[callee] = f"declare {result} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {result} {target}({', '.join(map(str, values))})"
        if dtype:
            return self.emit(instruction, dtype, lanes)
        self.do(instruction)
        return self.value(0)

    def select(self, condition: Value, a: Number, b: Number) -> Value:
        a, b = (self.value(x, lanes=condition.lanes) for x in self.unify(a, b))
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def minimum(self, a: Number, b: Number) -> Value:
        a, b = self.unify(a, b)
        return self.select(a < b, a, b)

    def maximum(self, a: Number, b: Number) -> Value:
        a, b = self.unify(a, b)
        return self.select(a > b, a, b)

    def load(self, address: Value, dtype: str, lanes: int = 1, mask: Value | None = None) -> Value:
        """Adjacent elements, or one for each lane of `address`. Masked lanes read nothing."""
        if dtype == "bool":
            return self.load(address, "uint8", lanes, mask).differs(0)
        if mask is None and address.lanes == 1:
            return self.emit(f"load {llvm_type(dtype, lanes)}, {address}, align 1", dtype, lanes)
        kind, zeros = "load" if address.lanes == 1 else "gather", self.value(0, dtype, lanes)
        mask = self.value(1, "bool", lanes) if mask is None else mask
        name = f"llvm.masked.{kind}.{zeros.suffix}.{address.suffix}"
        return self.call(name, [address, mask, zeros], dtype, lanes)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        value = value.to("uint8") if value.dtype == "bool" else value
        if mask is None and address.lanes == 1:
            self.do(f"store {value}, {address}, align 1")
            return
        kind = "store" if address.lanes == 1 else "scatter"
        mask = self.value(1, "bool", value.lanes) if mask is None else mask
        self.call(f"llvm.masked.{kind}.{value.suffix}.{address.suffix}", [value, address, mask])

    def prefetch(self, address: Value) -> None:
        """Ask for a line in L2. It never faults, wherever `address` points."""
        self.call("llvm.prefetch.p0", [address, *(self.value(x, "int32") for x in (0, 2, 1))])

    def ticks(self) -> Value:
        """The CPU's steady counter."""
        return self.call(
            "llvm.readcyclecounter" if IS_X86 else "llvm.readsteadycounter", [], "int64"
        )

    def copy(self, target: Value, source: Value, size: int) -> None:
        """Copy exactly `size` bytes; the last vector may overlap the one before it."""
        width = min(32, 1 << size.bit_length() - 1)

        def move(offset: Index) -> None:
            self.store(target + offset, self.load(source + offset, "uint8", width))

        self.repeat(size // width, lambda index: move(index * width), unroll_below=9)
        if size % width:
            move(size - width)

    def _labels(self, count: int) -> list[str]:
        self._count += count
        return [f"b{self._count - i}" for i in range(count)]

    def _go(self, target: str, then_start: str) -> None:
        self._lines += [f"br label %{target}", f"{then_start}:"]

    @contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        body, after = self._labels(2)
        odds = ', !prof !{!"branch_weights", i32 1, i32 100000}' * is_rare
        self._lines += [f"br {condition}, label %{body}, label %{after}{odds}", f"{body}:"]
        yield
        self._go(after, after)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = self._labels(3)
        self._go(head, head)
        holds = condition()
        self._lines += [f"br {holds}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._go(head, after)

    @contextmanager
    def repeat_until(self, condition: Callable[[], Value]) -> Iterator[None]:
        """The body runs at least once."""
        body, after = self._labels(2)
        self._go(body, body)
        yield
        holds = condition()
        self._lines += [f"br {holds}, label %{after}, label %{body}", f"{after}:"]

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def repeat(self, count: Index, body: Callable[[Any], None], unroll_below: int = 2) -> None:
        """Run `body(index)` `count` times, spelled out if that is a small Python int."""
        if isinstance(count, int) and count < unroll_below:
            for index in range(count):
                body(index)
        else:
            with self.loop(0, count) as counter:
                body(counter)

    @contextmanager
    def grid(
        self, sizes: Sequence[Index], first: Index, count: Index
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Visit `count` points of a row-major grid from `first`, dividing only once."""
        places = [self.variable(place) for place in self.unravel(first, sizes)]
        with self.loop(0, count) as index:
            point = [place.get() for place in places]
            yield index, point
            carry = self.value(1)
            for place, value, size in list(zip(places, point, sizes, strict=True))[:0:-1]:
                wraps = (value + carry).equals(size)
                place.set(self.select(wraps, 0, value + carry))
                carry = wraps.to("int64")
            if places:
                places[0].set(point[0] + carry)

    def unravel(self, index: Index, sizes: Sequence[Index]) -> list[Value]:
        point, rest = [], self.value(index)
        for size in reversed(sizes[1:]):
            point.append(rest % size)
            rest = rest // size
        return [rest, *reversed(point)] if sizes else []


def _suffix(dtype: str, lanes: int) -> str:
    scalar = {"float32": "f32", "float64": "f64", "ptr": "p0"}.get(dtype, _TYPES[dtype])
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


@functools.lru_cache(maxsize=256)
def _vector_literal(items: tuple[int, ...], dtype: str) -> str:
    return f"<{', '.join(f'{_TYPES[dtype]} {_literal(item, dtype)}' for item in items)}>"


def _literal(number: float, dtype: str) -> str:
    if dtype == "int64" and type(number) is int and -(2**63) <= number < 2**63:
        return str(number)
    if dtype in FLOATS:  # LLVM spells a float as the bits of the equal double.
        code = "f" if dtype == "float32" else "d"
        rounded = struct.unpack(code, struct.pack(code, math.nan if number != number else number))
        return f"0x{struct.pack('>d', *rounded).hex()}"
    if dtype == "bool":
        return "true" if number else "false"
    half = 1 << 8 * ITEM_SIZES[dtype] - 1
    return str((int(number) + half) % (2 * half) - half)
