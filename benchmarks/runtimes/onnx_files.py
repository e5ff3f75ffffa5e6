"""Open an ONNX file in ONNX Runtime or OpenVINO, and see which kernels each picks."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import openvino

_WEIGHTED = ("Convolution", "Deconvolution", "FullyConnected")


class Opened(NamedTuple):
    run: Callable[[Any], np.ndarray]
    """From arrays, by name or in order, to the first output."""
    kernels: Counter[str]


def in_onnx_runtime(path: Path, threads: int = 1) -> Opened:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = optimized = f"{folder}/optimized.onnx"
        session = onnxruntime.InferenceSession(path, options)
        kernels = Counter(node.op_type for node in onnx.load(optimized).graph.node)
    names = [each.name for each in session.get_inputs()]

    def run(arrays: Any) -> np.ndarray:
        named = arrays if isinstance(arrays, Mapping) else dict(zip(names, arrays, strict=True))
        return session.run(None, named)[0]

    return Opened(run, kernels)


def in_openvino(path: Path, threads: int = 1) -> Opened:
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    facts = (op.get_rt_info() for op in compiled.get_runtime_model().get_ops())
    layers = ((x["layerType"].astype(str), x["runtimePrecision"].astype(str)) for x in facts)
    kernels = Counter(f"{kind} {precision}" for kind, precision in layers if kind in _WEIGHTED)
    request = compiled.create_infer_request()
    return Opened(lambda arrays: request.infer(arrays)[0], kernels)
