"""A Program as a listing for people to read. Nothing parses it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, NamedTuple, assert_never

import numpy as np

from octavo.program.dims import Atom, Condition, Dim, Shape
from octavo.program.expr import ROW_OPS, Expr
from octavo.program.interface import Input
from octavo.program.plain_text import printable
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
    Window,
    expressions,
    stores,
    writes,
)
from octavo.program.views import View

if TYPE_CHECKING:
    from octavo.program.program import Output, Program

_LONGEST_SIZE, _LONGEST_OPERAND = 12, 64  # In characters. A longer one gets a name.
_INDICES = "ijklmn"
# Python's operators, and how tightly each binds there.
_INFIX = {
    **{"lt": ("<", 0), "le": ("<=", 0), "eq": ("==", 0)},
    **{"or": ("|", 1), "xor": ("^", 2), "and": ("&", 3), "shl": ("<<", 4), "shr": (">>", 4)},
    **{"add": ("+", 5), "sub": ("-", 5), "mul": ("*", 6), "div": ("/", 6), "floordiv": ("//", 6)},
}
_SUM, _ATOM = 5, 7


class _Text(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def listing(program: "Program") -> str:
    """`docs/command-line.md` says how to read it."""
    sizes = _Sizes()
    paragraphs = [*_Printer(program, sizes).paragraphs()]
    if own := program.recomputation:
        unit = f"sample along {sizes.of_symbol(own.samples)}" if own.samples else "call"
        paragraphs.append([f"recomputation, for each {unit} that fills a tally:"])
        paragraphs += _Printer(program.recomputing(), sizes).paragraphs()
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


class _Sizes:
    """Short names for the inputs' free sizes, and for quotients and long formulas of them."""

    def __init__(self) -> None:
        self._undefined: list[str] = []
        self._names: dict[tuple[bool, str], str] = {}

    def of_symbol(self, name: str) -> str:
        return self._name(name, is_symbol=True)

    def __call__(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        text = dim.spelled(self._atom)
        return text if len(text) <= _LONGEST_SIZE else self._name(text, is_symbol=False)

    def shape(self, shape: Shape) -> str:
        return f"[{', '.join(map(self, shape))}]"

    def define_for(self, lines: Iterable[str]) -> list[str]:
        """The lines, after the definitions of the sizes that they are the first to use."""
        lines = [*lines]
        definitions, self._undefined = self._undefined, []
        return [*definitions, *lines]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.of_symbol(atom)
        kind, *operands = atom
        a, b = map(self, operands)
        text = f"{_factor(a)} // {_factor(b)}" if kind == "//" else f"{kind}({a}, {b})"
        return self._name(text, is_symbol=False)

    def _name(self, meaning: str, is_symbol: bool) -> str:
        if (key := (is_symbol, meaning)) not in self._names:
            self._names[key] = f"s{len(self._names)}"
            self._undefined.append(f"size {self._names[key]} = {meaning}")
        return self._names[key]


class _Printer:
    def __init__(self, program: "Program", sizes: _Sizes) -> None:
        self.program, self.size = program, sizes

    def paragraphs(self) -> Iterator[list[str]]:
        program, interface = self.program, self.program.interface
        yield self.size.define_for(itertools.starmap(self._input, enumerate(interface.inputs)))
        conditions = map(self._condition, (*interface.conditions, *program.conditions))
        yield self.size.define_for(dict.fromkeys(conditions))
        for number, step in enumerate(program.steps):
            lines = self.size.define_for((*self._operands(step), *self._body(step)))
            yield [f"step {number}: {step.kind} {step.name}".rstrip(), *(f"  {x}" for x in lines)]
        names = itertools.chain(interface.signature.output_names, itertools.repeat("output"))
        results = [*zip(names, program.outputs, strict=False)]
        results += [("tallies", program.tallies)] if program.tallies else []
        yield self.size.define_for(f"return {name} = {self._output(x)}" for name, x in results)

    def _input(self, index: int, x: Input) -> str:
        line = f"input.{index} = {x.name}: {x.dtype}{self.size.shape(x.shape)}"
        if np.isfinite([x.lowest, x.highest]).any():
            line += f", from {x.lowest:g} to {x.highest:g}"
        return line + f", with a value of at least {x.faintest:g} in size" * (x.faintest > 0)

    def _condition(self, x: Condition) -> str:
        return f"require {self.size(x.left)} {x.relation} {self.size(x.right)}"

    def _output(self, x: "Output") -> str:
        return f"{x.buffer}: {x.dtype}{self.size.shape(x.shape)}"

    def _operands(self, step: Step) -> Iterator[str]:
        """Its fields by their own names, but for those at their defaults."""
        for field in fields(step):
            name, value = field.name, getattr(step, field.name)
            if name in ("name", "shape", "store", "stores") or value == field.default:
                continue
            if isinstance(value, View):
                yield f"{name} {self._view(value)}"
            elif isinstance(value, Window):
                axes = (f"{key} {self.size.shape(x)}" for key, x in _telling(value))
                yield from [f"window {', '.join(axes)}"] * bool(value.kernel)
            elif name == "weight":
                weight = self.program.constants[value]
                yield f"weight {value}: {weight.dtype}{self.size.shape(weight.shape)}"
            elif name == "initial":
                yield from (f"initial {self._view(view)}" for view in value)
            elif value is not None:
                yield f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"

    def _view(self, view: View) -> str:
        text = f"{view.buffer or 'index'}: {view.dtype}{self.size.shape(view.shape)}"
        if not view.is_contiguous():
            text += f" strides {self.size.shape(view.strides)}"
        return text + (f" offset {self.size(view.offset)}" if view.offset != 0 else "")

    def _body(self, step: Step) -> Iterator[str]:
        match step:
            case Loop():
                shape = step.shape
            case Product() | Pool() | Recurrence():
                shape = writes(step)[0].shape
            case MatMul() | Attention() | Scatter():
                return
            case _:
                assert_never(step)
        spare = (f"i{axis}" for axis in range(len(_INDICES), len(shape)))
        indices = [*_INDICES[: len(shape)], *spare]
        yield f"for {', '.join(indices) or '()'} in {self.size.shape(shape)}:"
        yield from (f"  {line}" for line in self._statements(step, [*map(_Text, indices)]))

    def _statements(self, step: Step, indices: Sequence[_Text]) -> Iterator[str]:
        """A value gets a line and a name if it is shared, long, or taken over a whole row."""
        nodes, values = expressions(step), [store.value for store in stores(step)]
        uses = Counter([*values, *(argument for node in nodes for argument in node.args)])
        names = (f"v{number}" for number in itertools.count())
        texts: dict[Expr, _Text] = {}
        for node in nodes:
            texts[node] = text = self._node(node, [texts[x] for x in node.args], indices, step)
            is_shared = uses[node] > 1 and node.op not in ("const", "total")
            is_shared &= not text.text.isalnum()  # An index or a size is a name already.
            is_unwieldy = len(text.text) > _LONGEST_OPERAND or node.op in ROW_OPS
            if is_shared or (is_unwieldy and node not in values):
                texts[node] = _Text(next(names))
                yield f"{texts[node].text} = {text.text}"
        for store in stores(step):
            target = self._element(store.view, indices).text
            yield f"{target}: {store.view.dtype} = {texts[store.value].text}"
            yield from self._tally(store)

    def _tally(self, store: Store) -> Iterator[str]:
        if tally := store.tally:
            yield (
                f"tally into {self._view(tally.slots)}, period {self.size(tally.period)}, "
                f"allowance {self.size(tally.allowance)}, from {tally.floor} to {tally.ceiling}"
            )

    def _node(
        self, node: Expr, arguments: Sequence[_Text], indices: Sequence[_Text], step: Step
    ) -> _Text:
        if node.view is not None:
            return self._element(node.view, indices, arguments)
        if node.op == "const":
            return _Text(_constant(node))
        if node.op == "total":
            return _Text(f"total[{node.number}]" if isinstance(step, Recurrence) else "total")
        if node.op in _INFIX:
            (sign, binding), (left, right) = _INFIX[node.op], arguments
            # Floats do not associate, and Python would chain comparisons.
            first, second = left.within(max(binding, 1)), right.within(binding + 1)
            return _Text(f"{first} {sign} {second}", binding)
        function = {"cast": node.dtype, "bitcast": f"bits_as_{node.dtype}"}.get(node.op, node.op)
        return _Text(f"{function}({', '.join(x.text for x in arguments)})")

    def _element(
        self, view: View, indices: Sequence[_Text], gathered: Sequence[_Text] = ()
    ) -> _Text:
        terms = []
        axes = zip((*indices, *gathered), view.shape, view.strides, strict=True)
        for axis, (index, size, stride) in enumerate(axes):
            # An index that is gathered is checked even where it moves nothing, so it is shown.
            if (size != 1 and stride != 0) or axis >= len(indices):
                terms.append(f"{_factor(self.size(stride))}*" * (stride != 1) + index.within(_ATOM))
        if view.offset != 0 or not terms:
            terms.append(self.size(view.offset))
        address = " + ".join(terms)
        if view.buffer is None:
            return _Text(address, _ATOM if address.isalnum() else _SUM)
        return _Text(f"{view.buffer}[{address}]")


def _constant(node: Expr) -> str:
    """A float32 has the fewest digits that tell it from its neighbours."""
    if node.dtype == "float32":
        return repr(float(str(np.float32(node.number))))
    return repr(bool(node.number) if node.dtype == "bool" else node.number)


def _factor(size: str) -> str:
    return size if size.isalnum() else f"({size})"


def _telling(window: Window) -> Iterator[tuple[str, Shape]]:
    """The window's fields that differ from those of a plain one."""
    plain = {"stride": 1, "dilation": 1, "padding": 0, "spread": 1}
    return ((key, x) for key, x in vars(window).items() if set(x) != {plain.get(key)})
