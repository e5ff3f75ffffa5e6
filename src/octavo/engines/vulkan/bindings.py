"""Completes a kernel into a shader: its bindings, the functions that reach them, the library."""

import functools
import re
from collections.abc import Sequence
from importlib import resources
from typing import Literal, NamedTuple

from octavo.engines.vulkan.shader import Kernel

TEXTURE_WIDTH = 2048  # In quads.

Kind = Literal["parameters", "read", "write", "texture"]


class Form(NamedTuple):
    """A buffer is read from a copy in a texture, or else bound as `pages` of `page_bytes` each."""

    is_texture: bool = False
    pages: int = 1
    page_bytes: int = 0


class Source(NamedTuple):
    text: str
    bindings: tuple[Kind, ...]


_SIGNATURES = {
    "quad": "(at: i32) -> vec4<i32>",
    "word": "(at: i32) -> i32",
    "set_quad": "(at: i32, value: vec4<i32>)",
    "set_word": "(at: i32, value: i32)",
    "set_bits": "(at: i32, mask: i32, value: i32)",
    "raise_word": "(at: i32, value: i32)",
    "add_word": "(at: i32, value: i32) -> i32",
    "swap_word": "(at: i32, old: i32, value: i32) -> bool",
}
# For each type of cell, what it does by itself. A buffer gets the first that can serve it.
_CELLS = {
    "vec4<i32>": {"quad": "return CELL;", "set_quad": "CELL = value;"},
    "i32": {"word": "return CELL;", "set_word": "CELL = value;"},
    "atomic<i32>": {
        "word": "return atomicLoad(&CELL);",
        "set_word": "atomicStore(&CELL, value);",
        "set_bits": "atomicAnd(&CELL, ~mask); atomicOr(&CELL, value);",
        "raise_word": "atomicMax(&CELL, value);",
        "add_word": "return atomicAdd(&CELL, value);",
        "swap_word": "return atomicCompareExchangeWeak(&CELL, old, value).exchanged;",
    },
}
_BY_WORDS = {
    "quad": f"return vec4({', '.join(f'word#(4 * at + {i})' for i in range(4))});",
    "set_quad": " ".join(f"set_word#(4 * at + {i}, value[{i}]);" for i in range(4)),
}
_BY_TEXELS = {
    "quad": f"return textureLoad(buffer#, vec2(at & {TEXTURE_WIDTH - 1}, "
    f"at >> {TEXTURE_WIDTH.bit_length() - 1}u), 0);",
    "word": "return pick(quad#(at >> 2u), at & 3);",
}


def is_written(accesses: set[str]) -> bool:
    return not accesses <= {"quad", "word"}


def assemble(k: Kernel, forms: Sequence[Form], is_software: bool) -> Source:
    """Bindings are the parameters, the fault's cell if there are checks, then each buffer's."""
    # Lavapipe would compile again at each dispatch, to build in the parameters that it recognizes.
    one = " * i32(grid.z)" * is_software
    guard = k.parameter(k.groups, "groups")
    rows = -(-len(k.parameters) // 4)
    bindings: list[tuple[Kind, str]] = [
        ("parameters", f"var<uniform> parameters: array<vec4<i32>, {rows}>;")
    ]
    if k.has_checks:
        bindings.append(("write", "var<storage, read_write> first_fault: atomic<u32>;"))
    functions = []
    for number, (accesses, form) in enumerate(zip(k.accesses.values(), forms, strict=True)):
        declarations, bodies = _texture() if form.is_texture else _buffer(accesses, form)
        bindings += [(kind, text.replace("#", str(number))) for kind, text in declarations]
        functions += [
            f"fn {access}#{_SIGNATURES[access]} {{ {body} }}".replace("#", str(number))
            for access, body in bodies.items()
        ]
    lines = [
        *(f"@group(0) @binding({i}) {text}" for i, (_, text) in enumerate(bindings)),
        *(f"var<workgroup> {name}: {array};" for name, array in k.shared.items()),
        *functions,
        f"@compute @workgroup_size({k.threads})",
        "fn main(@builtin(workgroup_id) place: vec3<u32>,",
        "        @builtin(num_workgroups) grid: vec3<u32>,",
        "        @builtin(local_invocation_index) local: u32) {",
        *(f"  let p{i} = parameters[{i // 4}][{i % 4}]{one};" for i in range(len(k.parameters))),
        "  let group = i32(place.y * grid.x + place.x);",
        "  let thread = i32(local);",
        f"  if (group >= {guard}) {{ return; }}",
        "  var fault = 0u;",
        *k.lines,
        *["  if (fault != 0u) { atomicMax(&first_fault, fault); }"] * k.has_checks,
        "}",
    ]
    return Source(_with_library("\n".join(lines)), tuple(kind for kind, _ in bindings))


def _texture() -> tuple[list[tuple[Kind, str]], dict[str, str]]:
    return [("texture", "var buffer#: texture_2d<i32>;")], _BY_TEXELS


def _buffer(accesses: set[str], form: Form) -> tuple[list[tuple[Kind, str]], dict[str, str]]:
    cell = next(x for x, own in _CELLS.items() if accesses <= {*own, *_BY_WORDS})
    kind: Kind = "write" if is_written(accesses) else "read"
    mode = "read_write" if kind == "write" else "read"
    declarations = [
        (kind, f"var<storage, {mode}> buffer#_{page}: array<{cell}>;") for page in range(form.pages)
    ]
    cells = form.page_bytes // (16 if cell == "vec4<i32>" else 4)
    bodies = {name: _paged(body, form.pages, cells) for name, body in _CELLS[cell].items()}
    needed = accesses | {access.replace("quad", "word") for access in accesses}
    return declarations, {name: x for name, x in (_BY_WORDS | bodies).items() if name in needed}


def _paged(body: str, pages: int, cells: int) -> str:
    if pages == 1:
        return body.replace("CELL", "buffer#_0[at]")
    cases = (
        f"{'default' if page == 0 else f'case {page}'}: "
        f"{{ {body.replace('CELL', f'buffer#_{page}[at & {cells - 1}]')} }}"
        for page in range(pages)
    )
    return f"switch (at >> {cells.bit_length() - 1}u) {{ {' '.join(cases)} }}"


def _with_library(text: str) -> str:
    """Puts in front the library's definitions that `text` needs."""
    library, unread = _library(), [text]
    needed: set[str] = set()
    while unread:
        for name in (library.keys() & re.findall(r"\w+", unread.pop())) - needed:
            needed.add(name)
            unread.append(library[name])
    return "\n".join([*(x for name, x in library.items() if name in needed), text])


@functools.cache
def _library() -> dict[str, str]:
    folder = resources.files(__package__)
    text = "".join((folder / name).read_text() for name in ("primitives.wgsl", "exact.wgsl"))
    definitions = re.split(r"\n(?=fn |const |struct )", re.sub(r"(?m)^ *//.*\n", "", text))
    return {re.findall(r"\w+", x)[1]: x.strip() for x in definitions if x.strip()}
