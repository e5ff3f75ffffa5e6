import dataclasses
import importlib
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

import octavo
from benchmarks.scoring import sqnr_db
from octavo.program.file import read_program, write_program

DENSE = "quantize my_models:dense --calibration rows.npz"


def float_model(name):
    return getattr(importlib.import_module("my_models"), name)().requires_grad_(False)


def assert_saved_model_matches(model, x):
    assert sqnr_db([model(x).numpy()], [octavo.load("out.safetensors")(x.numpy())]) > 25


def rows():
    return torch.randn(5, 16, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ["my_models:dense", "./my_models.py:dense"])
def test_a_function_is_quantized_and_inspected(run, name):
    made = run(f"quantize {name} --calibration rows.npz --samples 32 -o out.safetensors")
    assert made.status == 0
    assert_saved_model_matches(float_model("dense"), rows())
    assert run("inspect out.safetensors").out == made.out
    for fact in (Path(name).name, "32 rows", "input: float32 [any, 16]", "int8"):
        assert fact in made.out


@pytest.mark.parametrize("sizes", [None, [{0: torch.export.Dim.DYNAMIC}]])
def test_an_exported_program_is_quantized(run, sizes):
    model = float_model("dense")
    torch.export.save(torch.export.export(model, (rows(),), dynamic_shapes=sizes), "dense.pt2")
    assert run("quantize dense.pt2 --calibration rows.npz -o out.safetensors").status == 0
    assert_saved_model_matches(model, rows()[: 3 if sizes else 5])


def test_images_for_a_plain_model_are_prepared_as_for_imagenet(run, photos):
    made = run("quantize my_models:convolutional --calibration photos --image-size 32 -o out")
    assert made.status == 0
    assert "10 RGB images, scaled and cropped to 32x32, with ImageNet's mean" in made.out
    assert octavo.load("out")(np.zeros((1, 3, 20, 24), np.float32)).shape == (1, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my_models:missing", "has no attribute 'missing'"),
        ("no_such_module:dense", "No module named 'no_such_module'"),
        ("gone.py:dense", "There is no file gone.py"),
        ("my_models:failing", "my_models.py, line"),
        ("my_models:weights", "Make it return a torch.nn.Module"),
        ("my_models.py", "cannot build a model from the file"),
        ("gone.pt2", "There is no file or folder gone.pt2"),
        ("./gone", "There is no file or folder"),
        ("cut.pt2", "not a whole zip archive"),
        (".", "has no config.json"),
        ("my_models:convolutional", "shape (8, 16)"),
        ("my_models:dense --image-size 32", "--image-size is for"),
        ("my_models:dense --calibration my_models.py", "Name one with --processor"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(refusal, arguments, message):
    Path("cut.pt2").write_bytes(b"PK")
    assert message in refusal(f"quantize --calibration rows.npz -o out {arguments}")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--calibration gone.txt -o out", "Cannot read gone.txt"),
        ("--calibration rows.npz -o gone/out", "Cannot write gone/out"),
        ("--calibration rows.npz -o .", "is not a file"),
        ("--calibration rows.npz -o rows.npz", "will not be overwritten"),
        ("--calibration rows.npz -o link", "will not be overwritten"),
        ("--calibration rows.npz -o my_models.py", "will not be overwritten"),
    ],
)
def test_a_bad_path_is_refused_before_the_model_is_loaded(refusal, arguments, message):
    Path("link").symlink_to("rows.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refusal(f"quantize my_models:failing {arguments}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_earlier_octavo_file_is_replaced(run):
    for count in (16, 24):
        assert run(f"{DENSE} --samples {count} -o out").status == 0
    assert read_program("out").metadata["calibration"].startswith("24 rows")


def test_inspect_prints_stored_text_as_text(run):
    run(f"{DENSE} -o out")
    metadata = {"source": "[bold]:smile:[/red]", "labels": ["\x1b[2J", *"abcdefghij"]}
    write_program(dataclasses.replace(read_program("out"), metadata=metadata), "out")
    out = run("inspect out").out
    assert "[bold]:smile:[/red]" in out
    assert r"\x1b[2J; a; b; c; ... (11 in all)" in out


def test_inspect_shows_the_layers_on_request(run):
    short = run(f"{DENSE} -o out").out
    assert "It can be saved as one file" in short
    assert "precision" not in short
    assert "precision" in run("inspect out --details").out


def test_inspect_lists_the_steps(run):
    run(f"{DENSE} -o out")
    listed = run("inspect out --steps").out
    assert listed == f"{read_program('out')}\n"
    assert "step 1: product" in listed


def test_inspect_refuses_other_files(refusal):
    assert "not an Octavo model" in refusal("inspect rows.npz")
    assert "There is no file at gone" in refusal("inspect gone")


def test_inspect_and_help_need_no_torch(run):
    run(f"{DENSE} -o out")
    script = "import sys; sys.modules['torch'] = None; from octavo.cli.main import main; main()"
    for command, text in [("inspect out", "my_models:dense"), ("quantize --help", "--calibration")]:
        arguments = [sys.executable, "-c", script, *command.split()]
        assert text in subprocess.check_output(arguments, text=True)


def test_a_processor_for_ready_inputs_is_refused(refusal):
    command = "quantize my_models:dense --calibration rows.npz -o m.safetensors --processor bert"
    assert "leave out --processor" in refusal(command)


def test_version(run):
    assert run("--version")[:2] == (0, f"octavo {version('octavo')}\n")
