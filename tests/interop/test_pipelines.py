import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from tiny_hub import SMALL, TEXTS, bert, tokenized, tokenizer
from transformers import pipeline

import octavo
from benchmarks.tasks import synthetic_image
from octavo.api.hosts import open_host

UNSEEN = ["bad film very good", "film", "good " * 30]


def assert_alike(actual, expected):
    """The same nesting, labels and spans, with numbers that are close."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, float | np.floating):
        assert actual == pytest.approx(expected, abs=0.1)
    else:
        assert actual == expected


@pytest.fixture(scope="module")
def classifier():
    model = bert(transformers.BertForSequenceClassification, id2label={0: "no", 1: "entailment"})
    model.config.label2id = {"no": 0, "entailment": 1}
    return model, octavo.quantize(model, tokenized())


@pytest.mark.parametrize("batch_size", [1, 2])
def test_text_classification(classifier, batch_size, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    slow, fast = (pipeline("text-classification", x, tokenizer=tokenizer()) for x in classifier)
    assert_alike(fast(UNSEEN, batch_size=batch_size), slow(UNSEEN))
    assert repr(fast) == repr(slow)
    assert "not supported" not in caplog.text


def test_zero_shot_classification(classifier):
    slow, fast = (
        pipeline("zero-shot-classification", x, tokenizer=tokenizer()) for x in classifier
    )
    assert_alike(fast("good film", ["bad"]), slow("good film", ["bad"]))


@pytest.mark.parametrize(
    ("task", "kind", "texts", "options"),
    [
        ("token-classification", "BertForTokenClassification", UNSEEN[:2], {"batch_size": 2}),
        ("feature-extraction", "BertModel", UNSEEN, {}),
        ("fill-mask", "BertForMaskedLM", ["good [MASK] film"], {"top_k": 1}),
    ],
)
def test_other_text_tasks(task, kind, texts, options):
    model = bert(getattr(transformers, kind))
    both = model, octavo.quantize(model, tokenized())
    slow, fast = (pipeline(task, x, tokenizer=tokenizer()) for x in both)
    assert_alike(fast(texts, **options), slow(texts, **options))


def test_a_whole_image_pipeline_is_quantized_from_its_own_inputs():
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, num_hidden_layers=1, initializer_range=0.2, **SMALL
    )
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    slow = pipeline("image-classification", model, image_processor=processor)
    images = [synthetic_image(seed, 40) for seed in range(11)]
    fast = octavo.quantize(slow, images[:8])
    assert slow.model is model
    assert fast.report.int8_fraction > 0.5
    assert_alike(fast(images[8:], batch_size=2), slow(images[8:]))
    rebuilt = pipeline("image-classification", fast.model, image_processor=processor)
    assert rebuilt(images[8:]) == fast(images[8:])
    with pytest.raises(octavo.OctavoError, match="cannot take the calibration samples"):
        octavo.quantize(slow, [3])


def test_it_passes_for_the_float_model(classifier):
    model, fast = classifier
    batch = tokenized(TEXTS[:3])[0]
    expected = fast(**batch)
    assert type(expected) is type(model(**batch))
    assert (fast.config, fast.dtype, fast.num_labels) == (model.config, model.dtype, 2)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(twin) is type(fast)
        twin = twin.to("cpu").eval().half().train()
        given = twin(**batch, return_dict=True, use_cache=False, output_attentions=False)
        assert torch.equal(given.logits, expected.logits)


def test_what_it_cannot_do_is_explained(classifier, tmp_path):
    _, fast = classifier
    with pytest.raises(octavo.OctavoError, match="output_hidden_states"):
        fast(**tokenized()[0], output_hidden_states=True)
    with pytest.raises(octavo.OctavoError, match=r"save\(path\)"):
        fast.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="runs on the CPU"):
        fast.to("meta")
    with pytest.raises(octavo.OctavoError, match=r'load\(path, device="vulkan"\)'):
        fast.to("vulkan")
    with pytest.raises(octavo.OctavoError, match="model` of a pipeline"):
        octavo.profile(pipeline("text-classification", fast, tokenizer=tokenizer()), TEXTS)


def test_generating_is_refused():
    model = bert(transformers.BertLMHeadModel, is_decoder=True)
    fast = octavo.quantize(model, tokenized())
    with pytest.raises(octavo.OctavoError, match="key-value cache"):
        pipeline("text-generation", fast, tokenizer=tokenizer())("good")
    with pytest.raises(octavo.OctavoError, match="key-value cache"):
        octavo.quantize(pipeline("text-generation", model, tokenizer=tokenizer()), TEXTS)


def test_calls_from_elsewhere_are_not_taken_for_calibration(classifier):
    class Busy(transformers.TextClassificationPipeline):
        def preprocess(self, *args, **kwargs):
            classifier[0](input_ids=torch.zeros(5, 3, dtype=torch.int64))
            return super().preprocess(*args, **kwargs)

    hosted = open_host(Busy(model=classifier[0], tokenizer=tokenizer()), UNSEEN)
    assert [len(call.kwargs["input_ids"]) for call in hosted.batches] == [1] * len(UNSEEN)
