"""Quantize through torch.compile, with no calibration and no import of Octavo."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).eval()
options = {"on_report": lambda report: print(f"Compiled: {report.int8_fraction:.0%} int8")}
fast = torch.compile(model, backend="octavo", dynamic=True, options=options)

with torch.inference_mode():
    for rows in (8, 100):
        x = torch.randn(rows, 256)
        print(f"{rows} rows: the error is {(fast(x) - model(x)).norm() / model(x).norm():.1%}")
