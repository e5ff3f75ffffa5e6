"""ONNX Runtime: fused and dynamically quantized transformers, statically quantized CNNs."""

import logging
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnxruntime import quantization

from benchmarks.machine import int8_saturates
from benchmarks.runtimes.base import Arrays, Runner, Runtime, Shapes, to_arrays
from benchmarks.runtimes.onnx_export import MODEL_FILE, exported_model
from benchmarks.runtimes.tracing import free_axes


class OnnxRuntime(Runtime):
    packages = ("onnx", "onnxruntime")

    def open(self, shapes: Shapes | None = None) -> Runner:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3
        if shapes and not self.workload.transformer:
            (shape,) = shapes.values()
            for axis, name in free_axes(self.workload).items():
                options.add_free_dimension_override_by_name(name, shape[axis])
        path = self.int8_model() if self.is_int8 else self.float_model()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda arrays: session.run(None, arrays)[0]

    def float_model(self) -> Path:
        return self.cache.entry("ort-float", self.packages, self._optimize) / MODEL_FILE

    def int8_model(self) -> Path:
        return self.cache.entry("ort-int8", self.packages, self._quantize) / MODEL_FILE

    def _optimize(self, folder: Path) -> None:
        source, kind = exported_model(self.cache), self.workload.transformer
        if not kind:
            quantization.quant_pre_process(source, folder / MODEL_FILE, skip_symbolic_shape=True)
            return
        from onnxruntime.transformers.optimizer import optimize_model  # Slow to import.

        config: Any = self.workload.model.config
        heads, width = config.num_attention_heads, config.hidden_size
        fused = optimize_model(str(source), kind, heads, width, opt_level=0)
        # It has no pattern for the causal mask that transformers builds, nor for every family.
        has_pattern = config.model_type in ("bert", "distilbert", "vit")
        if has_pattern and len(fused.get_nodes_by_op_type("Attention")) == 0:
            raise RuntimeError(f"ONNX Runtime fused no attention in {self.workload.name}.")
        fused.save_model_to_file(str(folder / MODEL_FILE))

    def _quantize(self, folder: Path) -> None:
        source, target = self.float_model(), folder / MODEL_FILE
        logging.getLogger().setLevel(logging.ERROR)  # It warns of each product that has no weight.
        weights = {"per_channel": True, "reduce_range": int8_saturates()}
        if self.workload.transformer:
            quantization.quantize_dynamic(
                onnx.load(source),
                target,
                op_types_to_quantize=["MatMul", "Attention"],
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
                **weights,
            )
        else:
            samples = _Samples(to_arrays(self.workload.task.calibration(batch_size=1)))
            uint8 = quantization.QuantType.QUInt8
            quantization.quantize_static(source, target, samples, activation_type=uint8, **weights)


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Arrays]) -> None:
        self.remaining = iter(samples)

    def get_next(self) -> Arrays | None:
        return next(self.remaining, None)
