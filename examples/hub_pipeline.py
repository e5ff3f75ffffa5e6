"""Quantize a Hugging Face pipeline from its own inputs."""

from pathlib import Path

from transformers import pipeline

import octavo

sentences = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()

classify = pipeline(
    "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
)
classify = octavo.quantize(classify, sentences)

print(classify(["A quiet, moving film.", "Two hours that I will not get back."], batch_size=2))
