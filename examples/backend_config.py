"""Bring up a back end of your own. docs/tutorial.md walks through this script."""

import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo import (
    BackendConfig,
    BackendPatternConfig,
    DTypeConfig,
    DTypeWithConstraints,
    MinMaxObserver,
    QConfig,
    qint8,
    quint8,
)

# 1. Describe the hardware.

uint8 = DTypeWithConstraints(
    dtype=quint8, quant_min_lower_bound=0, quant_max_upper_bound=255, scale_min_lower_bound=2**-12
)
dtypes = DTypeConfig(
    input_dtype=uint8, output_dtype=uint8, weight_dtype=qint8, bias_dtype=torch.float32
)
npu = BackendConfig(
    name="npu",
    configs=[
        BackendPatternConfig(pattern=nn.Linear, dtype_configs=[dtypes]),
        BackendPatternConfig(pattern=(nn.Conv2d, nn.ReLU), dtype_configs=[dtypes]),
    ],
)

# 2. Quantize for it.


class Net(nn.Module):
    def __init__(self, batch_norm=False):
        super().__init__()
        self.linear = nn.Linear(10, 3)
        self.conv = nn.Conv2d(3, 3, 3)
        self.norm = nn.BatchNorm2d(3) if batch_norm else nn.Identity()
        self.relu = nn.ReLU()
        self.sigmoid = nn.Sigmoid()

    def forward(self, x):
        return self.sigmoid(self.relu(self.norm(self.conv(self.linear(x)))))


def quantize_for_npu(model, eps=2**-12):
    qconfig = QConfig(
        activation=MinMaxObserver(dtype=quint8, quant_max=127, eps=eps),
        weight=MinMaxObserver(dtype=qint8, symmetric=True),
    )
    prepared = octavo.prepare(model, batches[0], qconfig=qconfig, backend=npu)
    for batch in batches:
        prepared(batch)
    return octavo.convert_to_reference(prepared)


torch.manual_seed(0)
batches = [torch.randn(1, 3, 10, 10) for _ in range(16)]
reference = quantize_for_npu(Net())
print(octavo.build_report(reference).details())

# 3. Read the reference graph.


def label(node):
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return node.target.name() if is_aten else node.name


def show(module):
    for node in module.graph.nodes:
        if node.op == "call_function":
            print(label(node), "<-", ", ".join(map(label, node.all_input_nodes)))


show(reference)

# 4. Two set-ups that go wrong.

print(octavo.build_report(quantize_for_npu(Net(batch_norm=True))))
print(octavo.build_report(quantize_for_npu(Net(), eps=2**-23)))

# 5. Lower the graph.

aten = torch.ops.aten
QUANTIZE = torch.ops.octavo.quantize_per_tensor.default
DEQUANTIZE = torch.ops.octavo.dequantize_per_tensor.default


def npu_layer(x, weight, bias, window, relu, output):
    """One instruction: exact sums, one multiply, then round and clamp."""
    (x, x_scale, x_zero), (weight, weight_scale, weight_zero) = x, weight
    scale, zero_point, low, high, dtype = output
    x, weight = x.long() - x_zero, weight.long() - weight_zero
    if bias is not None:
        bias = (bias.double() / (x_scale * weight_scale)).round().long()
    sums = aten.convolution(x, weight, bias, *window) if window else F.linear(x, weight, bias)
    steps = (sums * (x_scale * weight_scale / scale)).round() + zero_point
    return steps.clamp(max(low, zero_point) if relu else low, high).to(dtype)


def lower_to_npu(module):
    """Replace each dequantize, layer, optional ReLU and quantize with one instruction."""
    graph = module.graph
    for end in graph.find_nodes(op="call_function", target=QUANTIZE):
        layer = end.args[0]
        if relu := layer.target is aten.relu.default:
            layer = layer.args[0]
        if layer.target not in (aten.linear.default, aten.convolution.default):
            continue
        x, weight, *rest = layer.args
        if x.target is DEQUANTIZE and weight.target is DEQUANTIZE:
            bias, *window = rest or [None]
            operands = (x.args, weight.args, bias, window, relu, end.args[1:])
            with graph.inserting_before(end):
                end.replace_all_uses_with(graph.call_function(npu_layer, operands))
    graph.eliminate_dead_code()
    module.recompile()


expected = reference(batches[0])
print(len(octavo.lint(reference)), "pairs before lowering")
lower_to_npu(reference)
print(len(octavo.lint(reference)), "pairs after")
show(reference)
torch.testing.assert_close(reference(batches[0]), expected, atol=0.005, rtol=0)
