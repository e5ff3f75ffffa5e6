from pathlib import Path

import numpy as np

import octavo
from benchmarks.runtimes.onnx_files import in_onnx_runtime
from benchmarks.scoring import sqnr_db


def test_a_saved_model_is_exported(run, refusal):
    run("quantize my_models:dense --calibration rows.npz -o dense.safetensors")
    assert run("export dense.safetensors -o dense.onnx").status == 0
    rows = np.random.default_rng(1).normal(size=(9, 16)).astype(np.float32)
    actual = in_onnx_runtime(Path("dense.onnx")).run([rows])
    assert sqnr_db([octavo.load("dense.safetensors")(rows)], [actual]) > 35
    assert "does not end in .onnx" in refusal("export dense.safetensors -o dense.safetensors")
    assert "no file" in refusal("export absent.safetensors -o dense.onnx")
