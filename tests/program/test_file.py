import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from small_programs import everything, sample

import octavo
from octavo.engines.loading import create_engine
from octavo.program import file
from octavo.program.builder import ProgramBuilder
from octavo.program.encoding import decode, encode
from octavo.program.expr import Expr
from octavo.program.file import read_program, write_program
from octavo.program.steps import Loop, Product, Store
from octavo.program.verify import verify


@pytest.fixture
def saved(tmp_path):
    write_program(everything(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, structure, version=file.FORMAT_VERSION):
    """Save another structure with a checksum that is right."""
    text, constants = json.dumps(structure), everything().constants
    header = {
        "version": str(version),
        "program": text,
        "checksum": file._checksum(text, constants)[0],
    }
    safetensors.numpy.save_file(constants, path, {f"octavo.{k}": v for k, v in header.items()})


def test_a_saved_model_gives_the_same_bits_where_torch_cannot_be_imported(saved, tmp_path):
    np.savez(tmp_path / "in.npz", *sample())
    script = f"""
import sys; sys.modules["torch"] = None
import numpy as np, octavo
np.savez("out.npz", **octavo.load({saved.name!r})(*np.load("in.npz").values()))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert {step.kind for step in everything().steps} == {
        "loop",
        "product",
        "pool",
        "matmul",
        "attention",
        "recurrence",
    }
    for name, expected in create_engine(everything(), "reference")(*sample()).items():
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[name], expected)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_file_of_version_1_keeps_its_bits(device):
    kept = np.load(Path(__file__).with_name("version_1.npz"))
    engine = octavo.load(Path(__file__).with_name("version_1.safetensors"), device)
    for name, actual in engine(kept["ids"], kept["image"]).items():
        np.testing.assert_array_equal(actual, kept[name], strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_file_of_version_2_with_integer_attention_keeps_its_bits(device):
    kept = np.load(Path(__file__).with_name("version_2.npz"))
    engine = octavo.load(Path(__file__).with_name("version_2.safetensors"), device)
    np.testing.assert_array_equal(engine(kept["ids"], kept["mask"]), kept["output"], strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_file_of_version_3_with_rotations_keeps_its_bits(device):
    kept = np.load(Path(__file__).with_name("version_3.npz"))
    engine = octavo.load(Path(__file__).with_name("version_3.safetensors"), device)
    np.testing.assert_array_equal(engine(kept["x"]), kept["output"], strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_file_of_version_3_with_integer_values_keeps_its_bits(device):
    kept = np.load(Path(__file__).with_name("version_3_attention.npz"))
    engine = octavo.load(Path(__file__).with_name("version_3_attention.safetensors"), device)
    (output,) = engine.run([kept[name] for name in ("q", "k", "v", "mask")])
    np.testing.assert_array_equal(output, kept["output"], strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_file_of_version_4_with_recomputed_samples_keeps_its_bits(device):
    kept = np.load(Path(__file__).with_name("version_4.npz"))
    engine = octavo.load(Path(__file__).with_name("version_4.safetensors"), device)
    assert [engine.stays_in_range([x[None]]) for x in kept["x"]] == [True, False, False]
    np.testing.assert_array_equal(engine(kept["x"]), kept["output"], strict=True)


def test_reading_keeps_the_whole_structure(saved):
    assert encode(read_program(saved)) == json.loads(json.dumps(encode(everything())))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: safetensors.numpy.save({"w": np.ones(3)}), "no Octavo model"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.load(saved)


def test_a_missing_file_a_newer_version_and_an_unknown_device(saved):
    with pytest.raises(octavo.OctavoError, match="no file"):
        octavo.load(saved.with_name("other"))
    with pytest.raises(octavo.OctavoError, match="no device 'tpu'"):
        octavo.load(saved, device="tpu")
    rewrite(saved, {}, file.FORMAT_VERSION + 1)
    with pytest.raises(octavo.OctavoError, match="Upgrade"):
        octavo.load(saved)


def test_a_path_that_is_none_is_refused():
    for call in (octavo.load, lambda path: write_program(everything(), path)):
        with pytest.raises(octavo.OctavoError, match="NoneType"):
            call(None)


def test_a_failed_save_leaves_the_old_file_and_no_other(saved, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(octavo.OctavoError, match="No space"):
        write_program(everything(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("killed", [True, False])
def test_a_save_that_is_killed_or_runs_out_of_room_leaves_the_old_file_whole(saved, killed):
    script = f"""
import resource, signal, octavo.program.file as file
program = file.read_program({str(saved)!r})
program.metadata.clear()
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
file.write_program(program, {str(saved)!r})
"""
    before = saved.read_bytes()
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == -signal.SIGXFSZ if killed else "Cannot write" in done.stderr
    assert saved.read_bytes() == before


def test_no_text_of_a_file_reaches_generated_code():
    program = everything()
    text = json.dumps(encode(replace(program, metadata={})))
    names = r'temporary\.|constant\.|"name": "|"source": "|shape\['
    marked = re.sub(names, lambda found: found[0] + "MARK", text)
    constants = {name.replace(".", ".MARK"): x for name, x in program.constants.items()}
    program = decode(json.loads(marked), constants)
    code = [step.function.make_ir() for step in create_engine(program)._executable.steps]
    assert marked.count("MARK") > 50
    assert all("define" in ir and "MARK" not in ir for ir in code)


def test_the_verifier_refuses_a_read_past_the_end_and_a_sum_that_overflows():
    program = everything()
    index, step = next(
        (i, x)
        for i, x in enumerate(program.steps)
        if isinstance(x, Product) and x.input.dtype == "uint8"
    )

    def with_step(changed):
        return replace(
            program, steps=(*program.steps[:index], changed, *program.steps[index + 1 :])
        )

    with pytest.raises(octavo.OctavoError, match="malformed"):
        verify(with_step(replace(step, input=replace(step.input, offset=1))))
    with pytest.raises(octavo.OctavoError, match="malformed"):
        verify(with_step(replace(step, zero_point=2**24)))


def test_the_verifier_refuses_a_constant_that_float32_cannot_hold():
    builder = ProgramBuilder([])
    view = builder.temporary("float32", (1,))
    builder.steps.append(Loop("", (1,), (Store(view, Expr("const", "float32", number=1e300)),)))
    with pytest.raises(octavo.OctavoError, match="'const' node"):
        verify(builder.finish([view]))
