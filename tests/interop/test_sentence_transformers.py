import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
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


def from_file(fast, folder, *texts):
    fast.save(folder / "fast.safetensors")
    tokens = tokenizer()(*texts, padding=True, return_tensors="np")
    return octavo.load(folder / "fast.safetensors")(**tokens)


def test_pooling_that_leaves_the_prompt_out_goes_into_no_file(fast, tmp_path):
    for write in (fast.save, lambda path: octavo.export_onnx(fast, path)):
        with pytest.raises(octavo.OctavoError, match="leaves its prompt out"):
            write(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def truncated(model):
    own = copy.deepcopy(model)
    own[1].include_prompt, own.truncate_dim, own.default_prompt_name = True, 8, "query"
    return octavo.quantize(own, TEXTS)


def test_the_saved_file_gives_what_encode_gives_and_names_its_prompt(truncated, tmp_path):
    prompted = ["very bad " + text for text in UNSEEN]
    embeddings = from_file(truncated, tmp_path, prompted)["sentence_embedding"]
    assert embeddings.shape == (4, 8)
    assert sqnr_db([truncated.encode(UNSEEN)], [embeddings]) > 30
    settings = octavo.load(tmp_path / "fast.safetensors").program.metadata["text"]
    assert (settings["prompt"], settings["max_tokens"]) == ("very bad ", 512)
    assert truncated.encode(UNSEEN, truncate_dim=12).shape == (4, 12)


def doubled(_module, _args, features):
    features["sentence_embedding"] = 2 * features["sentence_embedding"]


@pytest.mark.parametrize(
    "change",
    [
        lambda fast: setattr(fast, "truncate_dim", 4),
        lambda fast: fast.pop(3),
        lambda fast: fast[2].linear.weight.data.neg_(),
        lambda fast: fast.register_forward_hook(doubled),
    ],
)
def test_a_change_that_the_file_would_lack_is_refused(truncated, change, tmp_path):
    change(changed := pickle.loads(pickle.dumps(truncated)))
    with pytest.raises(octavo.OctavoError, match="does not answer as its quantized network"):
        changed.save(tmp_path / "model")


@pytest.mark.parametrize(("labels", "activation"), [(1, None), (3, None), (3, torch.tanh)])
def test_a_cross_encoder_keeps_predict_rank_and_its_activation(labels, activation, tmp_path):
    network = bert(transformers.BertForSequenceClassification, num_labels=labels)
    model = CrossEncoder(saved(network, tmp_path), activation_fn=activation)
    fast = octavo.quantize(model, list(zip(TEXTS, reversed(TEXTS), strict=True)))
    pairs = [("good film", text) for text in UNSEEN[:2]]
    assert fast.report.int8_fraction > 0.5
    for options in ({}, {"activation_fn": torch.nn.Identity()}):
        expected = model.predict(pairs, **options)
        np.testing.assert_allclose(fast.predict(pairs, **options), expected, atol=0.08)
    scores = from_file(fast, tmp_path, ["good film"] * 2, UNSEEN[:2])["scores"]
    np.testing.assert_allclose(scores, fast.predict(pairs).reshape(2, labels), atol=1e-5)
    if labels == 1:
        assert len(fast.rank("good film", UNSEEN, top_k=2)) == 2


def test_a_saved_sparse_encoder_keeps_its_limit_on_active_dimensions(tmp_path):
    model = SparseEncoder(saved(bert(transformers.BertForMaskedLM), tmp_path), max_active_dims=3)
    fast = octavo.quantize(model, TEXTS)
    embeddings = from_file(fast, tmp_path, UNSEEN)["sentence_embedding"]
    assert np.count_nonzero(embeddings, axis=1).max() == 3
    np.testing.assert_allclose(embeddings, fast.encode(UNSEEN).to_dense(), atol=1e-5)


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
