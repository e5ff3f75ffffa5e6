"""Octavo as users get it: installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import octavo

pytestmark = pytest.mark.xdist_group("installing")

ROOT = Path(__file__).parents[2]
MODEL = "import torch\ntorch.manual_seed(0)\nmodel = torch.nn.Linear(16, 4)\n"
FOR_SERVING = ["llvmlite", "numpy", "safetensors"]  # As docs/installing.md says.


def run(*command, cwd, **variables):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(folder, *requirements, beside_torch):
    """The `bin` of a new environment, which may see this one's packages but not its Octavo."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-compile"
    run(*pip, *requirements, cwd=folder)
    if beside_torch:
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import octavo; print(octavo.__file__)", cwd=folder).startswith(
        str(folder)
    )
    return python.parent


def quantized_by(programs, folder):
    (folder / "mine.py").write_text(MODEL)
    np.savez(folder / "rows.npz", rows := np.random.default_rng(0).normal(size=(40, 16)))
    options = "--calibration", "rows.npz", "-o", "model.safetensors"
    assert "int8" in run(programs / "octavo", "quantize", "mine:model", *options, cwd=folder)
    return folder / "model.safetensors", rows.astype(np.float32)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", clone / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *command, cwd=clone)
    return clone


@pytest.fixture(scope="module")
def wheel(clone):
    """`build` makes the sdist, and the wheel from that."""
    run(sys.executable, "-m", "build", cwd=clone)
    assert len(list(clone.glob("dist/*.tar.gz"))) == 1
    return next(clone.glob("dist/*-py3-none-any.whl"))


def test_the_wheel_holds_every_file(clone, wheel):
    source = clone / "src"
    files = {x.relative_to(source).as_posix() for x in source.glob("octavo/**/*") if x.is_file()}
    assert files == {x for x in zipfile.ZipFile(wheel).namelist() if x.startswith("octavo/")}


def test_from_a_git_url(clone, tmp_path):
    programs = installed(tmp_path, f"git+{clone.as_uri()}", beside_torch=True)
    path, rows = quantized_by(programs, tmp_path)
    assert octavo.load(path)(rows).shape == (40, 4)


def test_from_the_wheel_with_no_c_compiler_and_for_serving_alone(wheel, tmp_path):
    programs = installed(tmp_path, wheel, beside_torch=True)
    path, rows = quantized_by(programs, tmp_path)
    example = ROOT / "examples" / "torch_compile.py"
    assert "100% int8" in run(programs / "python", example, cwd=tmp_path, PATH=str(programs))

    (server := tmp_path / "server").mkdir()
    programs = installed(server, wheel, *FOR_SERVING, beside_torch=False)
    run(programs / "python", ROOT / "examples" / "serve.py", path, "../rows.npz", "out", cwd=server)
    np.testing.assert_array_equal(np.load(server / "out.npz")["output"], octavo.load(path)(rows))
