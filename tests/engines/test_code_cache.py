"""The cache of object code, and the sharing of kernels between equal steps."""

import os
import subprocess
import sys

import numpy as np
import pytest
from engine_checks import FASTEST, run_everywhere
from small_programs import linear_program

from octavo import OctavoError
from octavo.engines.cpu import code_cache, codegen, compiler, executable
from octavo.engines.cpu.isa import ISAS
from octavo.engines.loading import create_engine
from octavo.program.builder import ProgramBuilder
from octavo.program.expr import gather, load
from octavo.program.file import write_program
from octavo.program.interface import Input
from octavo.program.steps import Loop, Store


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path))
    return code_cache.cache_folder()


def test_damage_and_folders_that_others_can_write_are_misses(folder, monkeypatch):
    code_cache.keep("key", b"code")
    assert code_cache.fetch("key") == b"code"
    assert folder.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert code_cache.fetch("key") is None
    folder.chmod(0o777)
    assert code_cache.fetch("key") is None
    folder.chmod(0o700)
    (folder / "key").rename(folder / "other")
    assert code_cache.fetch("other") is None
    code_cache.keep("key", b"code")
    (folder / "key").write_bytes((folder / "key").read_bytes()[:-1])
    assert code_cache.fetch("key") is None


def test_a_cache_that_cannot_be_written_is_passed_over(folder, monkeypatch):
    def read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    code_cache.keep("old", b"code")
    monkeypatch.setattr(os, "replace", read_only)
    code_cache.keep("new", b"code")
    assert (code_cache.fetch("old"), os.listdir(folder)) == (b"code", ["old"])
    monkeypatch.setenv("OCTAVO_CACHE_DIR", os.devnull)
    assert create_engine(linear_program(123, 5))(np.zeros((1, 5), np.uint8)).shape == (1, 123)


def test_processes_fill_one_cache_at_once_and_mend_it(folder, tmp_path):
    def run_two():
        children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
        assert [child.communicate()[0] for child in children] == [expected] * 2
        assert all(code_cache.fetch(entry.name) for entry in folder.iterdir())

    write_program(linear_program(3, 5), path := tmp_path / "model")
    script = f"import numpy, octavo; print(octavo.load({str(path)!r})(numpy.ones((1, 5), 'u1')))"
    command = [sys.executable, "-c", script]
    expected = f"{create_engine(linear_program(3, 5), 'reference')(np.ones((1, 5), 'u1'))}\n"
    run_two()
    entries = [*folder.iterdir()]
    assert len(entries) > 2
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-40] + bytes(40))
    run_two()


def test_the_key_follows_the_code_the_target_and_the_generator(monkeypatch):
    def key(isa="portable", ir="a", recipe=None):
        return compiler.Function("f", ISAS[isa], lambda: ir, recipe).key

    keys = [key(), key(ir="b"), key("avx2"), key("avxvnni"), key(recipe=1), key(recipe=2)]
    assert key(ir="b", recipe=1) == key(recipe=1)
    assert str(codegen.llvm.llvm_version_info) in codegen.describe(ISAS["portable"])
    monkeypatch.setattr(compiler, "_GENERATOR_VERSION", "another")
    assert len({*keys, key(), key(recipe=1)}) == 8


def test_a_full_cache_loses_its_oldest_entries_and_no_other_file(folder, monkeypatch):
    monkeypatch.setattr(code_cache, "MOST_ENTRIES", 6)
    folder.mkdir(mode=0o700)
    for age, name in enumerate(["notes", *(str(number) * 64 for number in range(8))]):
        (folder / name).touch()
        os.utime(folder / name, (age, age))
    code_cache.keep("f" * 64, b"code")
    assert sorted(name[0] for name in os.listdir(folder)) == ["6", "7", "f", "n"]


def test_steps_share_a_kernel_only_if_nothing_but_their_buffers_differ(monkeypatch):
    builder = ProgramBuilder([Input(name, "int64", (3,)) for name in "ab"])
    a, b = map(load, builder.inputs)
    table = builder.constant(np.float32([1, -2, 3])).expand((3, 3))
    values = [a * a, b * b, load(builder.inputs[0]) * b, load(builder.inputs[0]) * a]
    values += [gather(table, [a]) * 0.0, gather(table, [a]) * -0.0, gather(table, [b], "B") * 0.0]
    outputs = [builder.temporary(value.dtype, (3,)) for value in values]
    builder.steps += [Loop("", (3,), (Store(*x),)) for x in zip(outputs, values, strict=True)]
    program = builder.finish(outputs)
    run_everywhere(program, [np.int64([0, 1, 2]), np.int64([2, 2, 1])], isas=FASTEST)

    generated, generate = [], executable.generate
    monkeypatch.setattr(executable, "generate", lambda *x: generated.append(x[2]) or generate(*x))
    with pytest.raises(OctavoError, match="out of range in B"):
        create_engine(program)(np.int64([0, 1, 2]), np.int64([0, 1, 3]))
    assert generated == [0, 2, 3, 4, 5]
