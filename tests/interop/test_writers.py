"""Every writer of users' files, held to the same rules."""

import os
import stat
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from profiled import converted, use_fixed_machine
from safetensors.torch import save
from torch import nn
from torch.onnx._internal.exporter import _onnx_program

import octavo

pytestmark = pytest.mark.xdist_group("writers")

NAMES = ["m.safetensors", "m.onnx", "p.html", "p.csv", "p.json", "p.trace.json"]
X = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def fast():
    torch.manual_seed(0)
    return converted(nn.Linear(64, 64), X)


@pytest.fixture(scope="module")
def write(fast):
    with pytest.MonkeyPatch.context() as patch:
        use_fixed_machine(patch)
        profile = octavo.profile(fast, X)
    writers = {".safetensors": fast.save, ".onnx": partial(octavo.export_onnx, fast)}
    return lambda path: writers.get(path.suffix, profile.save)(path)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_of_its_own_is_replaced_whole_or_not_at_all(write, name, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (real := tmp_path / "real").touch()
    (path := tmp_path / name).symlink_to(real)
    write(path)
    real.chmod(0o640)
    os.utime(real, (0, 0))
    write(path)
    assert (stat.S_IMODE(real.stat().st_mode), path.is_symlink()) == (0o640, True)
    assert (before := real.stat()).st_mtime > 0
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(octavo.OctavoError, match="No space"):
        write(path)
    assert (real.stat().st_ino, real.stat().st_mtime) == (before.st_ino, before.st_mtime)
    assert {*os.listdir(tmp_path)} == {"real", name}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", save({"weight": X}, {"format": "pt"})),
        ("checkpoint.onnx", save({"weight": X})),
        ("config.json", b'{\n "architectures": []\n}'),
        ("reviews.csv", b'"name","text"\n'),
        ("index.html", b"<!doctype html>\n<title>Home</title>"),
        ("other.trace.json", b'{"traceEvents": []}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_other_file_is_replaced(write, name, content, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(octavo.OctavoError, match=f"{name} exists .* will not be overwritten"):
        write(path)
    assert (os.listdir(tmp_path), path.read_bytes()) == ([name], content)


def test_a_model_is_replaced_only_by_a_model_even_if_it_is_cut_short(fast, write, tmp_path):
    for name in ("m.json", "m.onnx"):
        fast.save(path := tmp_path / name)
        with pytest.raises(octavo.OctavoError, match="will not be overwritten"):
            write(path)
    os.truncate(path, 100)
    fast.save(path)
    np.testing.assert_array_equal(octavo.load(path)(X), fast(X))


def test_a_float_export_stays_and_one_by_an_earlier_octavo_is_replaced(write, tmp_path):
    torch.onnx.export(nn.Linear(64, 64).eval(), (X,), path := tmp_path / "m.onnx", verbose=False)
    with pytest.raises(octavo.OctavoError, match="not an ONNX export by Octavo"):
        write(path)
    write(path := tmp_path / "earlier.onnx")
    (model := onnx.load(path)).producer_name = "pytorch"
    onnx.save(model, path)
    write(path)
    assert onnx.load(path).producer_name == "octavo"


def test_large_weights_get_a_new_file_and_the_old_one_goes(fast, write, tmp_path, monkeypatch):
    monkeypatch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 0)
    write(path := tmp_path / "m.onnx")
    (old,) = tmp_path.glob("m.onnx.*.data")
    path.chmod(0o600)
    write(path)
    (new,) = set(tmp_path.iterdir()) - {path}
    assert (new != old, stat.S_IMODE(new.stat().st_mode)) == (True, 0o600)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"input": X.numpy()})
    np.testing.assert_allclose(actual, fast(X), atol=0.05)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root may give a file away.")
def test_the_owners_are_kept(fast, tmp_path):
    fast.save(path := tmp_path / "model")
    os.chown(path, 12, 34)
    fast.save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)


def test_names_that_are_odd_or_no_file(fast, tmp_path):
    fast.save(longest := tmp_path / ("é" * 127))
    for path in (tmp_path, f"{tmp_path}/new/", tmp_path / ("x" * 300), f"{tmp_path}/a\0", 7):
        with pytest.raises(octavo.OctavoError):
            fast.save(path)
    assert list(tmp_path.iterdir()) == [longest]
