"""Quantize MiniLM on a few sentences, then compare it with the float model on others."""

import time
import timeit
from pathlib import Path

import rich
import torch
import transformers

import octavo

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def embed(encoder, tokens):
    """One vector a sentence: the mean of its tokens."""
    mask = tokens["attention_mask"].unsqueeze(-1)
    return (encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)


def milliseconds(encoder, tokens):
    time.sleep(0.1)  # Lets the other model's idle threads stop spinning.
    return 1000 * min(timeit.repeat(lambda: encoder(**tokens), number=10, repeat=5)) / 10


transformers.logging.disable_progress_bar()
model = transformers.AutoModel.from_pretrained(NAME)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
sentences = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
batches = [
    tokenizer(sentences[start : start + 8], padding=True, return_tensors="pt")
    for start in range(0, len(sentences), 8)
]
*calibration, unseen = batches

print(f"Quantizing {NAME}\n")
fast = octavo.quantize(model, calibration)
rich.print(fast.report)

with torch.inference_mode():
    cosine = torch.cosine_similarity(embed(model, unseen), embed(fast, unseen)).min()
    print(f"\nOn unseen sentences, the embeddings match float to a cosine of {cosine:.4f} or more.")
    long_text = tokenizer(" ".join(sentences), truncation=True, max_length=128, return_tensors="pt")
    slow, quick = milliseconds(model, long_text), milliseconds(fast, long_text)
    print(
        f"128 tokens: float {slow:.1f} ms, int8 {quick:.1f} ms, {slow / quick:.1f} times as fast."
    )
