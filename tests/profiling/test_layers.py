"""What a profile says of each layer."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from profiled import PEAKS, by_name, converted, named
from small_models import Model
from torch import nn

import octavo


@pytest.fixture(scope="module")
def dense():
    def body(self, x):
        normed = self.norm(self.down(nn.functional.gelu(self.up(x))))
        return normed, -normed

    model = Model(body, up=nn.Linear(64, 512), down=nn.Linear(512, 32), norm=nn.LayerNorm(32))
    return converted(model, torch.randn(4, 64))


def test_a_linear_has_its_shape_work_and_phases(dense):
    profile = octavo.profile(dense, torch.randn(48, 64))
    assert [layer.name for layer in profile.layers] == ["up", "down", "norm", ""]
    up, down, norm, _ = profile.layers
    assert (up.m, up.n, up.k, up.op, up.precision) == (48, 512, 64, "Linear", "int8")
    assert (down.m, down.n, down.k) == (48, 32, 512)
    assert up.gops == pytest.approx(2 * 48 * 512 * 64 / up.seconds / 1e9)
    assert up.kernel.startswith("gemm_")
    assert all(up.phases[phase] > 0 for phase in ("choose", "pack", "gemm", "epilogue"))
    assert min(up.packing_seconds, up.float_seconds, profile.seconds) > 0
    assert (norm.m, norm.float_seconds, norm.precision, norm.phases["gemm"]) == (
        None,
        None,
        "float",
        0,
    )
    for layer in profile.layers:
        assert sum(layer.phases.values()) >= layer.seconds * 0.999
    assert profile.layer_seconds == pytest.approx(sum(step.seconds for step in profile.steps))


def test_bytes_moved_are_those_read_and_written(dense):
    up, _, norm, _ = octavo.profile(dense, torch.randn(100, 64)).layers
    assert norm.bytes_moved == pytest.approx(2 * 4 * 100 * 32, rel=0.02)
    floats_in, bytes_written_and_read, weights, floats_out = 4 * 6400, 2 * 6400, 512 * 64, 4 * 51200
    least = floats_in + bytes_written_and_read + weights + floats_out
    assert least <= up.bytes_moved <= least + weights  # Packing adds seeds and padding.


def test_an_embedding_moves_only_the_rows_that_it_reads():
    ids = torch.randint(5000, (1, 10))
    fast = converted(named(table=nn.Embedding(5000, 32)), ids)
    (layer,) = octavo.profile(fast, ids).layers
    assert layer.bytes_moved == 10 * 8 + 2 * 10 * 32 * 4


def test_convolutions_and_winograds_own_limit():
    model = named(
        stem=nn.Conv2d(3, 32, 3, stride=2, padding=1),
        relu=nn.ReLU(),
        body=nn.Conv2d(32, 64, 3, padding=1),
        deep=nn.Conv2d(64, 64, 3, padding=1, groups=64),
    )
    x = torch.randn(2, 3, 32, 24)
    profile = octavo.profile(converted(model, x), x)
    sizes = [(layer.name, layer.m, layer.n, layer.k) for layer in profile.layers if layer.m]
    assert sizes == [("stem", 384, 32, 27), ("body", 384, 64, 288), ("deep", 384, 64, 9)]
    assert all(layer.float_seconds > 0 for layer in profile.layers if layer.m)
    (step,) = (step for step in profile.steps if step.kernel.startswith("winograd"))
    saving = {"winograd": 4, "winograd_paired": 6.4}[step.kernel]
    assert step.compute_seconds == pytest.approx(step.operations / saving / PEAKS["int16"] / 1e9)
    assert step.weight_bytes >= 8 * 64 * 288
    assert "can pass the int8 peak" in str(profile)
    assert "can pass the int8 peak" in profile.to_html()


def test_attention_matmul_and_recurrence_count_their_products():
    def body(self, x):
        mixed = nn.functional.scaled_dot_product_attention(x, x, x)
        return self.lstm(mixed)[0] @ x.mT

    x = torch.randn(2, 10, 16)
    fast = converted(Model(body, lstm=nn.LSTM(16, 16, batch_first=True)), x)
    operations = {step.kind: step.operations for step in octavo.profile(fast, x).steps}
    assert operations["attention"] == 2 * (2 * 2 * 10 * 10 * 16)
    assert operations["matmul"] == 2 * 2 * 10 * 10 * 16
    assert operations["recurrence"] == 2 * 20 * 64 * 16


def test_a_module_called_twice_is_one_layer():
    x = torch.randn(8, 32)
    fast = converted(Model(lambda m, x: m.shared(m.shared(x).tanh()), shared=nn.Linear(32, 32)), x)
    assert by_name(octavo.profile(fast, x))["shared"].operations == 2 * (2 * 8 * 32 * 32)


def test_the_native_parts_of_a_model_that_runs_partly_in_pytorch():
    def body(self, x):
        return self.second(torch.fft.rfft(self.first(x)).real)

    x = torch.randn(8, 16)
    fast = converted(Model(body, first=nn.Linear(16, 30), second=nn.Linear(16, 4)), x)
    profile = octavo.profile(fast, x=x)
    assert [(x.name, x.n) for x in profile.layers if x.m] == [("first", 30), ("second", 4)]
    assert "runs in PyTorch" in str(profile)


def test_an_empty_batch_has_views_too(dense):
    profile = octavo.profile(dense, torch.zeros(0, 64))
    assert [layer.operations for layer in profile.layers] == [0] * 4
    assert all("down" in view for view in (str(profile), profile.to_html(), profile.to_trace()))


def test_the_model_keeps_no_timers(dense):
    x = torch.randn(5, 64)
    before = dense(x)
    octavo.profile(dense, x)
    assert all(map(torch.equal, dense(x), before))
    listing = octavo.kernel_assembly(dense)
    assert "rdtsc" not in listing.lower()
    assert "cntvct" not in listing.lower()
    assert all(text in listing for text in ("# gemm_", "# tile_", "# loop_reduce", "#   down\n"))


def test_a_saved_model_is_profiled_without_torch(dense, tmp_path):
    dense.save(tmp_path / "model.safetensors")
    code = (
        "import sys, numpy, octavo; sys.modules['torch'] = None;"
        "engine = octavo.load('model.safetensors', threads=1);"
        "profile = octavo.profile(engine, numpy.ones((2, 64), 'float32'));"
        "profile.save('page.html'); print(*(layer.op for layer in profile.layers[:3]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "Linear Linear LayerNorm\n", done.stderr


def test_refusals(dense, tmp_path):
    dense.save(path := tmp_path / "model.safetensors")
    x = np.ones((2, 64), np.float32)
    for model, argument, message in (
        (nn.Linear(64, 2), x, "This Linear has no native steps"),
        (str(path), x, "octavo.load"),
        (octavo.load(path, "reference"), x, 'device="cpu"'),
        (octavo.load(path), x[:, :5], "must have size 64"),
    ):
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.profile(model, argument)
