import sys
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.tasks import synthetic_image
from octavo.cli.main import main

MODELS = """
import torch
from torch import nn

def dense():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def weights():
    return dense().state_dict()

def failing():
    raise KeyError("no checkpoint")
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `octavo` in a folder that holds my_models.py and rows.npz."""
    (tmp_path / "my_models.py").write_text(MODELS)
    np.savez(tmp_path / "rows.npz", np.random.default_rng(0).normal(size=(40, 16)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.syspath_prepend(tmp_path)

    def run(command):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        return Outcome(stop.value.code, *capsys.readouterr())

    yield run
    sys.modules.pop("my_models", None)


@pytest.fixture
def refusal(run):
    """The one message that a command fails with."""

    def refusal(command):
        status, out, err = run(command)
        assert (status, out) == (1, "")
        assert err.splitlines()[-1].startswith("Error: ")
        assert "Traceback" not in err
        return err.splitlines()[-1]

    return refusal


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(10):
        synthetic_image(seed, 40 + seed).save(tmp_path / "photos" / f"{seed}.JPG")
