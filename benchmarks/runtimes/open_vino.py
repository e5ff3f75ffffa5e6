"""OpenVINO with the latency hint and shared buffers, quantized by NNCF.

Its float model runs in the precision that OpenVINO picks: bfloat16 where the CPU has it.
"""

import contextlib
import logging
import sys
import warnings
from pathlib import Path

import openvino

from benchmarks.machine import int8_saturates
from benchmarks.runtimes.base import Runner, Runtime, Shapes, to_arrays
from benchmarks.runtimes.tracing import Positional, free_axes

MODEL_FILE = "model.xml"


class OpenVino(Runtime):
    packages = ("openvino", "nncf")

    def open(self, shapes: Shapes | None = None) -> Runner:
        core = openvino.Core()
        model = core.read_model(self._int8_model() if self.is_int8 else self._float_model())
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.threads}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    def _float_model(self) -> Path:
        return self.cache.entry("openvino-float", self.packages, self._convert) / MODEL_FILE

    def _int8_model(self) -> Path:
        return self.cache.entry("openvino-int8", self.packages, self._quantize) / MODEL_FILE

    def _convert(self, folder: Path) -> None:
        batch, free = self.workload.task.calibration(batch_size=2)[0], free_axes(self.workload)
        shapes = [
            [-1 if axis in free else size for axis, size in enumerate(tensor.shape)]
            for tensor in batch.values()
        ]
        with warnings.catch_warnings(action="ignore"):
            model = openvino.convert_model(
                Positional(self.workload.model, list(batch)).eval(),
                example_input=tuple(batch.values()),
                input=shapes,
            )
        for port, name in zip(model.inputs, batch, strict=True):
            port.get_tensor().set_names({name})
        openvino.save_model(model, folder / MODEL_FILE, compress_to_fp16=False)

    def _quantize(self, folder: Path) -> None:
        import nncf  # Slow to import.

        nncf.set_log_level(logging.ERROR)
        samples = to_arrays(self.workload.task.calibration(batch_size=1))
        overflow_fix = nncf.OverflowFix.ENABLE if int8_saturates() else nncf.OverflowFix.DISABLE
        with contextlib.redirect_stdout(sys.stderr):
            quantized = nncf.quantize(
                openvino.Core().read_model(self._float_model()),
                nncf.Dataset(samples),
                subset_size=len(samples),
                model_type=nncf.ModelType.TRANSFORMER if self.workload.transformer else None,
                advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
            )
        openvino.save_model(quantized, folder / MODEL_FILE, compress_to_fp16=False)
