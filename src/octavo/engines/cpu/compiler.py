"""From LLVM IR to the address of a function, through a cache of object code on disk."""

import contextlib
import hashlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from octavo.engines.cpu import code_cache, codegen
from octavo.engines.cpu.isa import Isa
from octavo.engines.resources import usable_cores

_MOST_COMPILERS = 8
_MOST_UNUSED = 256  # Functions that stay linked with no engine, in case one wants them again.
_LINKS_PER_LINKER = 256

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _generator_version() -> str:
    """A digest of the generators' source, or "" if only their bytecode is installed."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else ""


_GENERATOR_VERSION = _generator_version()  # Now, since an upgrade may replace the files later.


class Function:
    """The function `name`, which `make_ir()` defines.

    If the IR follows from `recipe` and from this package's source alone, give that: then it is
    not even built when the cache has the code.
    """

    def __init__(
        self, name: str, isa: Isa, make_ir: Callable[[], str], recipe: object = None
    ) -> None:
        self.name, self.isa, self.make_ir = name, isa, make_ir
        by_recipe = recipe is not None and _GENERATOR_VERSION
        content = re.sub(r" at 0x\w+", "", repr(recipe)) if by_recipe else make_ir()
        text = f"{_GENERATOR_VERSION} {codegen.describe(isa)} {name} {content}"
        self.key = hashlib.sha256(text.encode()).hexdigest()


@dataclass(eq=False)
class Code:
    """A linked function. It may be freed once this object is gone."""

    address: int


class _Linker:
    """ORC keeps some memory for each library that it ever linked, so linkers are replaced."""

    def __init__(self) -> None:
        codegen.initialize()
        self.jit, self.links = llvm.create_lljit_compiler(use_jit_link=True), 0
        self.jit._owned = True  # So it is not freed at exit, when a worker may still spin.

    def link(self, image: bytes, name: str) -> llvm.ResourceTracker:
        self.links += 1  # It never takes a name twice.
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        library = builder.export_symbol(name).link(self.jit, str(self.links))
        library._owned = True
        return library


_linkers: list[_Linker] = []
_libraries: dict[str, tuple[llvm.ResourceTracker, _Linker]] = {}
_in_use: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_permanent: set[Code] = set()


def link(functions: Iterable[Function]) -> dict[str, Code]:
    """The code of each function, by its key. Equal functions share it, across engines too."""
    wanted = {function.key: function for function in functions}
    with _lock:
        cached = {key: code_cache.fetch(key) for key in wanted if key not in _libraries}
        objects = {key: image for key, image in cached.items() if image}
        objects |= _compile([wanted[key] for key in cached if key not in objects])
        for key, image in objects.items():
            if not _linkers or _linkers[-1].links >= _LINKS_PER_LINKER:
                _linkers.append(_Linker())
            _libraries[key] = _linkers[-1].link(image, wanted[key].name), _linkers[-1]
        codes = {
            key: _in_use.setdefault(key, Code(_libraries[key][0][function.name]))
            for key, function in wanted.items()
        }
        if objects:
            _free_unused()
    return codes


def permanent_address(function: Function) -> int:
    """The address of code that stays for the life of the process."""
    code = link([function])[function.key]
    _permanent.add(code)
    return code.address


def function_address(ir: str, name: str, isa: Isa) -> int:
    return permanent_address(Function(name, isa, lambda: ir))


def assembly(ir: str, isa: Isa) -> str:
    """What `ir` compiles to. The host need not be able to run it."""
    with _lock:
        return codegen.assembly(ir, isa)


def _compile(functions: list[Function]) -> dict[str, bytes]:
    """On several cores, the longest first."""
    waiting = sorted(((x.make_ir(), x) for x in functions), key=lambda pair: len(pair[0]))
    objects: dict[str, bytes] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                ir, function = waiting.pop()
                objects[function.key] = codegen.object_code(ir, function.isa)
                code_cache.keep(function.key, objects[function.key])

    helpers: list[threading.Thread] = []
    try:
        with contextlib.suppress(RuntimeError):  # No more threads are allowed.
            for _ in range(len(waiting) and min(len(waiting), usable_cores(), _MOST_COMPILERS) - 1):
                helper = threading.Thread(target=work, name="octavo-compiler")
                helper.start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    # What failed on a helper fails again here, where the caller sees it.
    return {x.key: objects.get(x.key) or codegen.object_code(x.make_ir(), x.isa) for x in functions}


def _free_unused() -> None:
    """No thread is in such code: a call holds its engine, and outlasts its workers' tasks."""
    for key in [key for key in _libraries if key not in _in_use][:-_MOST_UNUSED]:
        _close(_libraries.pop(key)[0])
    for linker in {*_linkers} - {linker for _, linker in _libraries.values()}:
        _linkers.remove(linker)
        _close(linker.jit)


def _close(resource: llvm.ResourceTracker | llvm.LLJIT) -> None:
    resource._owned = False
    resource.close()
