"""Octavo turns a PyTorch model into a fast int8 model.

Names are imported on first use, so that `import octavo` and `octavo.load` need no torch.
"""

from importlib import import_module
from typing import Any

from octavo.errors import OctavoError as OctavoError

_HOMES = {
    "capture": "octavo.graph.capture",
    "compare": "octavo.api.compare",
    "convert": "octavo.api.stages",
    "convert_to_reference": "octavo.api.stages",
    "merge_calibration": "octavo.api.distributed",
    "prepare": "octavo.api.stages",
    "prepare_qat": "octavo.api.stages",
    "quantize": "octavo.api.quantize",
    "refine": "octavo.api.stages",
    "load": "octavo.engines.loading",
    "profile": "octavo.profiling.measure",
    "kernel_assembly": "octavo.profiling.assembly",
    "QTensor": "octavo.tensor.qtensor",
    "choose_qparams": "octavo.tensor.creation",
    "from_integers": "octavo.tensor.creation",
    "quantize_per_channel": "octavo.tensor.creation",
    "quantize_per_tensor": "octavo.tensor.creation",
    "quantize_per_tensor_dynamic": "octavo.tensor.creation",
    "fake_quantize_per_channel": "octavo.tensor.fake_quantize",
    "fake_quantize_per_tensor": "octavo.tensor.fake_quantize",
    "add": "octavo.tensor.pointwise",
    "sub": "octavo.tensor.pointwise",
    "mul": "octavo.tensor.pointwise",
    "div": "octavo.tensor.pointwise",
    "upsample_nearest2d": "octavo.tensor.resizing",
    "conv2d": "octavo.api.functional",
    "conv_transpose2d": "octavo.api.functional",
    "linear": "octavo.api.functional",
    "export_onnx": "octavo.interop.onnx.export",
    "from_torch_ao": "octavo.interop.torch_ao",
    "lint": "octavo.graph.lint",
    "QDType": "octavo.tensor.dtypes",
    "qint8": "octavo.tensor.dtypes",
    "qint16": "octavo.tensor.dtypes",
    "qint32": "octavo.tensor.dtypes",
    "quint8": "octavo.tensor.dtypes",
    "Observer": "octavo.observers.base",
    "KLObserver": "octavo.observers.histogram",
    "L2Observer": "octavo.observers.histogram",
    "PercentileObserver": "octavo.observers.histogram",
    "MinMaxObserver": "octavo.observers.min_max",
    "MovingAverageObserver": "octavo.observers.min_max",
    "DynamicObserver": "octavo.observers.uncalibrated",
    "FixedObserver": "octavo.observers.uncalibrated",
    "DEFAULT": "octavo.config.qconfig",
    "QConfig": "octavo.config.qconfig",
    "QConfigMapping": "octavo.config.qconfig",
    "AccumulatorBounds": "octavo.config.backend",
    "BackendConfig": "octavo.config.backend",
    "BackendPatternConfig": "octavo.config.backend",
    "DTypeConfig": "octavo.config.backend",
    "DTypeWithConstraints": "octavo.config.backend",
    "ObservationType": "octavo.config.backend",
    "get_backend_config": "octavo.config.built_in",
    "insert_observers": "octavo.graph.insert_observers",
    "insert_quant_dequant": "octavo.graph.insert_quant_dequant",
    "build_report": "octavo.graph.decisions",
}
__all__ = ["OctavoError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("octavo")
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
