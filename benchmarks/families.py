"""Models of other families than the raced ones, with inputs for each. Nothing is tuned on them."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from scipy.io import wavfile
from scipy.signal import resample_poly

from benchmarks import tasks
from octavo.interop.models.hub import load_hub_model

SAMPLES = 32
"""Three quarters calibrate, and the others are for evaluation."""
BATCH_SIZE = 2
SPEECH_RATE = 16_000
VOICES = ("en-us", "en-gb+f3", "en-us+m3", "en-gb-scotland+f2")


class Family(NamedTuple):
    repository: str
    encode: Callable[[str, Path | None], list[tasks.Batch]]
    load: Callable[[str], torch.nn.Module] = load_hub_model


def sentences() -> list[str]:
    return tasks.DEMO_TEXT.read_text(encoding="utf-8").splitlines()[:SAMPLES]


def texts(repository: str, _: Path | None) -> list[tasks.Batch]:
    return tasks.Sentiment(None, repository).calibration(BATCH_SIZE)[: SAMPLES // BATCH_SIZE]


def texts_in_and_out(repository: str, data: Path | None) -> list[tasks.Batch]:
    """The decoder reads the same text, one token behind."""
    start = transformers.AutoConfig.from_pretrained(repository).decoder_start_token_id
    return [
        batch
        | {"decoder_input_ids": torch.nn.functional.pad(batch["input_ids"], (1, -1), value=start)}
        for batch in texts(repository, data)
    ]


def images(_: str, data: Path | None) -> list[tasks.Batch]:
    task = tasks.ImageClassification(data)
    return (task.calibration(BATCH_SIZE) + task.evaluation(BATCH_SIZE, 8))[: SAMPLES // BATCH_SIZE]


def waves(repository: str, _: Path | None) -> list[tasks.Batch]:
    """Two seconds of each sentence, or as much as the model wants."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    clips = [speak(text, VOICES[i % len(VOICES)]) for i, text in enumerate(sentences())]
    length = getattr(extractor, "n_samples", 2 * SPEECH_RATE)
    settings = {"padding": "max_length", "max_length": length, "truncation": True}
    return [
        dict(extractor(pair, sampling_rate=SPEECH_RATE, return_tensors="pt", **settings))
        for pair in _in_batches(clips)
    ]


def waves_and_transcripts(repository: str, data: Path | None) -> list[tasks.Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    ids = (
        tokenizer(x, padding=True, return_tensors="pt").input_ids for x in _in_batches(sentences())
    )
    pairs = zip(waves(repository, data), ids, strict=True)
    return [batch | {"decoder_input_ids": tokens} for batch, tokens in pairs]


def speak(text: str, voice: str) -> np.ndarray:
    if not shutil.which("espeak-ng"):
        raise SystemExit("The speech models need espeak-ng to read sentences aloud. Install it.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "speech.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-w", path, "--", text], check=True)
        rate, wave = wavfile.read(path)
    return resample_poly(wave / 2**15, SPEECH_RATE, rate).astype(np.float32)


def detr_without_timm(repository: str) -> torch.nn.Module:
    """Its backbone's weights go into transformers' own ResNet-50, which has other names."""
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.from_pretrained(repository)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(repository, config=config)
    renamings = {
        r"^conv1": "embedder.embedder.convolution",
        r"^bn1": "embedder.embedder.normalization",
        r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
        r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
        r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    weights = {}
    for key, value in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if name := key.partition("conv_encoder.model.")[2]:
            for pattern, replacement in renamings.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = value
    model.model.backbone.model.load_state_dict(weights)
    return model


def _in_batches(samples: Sequence[Any]) -> list[Sequence[Any]]:
    return [samples[i : i + BATCH_SIZE] for i in range(0, len(samples), BATCH_SIZE)]


FAMILIES = {
    "t5": Family("google-t5/t5-small", texts_in_and_out),
    "smollm2": Family("HuggingFaceTB/SmolLM2-135M-Instruct", texts),
    "dinov2": Family("facebook/dinov2-small", images),
    "detr": Family("facebook/detr-resnet-50", images, detr_without_timm),
    "wav2vec2": Family("facebook/wav2vec2-base-960h", waves),
    "whisper": Family("openai/whisper-tiny", waves_and_transcripts),
}
