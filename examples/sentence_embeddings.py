"""Quantize a SentenceTransformer from a list of strings."""

from pathlib import Path

from sentence_transformers import SentenceTransformer

import octavo

sentences = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
model = octavo.quantize(model, sentences)

embeddings = model.encode(["A dog runs on the beach.", "A puppy by the sea.", "Taxes are due."])
print(model.similarity(embeddings[:1], embeddings[1:]))
