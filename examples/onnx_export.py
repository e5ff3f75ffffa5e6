"""Export a quantized model, and run it in ONNX Runtime at another size."""

import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import octavo

model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 1)).eval()
fast = octavo.quantize(model, [torch.randn(4, 3, 32, 32) for _ in range(8)])

with tempfile.TemporaryDirectory() as folder:
    octavo.export_onnx(fast, path := Path(folder, "model.onnx"))
    session = onnxruntime.InferenceSession(path)

x = torch.randn(1, 3, 48, 64)
(y,) = session.run(None, {"input": x.numpy()})
print(f"Against float, the error is {(torch.tensor(y) - model(x)).norm() / model(x).norm():.1%}")
