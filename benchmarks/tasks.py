"""The samples that a model is calibrated and judged on, and the metric that judges it.

With a data folder, a task reads its public data set. Without one it uses the demo's sentences or
synthetic images, and has no metric. Calibration and evaluation never share a sample.
"""

import csv
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from octavo.interop.calibration.images import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    normalized_pixels,
    open_image,
)
from octavo.interop.models.hub import load_tokenizer, ready_for_batches

Batch = dict[str, torch.Tensor]

CALIBRATION_SAMPLES = 64
DEMO_TEXT = Path(__file__).parent.parent / "examples" / "sentences.txt"


class Split(NamedTuple):
    calibration: Sequence[Any]
    evaluation: Sequence[Any]
    answers: Sequence[float] = ()


class Task(ABC):
    metric_name: str
    usual_size: int
    """Tokens in a row, or pixels along an image's side."""

    def __init__(self, data: Path | None) -> None:
        self.data = data

    def calibration(self, batch_size: int = 8) -> list[Batch]:
        return self._batches(self._split.calibration, batch_size)

    def evaluation(self, batch_size: int = 1, limit: int | None = None) -> list[Batch]:
        return self._batches(self._split.evaluation[:limit], batch_size)

    @abstractmethod
    def full_batch(self, batch_size: int, size: int) -> Batch:
        """Evaluation samples of exactly this size, with no padding."""

    @abstractmethod
    def metric(self, outputs: Sequence[np.ndarray]) -> float:
        """Score the outputs of `evaluation()`. Needs the data folder."""

    @cached_property
    def _split(self) -> Split:
        if self.data:
            return self._read(self.data)
        samples = self._stand_ins()
        cut = len(samples) * 3 // 4
        return Split(samples[:cut], samples[cut:])

    @abstractmethod
    def _read(self, data: Path) -> Split: ...

    @abstractmethod
    def _stand_ins(self) -> Sequence[Any]: ...

    @abstractmethod
    def _encode(self, samples: Sequence[Any]) -> Batch: ...

    def _batches(self, samples: Sequence[Any], size: int) -> list[Batch]:
        return [self._encode(samples[i : i + size]) for i in range(0, len(samples), size)]


class TextTask(Task):
    usual_size = 128

    def __init__(self, data: Path | None, repository: str) -> None:
        super().__init__(data)
        self.repository = repository

    @cached_property
    def tokenizer(self) -> Any:
        return ready_for_batches(load_tokenizer(self.repository), self.repository)

    def full_batch(self, batch_size: int, size: int) -> Batch:
        words = " ".join(self._split.evaluation).split()
        rows = [
            " ".join(words[(row * size + i) % len(words)] for i in range(size))
            for row in range(batch_size)
        ]
        return self._encode(rows, size)

    def _stand_ins(self) -> Sequence[str]:
        return DEMO_TEXT.read_text(encoding="utf-8").splitlines()

    def _encode(self, samples: Sequence[str], length: int | None = None) -> Batch:
        tokens = self.tokenizer(
            list(samples),
            padding=True,
            truncation=True,
            max_length=length or self.usual_size,
            return_tensors="pt",
        )
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}


class Sentiment(TextTask):
    metric_name = "SST-2 accuracy"

    def _read(self, data: Path) -> Split:
        train, dev = (
            _rows(data / "sst2" / name, delimiter="\t", quoting=csv.QUOTE_NONE)[1:]
            for name in ("train.tsv", "dev.tsv")
        )
        labels = [int(label) for _, label in dev]
        return Split([text for text, _ in _spread(train)], [text for text, _ in dev], labels)

    def metric(self, outputs: Sequence[np.ndarray]) -> float:
        return _percent_right(outputs, self._split.answers)


class Similarity(TextTask):
    metric_name = "STS-B Spearman"

    def _read(self, data: Path) -> Split:
        pairs = _rows(data / "stsb" / "dev.csv")
        calibration = [first for first, _, _ in _spread(pairs)]
        pairs = [pair for pair in pairs if not set(pair[:2]) & set(calibration)]
        similarities = [float(pair[2]) for pair in pairs]
        return Split(calibration, [text for pair in pairs for text in pair[:2]], similarities)

    def metric(self, outputs: Sequence[np.ndarray]) -> float:
        from scipy.stats import spearmanr  # The tests use this module without the bench extra.

        embeddings = np.concatenate([tokens.mean(axis=1) for tokens in outputs])
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        cosines = (embeddings[::2] * embeddings[1::2]).sum(axis=1)
        return 100 * float(spearmanr(cosines, self._split.answers).statistic)


class LanguageModelling(TextTask):
    metric_name = "perplexity"
    EVALUATION_SAMPLES = 32  # Each has 26 MB of logits.

    def _read(self, data: Path) -> Split:
        lines = (data / "wikitext2" / "valid.txt").read_text(encoding="utf-8").splitlines()
        paragraphs = [line for line in lines if len(line.split()) >= self.usual_size]
        half = len(paragraphs) // 2
        evaluation = _spread(paragraphs[half:], self.EVALUATION_SAMPLES)
        return Split(_spread(paragraphs[:half]), evaluation)

    def metric(self, outputs: Sequence[np.ndarray]) -> float:
        losses = [
            torch.nn.functional.cross_entropy(
                torch.tensor(logits[0, :-1]), batch["input_ids"][0, 1:], reduction="none"
            )
            for logits, batch in zip(outputs, self.evaluation(), strict=True)
        ]
        return float(torch.cat(losses).mean().exp())


class ImageClassification(Task):
    metric_name = "top-1"
    usual_size = 224

    def __init__(
        self,
        data: Path | None,
        mean: tuple[float, ...] = IMAGENET_MEAN,
        deviation: tuple[float, ...] = IMAGENET_DEVIATION,
    ) -> None:
        super().__init__(data)
        self.mean, self.deviation = mean, deviation

    def full_batch(self, batch_size: int, size: int) -> Batch:
        images = self._split.evaluation
        return self._encode([images[i % len(images)] for i in range(batch_size)], size)

    def metric(self, outputs: Sequence[np.ndarray]) -> float:
        return _percent_right(outputs, self._split.answers)

    def _read(self, data: Path) -> Split:
        rows = _rows(data / "images" / "labels.csv")[1:]
        files = [data / "images" / name for name, _ in rows]
        labels = [int(label) for _, label in rows[CALIBRATION_SAMPLES:]]
        return Split(files[:CALIBRATION_SAMPLES], files[CALIBRATION_SAMPLES:], labels)

    def _stand_ins(self) -> list[Image.Image]:
        return [synthetic_image(seed, self.usual_size) for seed in range(32)]

    def _encode(self, samples: Sequence[Path | Image.Image], side: int | None = None) -> Batch:
        side = side or self.usual_size
        pictures = [open_image(x) if isinstance(x, Path) else x for x in samples]
        pixels = normalized_pixels(pictures, side, side, self.mean, self.deviation)
        return {"pixel_values": torch.from_numpy(pixels)}


class ImageFeatures(ImageClassification):
    metric_name = "nearest neighbour"

    def metric(self, outputs: Sequence[np.ndarray]) -> float:
        """The share of images whose most alike other image has their label."""
        features = np.concatenate([tokens[:, 0] for tokens in outputs])
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        nearest = (features @ features.T - 2 * np.eye(len(features))).argmax(axis=1)
        labels = np.array(self._split.answers)
        return 100 * float(np.mean(labels[nearest] == labels))


def synthetic_image(seed: int, side: int) -> Image.Image:
    """Noise at every scale, stronger at the coarse ones, as in a photograph."""
    random = np.random.default_rng(seed)
    pixels = np.full((side, side, 3), 128.0)
    for cells in (2, 4, 8, 16, 32, 64, 128):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        pixels += (np.asarray(noise.resize((side, side))) - 128.0) * cells**-0.35
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _rows(path: Path, **dialect: Any) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **dialect))


def _spread(samples: list[Any], count: int = CALIBRATION_SAMPLES) -> list[Any]:
    """Samples taken at even steps, since neighbours in a file tend to be alike."""
    return samples[:: max(1, len(samples) // count)][:count]


def _percent_right(logits: Iterable[np.ndarray], labels: Sequence[float]) -> float:
    return 100 * float(np.mean(np.concatenate(list(logits)).argmax(axis=1) == labels))
