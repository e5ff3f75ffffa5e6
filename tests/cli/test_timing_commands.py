"""`octavo profile`, `octavo bench` and `octavo devices`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from profiled import LEVELS, PEAKS, converted, named, use_fixed_machine
from torch import nn

QUICK = "--seconds 0.01"


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Parameter(torch.randn(40, 16))
        self.head = nn.Linear(16, 8)

    def forward(self, ids, mask):
        return self.head((self.words(ids) + self.places[: ids.shape[1]]) * mask[..., None])


@pytest.fixture(scope="module")
def models():
    ids = torch.randint(50, (2, 9))
    return {
        "text": converted(Text(), ids, torch.ones_like(ids)),
        "image": converted(named(conv=nn.Conv2d(3, 8, 3)), torch.randn(2, 3, 9, 9)),
    }


@pytest.fixture(autouse=True)
def saved(models, run, monkeypatch):
    use_fixed_machine(monkeypatch)
    for name, fast in models.items():
        fast.save(f"{name}.safetensors")


def profiled(run, options):
    status, _, err = run(f"profile {options} {QUICK} -o out.json")
    assert status == 0, err
    return json.loads(Path("out.json").read_text())


def test_profile_prints_and_writes_every_view(run):
    views = "-o a.html -o a.csv -o a.json -o a.trace.json --assembly a.s"
    status, out, err = run(f"profile image.safetensors --threads 1 {QUICK} {views}")
    assert status == 0
    assert "input [1, 3, 224, 224] on 1 thread" in out
    assert ["conv", str(222 * 222), "8", "27"] in [line.split()[:4] for line in out.splitlines()]
    assert "made-up inputs" in err
    assert all("conv" in Path(name).read_text() for name in views.split()[1::2])


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ("", "ids [1, 32], mask [1, 32]"),  # The usual length of 128 is too long for it.
        ("--shape 3,7", "ids [3, 7], mask [3, 7]"),
        ("--shape mask=3x7", "ids [3, 7], mask [3, 7]"),
    ],
)
def test_made_up_inputs_fit_the_model(run, options, inputs):
    assert profiled(run, f"text.safetensors {options}")["inputs"] == inputs


def test_inputs_as_people_save_them(run):
    ids = np.ones((2, 5), np.int32)
    np.savez("named.npz", labels=np.zeros(7), Mask=ids > 0, IDS=ids)
    np.savez_compressed("unnamed.npz", ids, ids.astype(float))
    np.save("doubles.npy", np.zeros((1, 3, 8, 8)))
    for file in ("named.npz", "unnamed.npz"):
        assert (
            profiled(run, f"text.safetensors --input {file}")["inputs"] == "ids [2, 5], mask [2, 5]"
        )
    assert profiled(run, "image.safetensors --input doubles.npy")["layers"][0]["m"] == 36


def test_bench_gives_a_models_percentiles_and_throughput(run):
    command = f"bench text.safetensors --shape 4,6 --threads 1 --threads 3 {QUICK}"
    data = json.loads(run(f"{command} --json").out)
    assert [result["threads"] for result in data["results"]] == [1, 3]
    for result in data["results"]:
        assert [*result["percentiles"]] == ["p50", "p90", "p99", "max"]
        assert 0 < result["percentiles"]["p50"] <= result["percentiles"]["p99"]
        assert result["samples_per_second"] == pytest.approx(4 * result["calls_per_second"])
    assert all(text in run(command).out for text in ("ids [4, 6]", "p99 ms", "samples/s"))


def test_bench_fc_takes_the_users_shapes(run):
    status, out, _ = run("bench fc --shape 3,20,50 --threads 1 --seconds 0.001")
    assert status == 0
    assert all(text in out for text in ("1 thread, warm", "1 thread, flushed", "Octavo", "float"))
    assert [line.split()[:3] for line in out.splitlines()].count(["3", "20", "50"]) == 2


def test_devices_says_what_will_be_used_and_why(run, refusal, monkeypatch):
    monkeypatch.setattr("octavo.cli.devices.measure_limits", lambda *_: (PEAKS, LEVELS))
    monkeypatch.setenv("OCTAVO_ISA", "portable")
    monkeypatch.setenv("OCTAVO_THREADS", "3")
    out = run("devices").out
    assert "portable (set by OCTAVO_ISA)" in out
    assert "3 (set by OCTAVO_THREADS)" in out
    assert out.splitlines()[-1].split() == ["3", "300", "150", "100", "80.0", "40.0", "20.0"]
    monkeypatch.setenv("OCTAVO_ISA", "mmx")
    assert "no such instruction set" in refusal("devices")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("profile absent.safetensors", "There is no file"),
        ("profile text.safetensors -o text.safetensors", "End it with .html"),
        ("profile text.safetensors --assembly text.safetensors", "End it with .s"),
        ("profile text.safetensors -o link.json", "is an input of this command"),
        ("profile text.safetensors -o absent/a.html", "Cannot write"),
        ("profile text.safetensors --shape 1,99", "--shape"),
        ("profile text.safetensors --shape 5", "must have 2 dimensions"),
        ("profile text.safetensors --shape 1,-2", "is not a shape"),
        ("profile text.safetensors --shape tokens=1,2", "Use one of ids, mask"),
        ("profile image.safetensors --shape 9999,3,999,999", "too large"),
        ("profile text.safetensors --input absent.npz", "Cannot read absent.npz"),
        ("profile text.safetensors --input my_models.py", "not a NumPy file"),
        ("profile text.safetensors --input rows.npz", "the model takes ids, mask"),
        ("profile text.safetensors --input halves.npz", "ids is float64"),
        ("profile text.safetensors --input rows.npz --shape 1,2", "Give one of them"),
        ("profile text.safetensors --threads 0", "threads is 0"),
        ("bench text.safetensors --seconds nan", "--seconds is nan"),
        ("bench absent.safetensors", "There is no file"),
        ("bench fc --shape 8,128", "Give M,N,K"),
        ("bench fc --shape 1,999999,999999", "Use a smaller shape"),
        ("bench fc --input rows.npz", "--shape M,N,K"),
    ],
)
def test_refusals(refusal, command, message):
    np.savez("halves.npz", ids=np.full((1, 2), 0.5), mask=np.ones((1, 2)))
    Path("link.json").symlink_to("text.safetensors")
    before = Path("text.safetensors").read_bytes()
    assert message in refusal(command)
    assert Path("text.safetensors").read_bytes() == before


def test_a_second_shape_for_one_input_is_refused(refusal):
    assert "two shapes" in refusal("bench text.safetensors --shape 1,4 --shape ids=2,8")


def test_profile_replaces_only_what_it_wrote(run, refusal):
    for _ in range(2):
        assert run(f"profile text.safetensors {QUICK} --assembly again.s").status == 0
    for option, name in (("--assembly", "mine.s"), ("-o", "config.json")):
        Path(name).write_text("# Mine\n")
        assert "will not be overwritten" in refusal(f"profile absent {option} {name}")
        assert Path(name).read_text() == "# Mine\n"
