"""Each test plants one fault in one of three layers. The profile must single that layer out."""

import pytest
import torch
from profiled import LEVELS, PEAKS, by_name, converted, named
from torch import nn

import octavo
from octavo.engines.cpu.isa import available_isas

needs_avx2 = pytest.mark.skipif("avx2" not in available_isas(), reason="needs a CPU with AVX2")


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OCTAVO_THREADS", "1")


def profile_with(**requests):
    model = named(**{name: nn.Linear(256, 256) for name in ("first", "planted", "last")})
    x = torch.randn(96, 256)
    return octavo.profile(
        converted(model, x, qconfig=octavo.QConfigMapping(module_name=requests)), x
    )


def flagged(profile, words):
    return [layer.name for layer in profile.layers if words in layer.advice]


def test_a_sound_model_shows_none_of_the_faults():
    for layer in profile_with().layers:
        assert (layer.precision, layer.bound, layer.kernel_note) == ("int8", "compute", "")
        assert "It runs in" not in layer.advice
        assert "Memory-bound" not in layer.advice


def test_a_layer_forced_to_float():
    profile = profile_with(planted=None)
    planted = by_name(profile)["planted"]
    assert flagged(profile, "runs in float") == ["planted"]
    assert (planted.precision, planted.kernel) == ("float", "gemm_floats")
    assert planted.reason and planted.reason in planted.advice
    assert "3.0 times" in planted.advice
    assert planted.limit_share == pytest.approx(planted.gops / PEAKS["float"])
    assert planted.advice in str(profile)


def test_a_layer_forced_to_16_bits():
    weight = octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True)
    wide = octavo.QConfig(activation=octavo.DynamicObserver(dtype=octavo.qint16), weight=weight)
    profile = profile_with(planted=wide)
    assert flagged(profile, "runs in int16") == ["planted"]
    assert by_name(profile)["planted"].kernel == "gemm_words_by_bytes"


@needs_avx2
def test_a_layer_forced_onto_a_slow_kernel(monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", "avx2")
    # The weights lie within 1/16, so this scale fills all 8 bits and breaks the pair bound.
    weight = octavo.FixedObserver(scale=1 / 16 / 127, zero_point=0, dtype=octavo.qint8)
    profile = profile_with(
        planted=octavo.QConfig(activation=octavo.DynamicObserver(), weight=weight)
    )
    first, planted, last = profile.layers
    assert first.kernel == last.kernel == "gemm_short_sums" != planted.kernel
    assert planted.precision == "int8"
    assert "bound" in planted.kernel_note
    assert flagged(profile, planted.kernel_note) == ["planted"]
    assert planted.kernel_note in str(profile)


@needs_avx2
def test_activations_that_force_the_wide_tile(monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", "avx2")
    calm = torch.rand(1, 64, 12, 12) / 20
    calm[0, 0, 0, 0] = 1
    fast = converted(named(conv=nn.Conv2d(64, 64, 1)), calm)
    assert by_name(octavo.profile(fast, calm))["conv"].slow_tile_share < 0.1
    loud = octavo.profile(fast, torch.ones_like(calm))
    assert by_name(loud)["conv"].slow_tile_share == 1
    assert flagged(loud, "32-bit kernel") == ["conv"]


@needs_avx2
def test_a_slow_instruction_set(monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", "portable")
    profile = profile_with()
    assert profile.machine.isa == available_isas()[-1]
    assert "The kernels use portable" in str(profile)


def test_a_memory_bound_shape():
    model = named(rows=nn.Linear(128, 128), flat=nn.Flatten(), planted=nn.Linear(128 * 64, 512))
    x = torch.randn(1, 64, 128)
    profile = octavo.profile(converted(model, x), x)
    rows, planted = (by_name(profile)[name] for name in ("rows", "planted"))
    assert (rows.m, rows.bound, planted.m, planted.bound) == (64, "compute", 1, "memory")
    assert flagged(profile, "Memory-bound") == ["planted"]
    # Its 4 MB of weights fit no cache of the test's machine.
    least = planted.bytes_moved / LEVELS[-1].gigabytes_per_second / 1e9
    assert planted.limit_share == pytest.approx(least / planted.seconds, rel=0.02)


def test_the_slowest_layer_is_the_one_with_the_work():
    model = named(small=nn.Linear(8, 16), wider=nn.Linear(16, 1024), planted=nn.Linear(1024, 2048))
    x = torch.randn(48, 8)
    small, wider, planted = octavo.profile(converted(model, x), x).layers
    assert planted.seconds > max(small.seconds, wider.seconds)
    assert max(planted.phases, key=planted.phases.get) == "gemm"
