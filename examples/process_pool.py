"""Serve a quantized model in a multiprocessing pool."""

import multiprocessing
import os

import torch
from torch import nn

import octavo


def start(model):
    """Runs once in each worker, so that the model is sent and compiled once."""
    global worker_model
    worker_model = model


def predict(rows):
    return worker_model(rows).argmax(1).tolist()


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).eval()
    batches = [torch.randn(4, 64) for _ in range(16)]
    fast = octavo.quantize(model, batches)

    os.environ["OCTAVO_THREADS"] = "1"  # The workers are the parallelism.
    with multiprocessing.get_context("spawn").Pool(2, start, [fast]) as pool:
        print(pool.map(predict, batches[:3]))
