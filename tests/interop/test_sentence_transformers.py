import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_hub import TEXTS, bert, tokenizer

import octavo
from benchmarks.scoring import sqnr_db

pytestmark = pytest.mark.xdist_group("sentence-transformers")

UNSEEN = ["bad film very good", "film", "", "good " * 40]


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = saved(bert(transformers.BertModel), tmp_path_factory.mktemp("encoder"))
    parts = modules.Transformer(folder), modules.Pooling(32, include_prompt=False)
    parts += modules.Dense(32, 16), modules.Normalize()
    return SentenceTransformer(modules=parts, prompts={"query": "very bad "}, device="cpu")


@pytest.fixture(scope="module")
def fast(model):
    return octavo.quantize(model, iter(TEXTS))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 1},
        {"prompt_name": "query"},
        {"prompt": "film film ", "truncate_dim": 8, "normalize_embeddings": True},
        {"convert_to_tensor": True},
        {"output_value": "token_embeddings"},
    ],
)
def test_encode_keeps_its_options(model, fast, options):
    expected, actual = model.encode(UNSEEN, **options), fast.encode(UNSEEN, **options)
    assert type(actual) is type(expected)
    assert sqnr_db([*map(np.asarray, expected)], [*map(np.asarray, actual)]) > 25


def test_it_is_a_quantized_copy(model, fast):
    assert type(fast) is SentenceTransformer
    assert isinstance(model[0].model, transformers.BertModel)
    assert "0.model.encoder.layer.0.output.dense" in [x.name for x in fast.report.layers]
    assert fast.get_embedding_dimension() == 16
    assert fast.encode_query("film").shape == (16,)
    assert octavo.compare(model, fast, UNSEEN).outputs[0].sqnr_db > 25
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        np.testing.assert_array_equal(twin.to("cpu").encode(UNSEEN), fast.encode(UNSEEN))
        twin.max_seq_length = 4
        np.testing.assert_array_equal(twin.encode("good " * 9), fast.encode("good good"))


def test_padding_is_skipped(fast):
    steps = [step for step in fast[0].model.program.steps if "encoder.layer" in step.name]
    assert {step.live is not None for step in steps if step.kind == "product"} == {True}


def test_the_saved_file_gives_sentence_embeddings(fast, tmp_path):
    fast.save(tmp_path / "model.safetensors")
    tokens = tokenizer()(UNSEEN, padding=True, return_tensors="np")
    embeddings = octavo.load(tmp_path / "model.safetensors")(**tokens)["sentence_embedding"]
    assert sqnr_db([fast.encode(UNSEEN)], [embeddings]) > 30


def test_a_cross_encoder_keeps_predict_and_rank(tmp_path):
    model = CrossEncoder(
        saved(bert(transformers.BertForSequenceClassification, num_labels=1), tmp_path)
    )
    fast = octavo.quantize(model, list(zip(TEXTS, reversed(TEXTS), strict=True)))
    pairs = [("good film", text) for text in UNSEEN]
    assert fast.report.int8_fraction > 0.5
    np.testing.assert_allclose(fast.predict(pairs), model.predict(pairs), atol=0.02)
    assert len(fast.rank("good film", UNSEEN, top_k=2)) == 2


def test_bad_input_is_explained(model, fast, tmp_path):
    for samples, cause in (("one text", "must be a list"), ([], "empty"), ([None], "NoneType")):
        with pytest.raises(octavo.OctavoError, match=cause):
            octavo.quantize(model, samples)
    with pytest.raises(octavo.OctavoError, match="quantized already"):
        octavo.quantize(fast, TEXTS)
    with pytest.raises(octavo.OctavoError, match="Hugging Face folder"):
        fast.save_pretrained(tmp_path)
    with pytest.raises(octavo.OctavoError, match="starts with a Normalize"):
        octavo.quantize(SentenceTransformer(modules=[modules.Normalize()]), [torch.ones(2)])


def test_a_module_that_reads_every_layer_gets_them(tmp_path):
    network = bert(transformers.BertModel)
    network.config.output_hidden_states = True
    layers = modules.WeightedLayerPooling(32, network.config.num_hidden_layers, layer_start=0)
    parts = modules.Transformer(saved(network, tmp_path)), layers, modules.Pooling(32)
    model = SentenceTransformer(modules=parts, device="cpu")
    assert sqnr_db([model.encode(UNSEEN)], [octavo.quantize(model, TEXTS).encode(UNSEEN)]) > 25
