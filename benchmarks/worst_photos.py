"""Quantize image models on a few photos, and find the worst of many others."""

import argparse
from pathlib import Path

import torch

import octavo
from benchmarks.scoring import sqnr_db
from benchmarks.tasks import ImageClassification
from benchmarks.workloads import NAMES, main_output, workload
from octavo.engines.loading import create_engine
from octavo.report.tables import Table, figure

TIMM = ("efficientnet_b0.ra_in1k", "mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k")
CALIBRATION_PHOTOS, OTHER_PHOTOS, BATCH_SIZE = 32, 200, 8
HEADINGS = "model", "int8_fraction", "report dB", "pooled dB", "worst photo dB", "recomputed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.worst_photos", description=__doc__)
    parser.add_argument("models", nargs="*", default=TIMM, help="raced CNNs, or names of timm's")
    parser.add_argument("--data", type=Path, metavar="DIR", help="as for benchmarks.race")
    options = parser.parse_args()
    task = ImageClassification(options.data)
    calibration, others = (
        [batch["pixel_values"] for batch in batches]
        for batches in (
            task.calibration(BATCH_SIZE)[: CALIBRATION_PHOTOS // BATCH_SIZE],
            task.evaluation(1, OTHER_PHOTOS),
        )
    )
    rows = [(name, *_measure(_load(name), calibration, others)) for name in options.models]
    print(Table(HEADINGS, rows, words=("model",)))


def _load(name: str) -> torch.nn.Module:
    if name in NAMES:
        return workload(name).model
    import timm  # Only the heavy environment has it.

    return timm.create_model(name, pretrained=True).eval()


def _measure(
    model: torch.nn.Module, calibration: list[torch.Tensor], others: list[torch.Tensor]
) -> list[str]:
    fast = octavo.quantize(model, calibration)
    with torch.inference_mode():
        expected, actual = ([main_output(run(x)).numpy() for x in others] for run in (model, fast))
    worst = min(sqnr_db([a], [b]) for a, b in zip(expected, actual, strict=True))
    engine = create_engine(fast.program)
    recomputed = sum(not engine.stays_in_range([x.contiguous().numpy()]) for x in others)
    figures = map(figure, (fast.report.sqnr_db, sqnr_db(expected, actual), worst))
    return [f"{fast.report.int8_fraction:.3f}", *figures, f"{recomputed} of {len(others)}"]


if __name__ == "__main__":
    main()
