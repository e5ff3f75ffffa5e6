"""Hugging Face models that are small enough to quantize in a second or two."""

import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXTS = [f"{'very ' * (n % 7)}{WORDS[5 + n % 2]} {'film ' * (n % 3)}" for n in range(16)]


def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def bert(kind, **settings):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.2, **SMALL, **settings
    )
    return kind(config).eval()


def tokenized(texts=TEXTS, size=4):
    chunks = (texts[start : start + size] for start in range(0, len(texts), size))
    return [tokenizer()(chunk, padding=True, return_tensors="pt") for chunk in chunks]
