"""Inputs that an exported file must refuse, and made-up ones that a kernel must not be given."""

import warnings

import onnx
import pytest
import torch
from profiled import converted
from small_models import Model, assert_within_25_db, batches, with_linear
from torch import nn

import octavo
from benchmarks.runtimes.onnx_files import in_onnx_runtime, in_openvino
from octavo.interop.onnx import verify


@pytest.fixture(scope="module")
def listener():
    def body(m, x):
        return m.head(m.second(m.first((x - 0.1) * 2).relu()).relu().mean(2))

    torch.manual_seed(0)
    layers = {"first": nn.Conv1d(2, 16, 5), "second": nn.Conv1d(16, 16, 3)}
    model = Model(body, **layers, head=nn.Linear(16, 16)).requires_grad_(False)
    return model, octavo.quantize(model, batches(8, 2, 200))


@pytest.mark.parametrize("is_saved", [False, True])
def test_one_loud_sample_in_a_batch_fails_the_run(listener, is_saved, tmp_path):
    model, source = listener
    if is_saved:
        source.save(source := tmp_path / "saved")
    octavo.export_onnx(source, path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    runtime, x = in_onnx_runtime(path), torch.randn(200, 2, 150)
    assert runtime.kernels["QLinearConv"] >= 1
    for run in (runtime.run, in_openvino(path).run):
        assert_within_25_db(torch.tensor(run([x.numpy()])), model(x))
    for gain in (5, torch.nan):
        with pytest.raises(Exception, match="far_outside_the_calibrated_range"):
            runtime.run([torch.cat([x, gain * x[:1]]).numpy()])


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("shape", [(2, 200), (1, 200), (6,)])
def test_one_faint_sample_in_a_batch_fails_the_run(shape, is_saved, tmp_path):
    torch.manual_seed(0)
    first = nn.Conv1d(shape[0], 16, 5, bias=False) if shape[1:] else nn.Conv1d(1, 16, 3, bias=False)
    model = Model(lambda m, x: m.first(x if x.ndim == 3 else x[:, None]), first=first)
    source = octavo.quantize(model.requires_grad_(False), batches(8, *shape))
    if is_saved:
        source.save(source := tmp_path / "saved")
    octavo.export_onnx(source, path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    runtime, x = in_onnx_runtime(path), torch.randn(40, *shape)
    x[0] = 0
    for run in (runtime.run, in_openvino(path).run):
        assert_within_25_db(torch.tensor(run([x.numpy()])), model(x))
    with pytest.raises(Exception, match="far_fainter"):
        runtime.run([torch.cat([x, 0.01 * x[1:2]]).numpy()])


def test_a_nan_is_not_rounded_to_a_number_unless_the_model_masks_it(tmp_path):
    torch.manual_seed(0)
    model = with_linear(lambda m, x: m.first(x[0]) + m.second(x[1].nan_to_num()))
    octavo.export_onnx(octavo.quantize(model, batches(2, 8, 16)), path := tmp_path / "m.onnx")
    runtime, x = in_onnx_runtime(path), torch.randn(2, 8, 16)
    assert runtime.kernels["MatMulIntegerToFloat"] == 2
    x[1, 2, 3] = torch.nan
    assert_within_25_db(torch.tensor(runtime.run([x.numpy()])), model(x))
    x[0, 2, 3] = torch.nan
    with pytest.raises(Exception, match="input_is_nan"):
        runtime.run([x.numpy()])


@pytest.mark.parametrize("test", [lambda n: n < 9, lambda n: n % 3 == 0, lambda n: n != 11])
def test_the_sizes_of_another_branch_fail_the_run(test, tmp_path):
    torch.manual_seed(0)
    model = with_linear(lambda m, x: m.first(x) if test(x.shape[1]) else m.second(x))
    octavo.export_onnx(octavo.quantize(model, batches(4, 6, 16)), path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    run, x = in_onnx_runtime(path).run, torch.randn(2, 3, 16)
    assert_within_25_db(torch.tensor(run([x.numpy()])), model(x))
    with pytest.raises(Exception, match="input_sizes_do_not_suit"):
        run([torch.randn(2, 11, 16).numpy()])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
def test_sizes_are_checked_whatever_the_outputs_dtype(dtype, tmp_path):
    model, x = Model(lambda _, x: (x > 0 if len(x) < 9 else x < 0).to(dtype)), torch.randn(4, 3)
    octavo.export_onnx(converted(model, x), path := tmp_path / "m.onnx")
    run = in_onnx_runtime(path).run
    torch.testing.assert_close(torch.tensor(run([x.numpy()])), model(x))
    with pytest.raises(Exception, match="input_sizes_do_not_suit"):
        run([x.repeat(3, 1).numpy()])


def test_a_plain_file_has_no_check(listener, tmp_path):
    octavo.export_onnx(listener[1], path := tmp_path / "m.onnx", plain=True)
    assert b"calibrat" not in path.read_bytes()


def test_the_made_up_inputs_may_be_out_of_range(listener, tmp_path, monkeypatch):
    make_inputs = verify.make_inputs
    monkeypatch.setattr(verify, "make_inputs", lambda *args: [99 * x for x in make_inputs(*args)])
    octavo.export_onnx(listener[1], path := tmp_path / "m.onnx")
    assert path.exists()


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_bags_are_tried_with_legal_offsets(include_last_offset, tmp_path, monkeypatch):
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.EmbeddingBag(50, 16, include_last_offset=include_last_offset)
            self.head = nn.Linear(16, 8)

        def forward(self, ids, offsets):
            return self.head(self.table(ids, offsets))

    def noting(*args):
        run = session(*args)
        return lambda inputs: tried.append(inputs) or run(inputs)

    tried, session = [], verify._session
    monkeypatch.setattr(verify, "_session", noting)
    offsets = torch.arange(0, 60 + include_last_offset, 6)
    fast = octavo.quantize(Bags(), [(torch.randint(50, (60,)), offsets) for _ in range(4)])
    with warnings.catch_warnings(action="error", category=UserWarning):
        octavo.export_onnx(fast, tmp_path / "m.onnx")
    assert any(offsets.any() for _, offsets in tried)
    for ids, offsets in tried:
        assert offsets[0] == 0 and (offsets.diff() >= 0).all() and offsets[-1] <= len(ids)
