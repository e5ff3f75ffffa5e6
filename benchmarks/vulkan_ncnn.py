"""A convolutional net on ncnn's Vulkan back end, in float or in int8.

ncnn's Python package has no converter to int8, so this writes its two files: batch norms folded,
activations fused, weights per channel, and requantizing between neighbouring convolutions.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

_INT8_TAG, _FLOAT_TAG, _REQUANTIZES = 0x000D4B38, 0, 100


@dataclass(eq=False)
class _Layer:
    """`settings` are by ncnn's numbers. `peak` is the largest output in calibration."""

    kind: str
    inputs: list["_Layer"]
    settings: dict[int, object] = field(default_factory=dict)
    weight: Any = None
    bias: Any = None
    peak: float = 0


class _Tracer(fx.Interpreter):
    def __init__(self, model: nn.Module, images: torch.Tensor) -> None:
        super().__init__(torch.export.export(model, (images,)).module())
        self.layers: dict[fx.Node, _Layer] = {}
        with torch.no_grad():
            self.run(images)

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "placeholder":
            self.layers[node] = _Layer("Input", [])
        elif node.op == "call_function":
            normal = node.normalized_arguments(self.module, normalize_to_only_use_kwargs=True)
            arguments = self.map_nodes_to_values(normal.kwargs, node)
            inputs = [self.layers[x] for x in node.all_input_nodes if x in self.layers]
            op = node.target.overloadpacket.__name__.rstrip("_")
            self.layers[node] = _translate(op, inputs, arguments)
        if node in self.layers:
            self.layers[node].peak = float(value.abs().max())
        return value


def _translate(op: str, inputs: list[_Layer], x: dict[str, Any]) -> _Layer:
    """A new layer, or the one before if the op fuses into that. Windows are square."""
    last = inputs[0]
    match op:
        case "conv2d":
            weight, groups = x["weight"], x["groups"]
            window = weight.shape[-1], x["dilation"][0], x["stride"][0], x["padding"][0]
            settings = dict(enumerate((len(weight), *window, 1, weight.numel(), groups)))
            bias = torch.zeros(len(weight)) if x["bias"] is None else x["bias"]
            return _Layer(
                "Convolution" + "DepthWise" * (groups > 1), inputs, settings, weight, bias
            )
        case "batch_norm":
            norm = (x[name] for name in ("running_mean", "running_var", "eps", "weight", "bias"))
            last.weight, last.bias = fuse_conv_bn_weights(last.weight, last.bias, *norm)
            return last
        case "relu" if last.weight is None:
            return _Layer("ReLU", inputs)
        case "relu":
            last.settings[9] = 1
            return last
        case "hardtanh" if last.weight is not None:
            last.settings |= {9: 3, -23310: f"2,{x['min_val']:e},{x['max_val']:e}"}
            return last
        case "add":
            return _Layer("BinaryOp", inputs)
        case "max_pool2d":
            window = (x[name][0] for name in ("kernel_size", "stride", "padding"))
            return _Layer("Pooling", inputs, dict(enumerate((0, *window, 0, 1))))
        case "adaptive_avg_pool2d" if x["output_size"] == [1, 1]:
            return _Layer("Pooling", inputs, {0: 1, 4: 1})
        case "flatten":
            return last
        case "linear":
            settings = {0: len(x["weight"]), 1: 1, 2: x["weight"].numel()}
            return _Layer("InnerProduct", inputs, settings, x["weight"], x["bias"])
    raise NotImplementedError(f"{op} is not translated for ncnn")


class NcnnModel:
    def __init__(self, model: nn.Module, calibration: torch.Tensor) -> None:
        self._layers = list(dict.fromkeys(_Tracer(model, calibration).layers.values()))
        self._readers = {x: [y for y in self._layers if x in y.inputs] for x in self._layers}

    def open(self, adapter: str, is_int8: bool, **options: bool) -> Callable[[np.ndarray], Any]:
        """Runs one image, [1, channels, height, width], on the adapter of that name."""
        net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        for name, value in options.items():
            setattr(net.opt, name, value)
        names = [ncnn.get_gpu_info(i).device_name() for i in range(ncnn.get_gpu_count())]
        net.set_vulkan_device(names.index(adapter))
        with tempfile.TemporaryDirectory() as folder:
            structure, weights = Path(folder, "model.param"), Path(folder, "model.bin")
            lines = [line for layer in self._layers for line in self._lines(layer, is_int8)]
            blobs = sum(int(line.split()[3]) for line in lines)
            structure.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
            weights.write_bytes(b"".join(x for y in self._layers for x in self._data(y, is_int8)))
            if net.load_param(str(structure)) or net.load_model(str(weights)):
                raise RuntimeError("ncnn refused the model")
        if on_cpu := [layer.name for layer in net.layers() if not layer.support_vulkan]:
            raise RuntimeError(f"ncnn would run {on_cpu} on the CPU")

        def run(image: np.ndarray) -> np.ndarray:
            with net.create_extractor() as extractor:
                extractor.input("blob0", ncnn.Mat(image[0]))
                return np.array(extractor.extract(f"blob{len(self._layers) - 1}")[1])

        return run

    def _requantizes(self, layer: _Layer) -> bool:
        pair = [layer, *self._readers[layer]]
        return len(pair) == 2 and all(x.kind.startswith("Convolution") for x in pair)

    def _blob(self, layer: _Layer, reader: _Layer | None = None) -> str:
        readers, name = self._readers[layer], f"blob{self._layers.index(layer)}"
        return f"{name}_{readers.index(reader)}" if reader and len(readers) > 1 else name

    def _lines(self, layer: _Layer, is_int8: bool) -> Iterator[str]:
        settings, name, readers = dict(layer.settings), self._blob(layer), self._readers[layer]
        if is_int8 and layer.weight is not None:
            settings[8] = 1 + _REQUANTIZES * self._requantizes(layer)
        blobs = [*(self._blob(source, layer) for source in layer.inputs), name]
        words = [*blobs, *(f"{key}={value}" for key, value in settings.items())]
        yield f"{layer.kind} make_{name} {len(layer.inputs)} 1 {' '.join(words)}"
        if len(readers) > 1:
            copies = " ".join(self._blob(layer, reader) for reader in readers)
            yield f"Split split_{name} 1 {len(readers)} {name} {copies}"

    def _data(self, layer: _Layer, is_int8: bool) -> Iterator[bytes]:
        if layer.weight is None:
            return
        weight, bias = layer.weight.detach().flatten(1).numpy(), layer.bias.detach().numpy()
        if not is_int8:
            yield from (np.uint32(_FLOAT_TAG).tobytes(), weight.tobytes(), bias.tobytes())
            return
        scales = 127 / np.maximum(np.abs(weight).max(1), np.float32(1e-12))
        integers = np.rint(weight * scales[:, None]).astype(np.int8).tobytes()
        peaks = [layer.inputs[0].peak, *[layer.peak] * self._requantizes(layer)]
        yield from (np.uint32(_INT8_TAG).tobytes(), integers, bytes(-len(integers) % 4))
        yield from (bias.tobytes(), scales.tobytes(), (127 / np.float32(peaks)).tobytes())
