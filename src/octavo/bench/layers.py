"""One fully connected layer in each runtime: float rows in, float rows out, with a bias.

Every int8 runtime chooses its input's scales and quantizes it in each call. The peers get weights
of 7 bits, which cost them no time and keep their 16-bit sums from saturating without VNNI.
"""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import torch

from octavo.api.stages import convert, prepare
from octavo.bench.results import FLOAT, OCTAVO
from octavo.bench.shapes import Shape
from octavo.engines.loading import create_engine
from octavo.program.program import Program

_CALIBRATION_ROWS = 8


@dataclass(frozen=True)
class Layer:
    rows: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    @classmethod
    def random(cls, shape: Shape) -> "Layer":
        (m, n, k), normal = shape, np.random.default_rng(0).standard_normal
        rows, weight, bias = (normal(size, np.float32) for size in ((m, k), (n, k), (n,)))
        return cls(rows, weight / np.float32(k**0.5), bias / 4)

    @cached_property
    def program(self) -> Program:
        """What Octavo makes of an `nn.Linear` by default."""
        linear = torch.nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        state = {"weight": torch.from_numpy(self.weight), "bias": torch.from_numpy(self.bias)}
        linear.load_state_dict(state, assign=True)
        example = torch.from_numpy(self.rows[:_CALIBRATION_ROWS])
        prepared = prepare(linear, example)
        prepared(example)
        (program,) = convert(prepared).programs
        return program

    @cached_property
    def peer_scales(self) -> np.ndarray:
        return np.abs(self.weight).max(axis=1) / np.float32(63)


# Makes the call to time, for a layer and a number of threads. PyTorch's threads are set already.
Runtime: TypeAlias = Callable[[Layer, int], Callable[[], Any]]


def installed_runtimes() -> dict[str, Runtime]:
    runtimes: dict[str, Runtime] = {OCTAVO: _octavo, FLOAT: _torch_float}
    engines = getattr(getattr(torch.backends, "quantized", None), "supported_engines", ())
    for name in ("FBGEMM", "oneDNN"):
        if name.lower() in engines and hasattr(torch.ops.quantized, "linear_dynamic"):
            runtimes[name] = partial(_torch_engine, name.lower())
    if find_spec("onnxruntime") and find_spec("onnx"):
        runtimes["ONNX Runtime"] = _onnx_runtime
    return runtimes


def _octavo(layer: Layer, threads: int) -> Callable[[], Any]:
    return partial(create_engine(layer.program, threads=threads), layer.rows)


def _torch_float(layer: Layer, _threads: int) -> Callable[[], Any]:
    tensors = map(torch.from_numpy, (layer.rows, layer.weight, layer.bias))
    return partial(torch.nn.functional.linear, *tensors)


def _torch_engine(engine: str, layer: Layer, _threads: int) -> Callable[[], Any]:
    scales, settings = torch.from_numpy(layer.peer_scales).double(), torch.backends.quantized
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    previous, settings.engine = settings.engine, engine  # Packed weights remember their engine.
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated all of this.
            weight = torch.from_numpy(layer.weight)
            weight = torch.quantize_per_channel(weight, scales, zero_points, 0, torch.qint8)
            packed = torch.ops.quantized.linear_prepack(weight, torch.from_numpy(layer.bias))
    finally:
        settings.engine = previous
    return partial(torch.ops.quantized.linear_dynamic, torch.from_numpy(layer.rows), packed)


def _onnx_runtime(layer: Layer, threads: int) -> Callable[[], Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    constants = {
        "weight": np.rint(layer.weight.T / layer.peer_scales).astype(np.int8),
        "scales": layer.peer_scales,
        "bias": layer.bias,
    }
    operands = ["rows", "weight", "scales", "", "bias"]
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeMatMul", operands, ["output"], domain="com.microsoft")],
        "layer",
        [helper.make_tensor_value_info("rows", TensorProto.FLOAT, layer.rows.shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {"rows": layer.rows}
    return lambda: session.run(["output"], feed)[0]
