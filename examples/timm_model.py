"""Quantize a timm model on a folder of photos, and classify the first.

python examples/timm_model.py FOLDER
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

import octavo

model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
files = sorted(Path(sys.argv[1]).glob("*.jpg"))[:32]
photos = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])

fast = octavo.quantize(model, photos.split(8))

print(f"{fast.report.int8_fraction:.0%} int8, at {fast.report.sqnr_db:.1f} dB")
print(f"{files[0].name}: class {fast(photos[:1]).argmax()}, in float {model(photos[:1]).argmax()}")
