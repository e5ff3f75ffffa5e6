import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_hub import bert

import octavo
from benchmarks.scoring import sqnr_db
from benchmarks.tasks import DEMO_TEXT
from benchmarks.workloads import MINILM
from octavo.program.file import read_program

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def save_text_model(model):
    model.save_pretrained("tiny")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("tiny")
    rows = (f"{'very ' * (n % 40)}good film;bad {'film ' * (n % 3)}" for n in range(0, 90, 7))
    Path("pairs.csv").write_text("Text;Reply\n" + "\n".join(rows))


@pytest.fixture
def classifier(run):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        num_hidden_layers=1,
        max_position_embeddings=24,
        id2label={0: "no", 1: "yes"},
        **SMALL,
    )
    save_text_model(transformers.BertForSequenceClassification(config))


def test_a_folder_brings_its_class_tokenizer_and_labels(run, classifier, tmp_path):
    made = run(
        f"quantize {tmp_path}/tiny/ --calibration pairs.csv --column text --column reply -o x"
    )
    assert made.status == 0
    program = read_program("x")
    assert program.interface.signature.output_names == ("logits",)
    assert (program.metadata["source"], program.metadata["labels"]) == ("tiny", ["no", "yes"])
    assert "13 pairs of texts of up to 24 tokens" in made.out
    assert str(tmp_path).encode() not in Path("x").read_bytes()


def test_an_encoder_decoder_gets_inputs_for_its_decoder(run):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=len(WORDS), d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2
    )
    config.decoder_start_token_id = 0
    save_text_model(transformers.T5ForConditionalGeneration(config))
    assert "decoder_input_ids: int64" in run("quantize tiny --calibration pairs.csv -o x").out


def test_a_folder_brings_its_image_processor(run, refusal, photos):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained("tiny")
    assert "Cannot load an image processor" in refusal("quantize tiny --calibration photos -o x")
    assert "Give a folder of images" in refusal("quantize tiny --calibration my_models.py -o x")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    Path("tiny/preprocessor_config.json").write_text(json.dumps(settings))
    assert run("quantize tiny --calibration photos -o x").status == 0
    assert read_program("x").metadata["labels"] == []
    assert octavo.load("x")(np.zeros((3, 3, 16, 16), np.float32))["logits"].shape == (3, 2)


def test_the_float_weights_are_never_overwritten(refusal, classifier):
    command = "quantize tiny --calibration pairs.csv -o tiny/model.safetensors"
    assert "will not be overwritten" in refusal(command)


def test_an_incomplete_folder_is_refused(refusal, classifier, photos):
    assert "Give a text file" in refusal("quantize tiny --calibration photos -o x")
    command = "quantize tiny --calibration pairs.csv -o x"
    for path in Path("tiny").glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer files" in refusal(command)
    config = Path("tiny/config.json")
    config.write_text(config.read_text().replace("ForSequenceClassification", "ForMaskedLM"))
    assert "which would be random" in refusal(command)
    Path("tiny/model.safetensors").write_bytes(b"cut")
    assert "Cannot load the model tiny" in refusal(command)


@pytest.fixture
def sentence_model(run):
    save_text_model(bert(transformers.BertModel))
    parts = modules.Transformer("tiny", max_seq_length=20), modules.Pooling(32, "max")
    parts += modules.Dense(32, 16), modules.Normalize()
    options = {"prompts": {"query": "bad "}, "default_prompt_name": "query", "truncate_dim": 12}
    (model := SentenceTransformer(modules=parts, **options)).save("sentences")
    return model


def test_a_sentence_model_gives_its_embedding_after_the_networks_outputs(run, sentence_model):
    made = run("quantize sentences --calibration pairs.csv -o x")
    assert "up to 20 tokens" in made.out
    assert "prompt: 'bad '" in made.out
    texts = ["good film", "very very bad film"]
    tokens = sentence_model.preprocess(texts, prompt="bad ")
    inputs = [tokens[name] for name in ("input_ids", "attention_mask", "token_type_ids")]
    outputs = octavo.load("x")(*(x.numpy() for x in inputs))
    with torch.no_grad():
        expected = dict(sentence_model[0].model(*inputs))
    expected["sentence_embedding"] = sentence_model.encode(texts)
    assert list(outputs) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    for name, values in outputs.items():
        assert sqnr_db([np.asarray(expected[name])], [values]) > 20
    assert "sentence_embedding" in run("compare sentences x --data pairs.csv").out


def test_a_sentence_model_that_no_file_can_hold_is_refused(refusal, sentence_model):
    command = "quantize sentences --calibration pairs.csv -o x"
    sentence_model[1].include_prompt = False
    sentence_model.save("sentences")
    assert "leaves its prompt out" in refusal(command)
    listing = Path("sentences/modules.json")
    listing.write_text(json.dumps([*json.loads(listing.read_text()), {"type": "custom.Head"}]))
    assert "custom.Head, and code from a repository is never run" in refusal(command)


def test_minilm_from_the_hub(run):
    shutil.copy(DEMO_TEXT, "sentences.txt")
    made = run(f"quantize {MINILM} --calibration sentences.txt --samples 32 -o x")
    assert made.status == 0
    assert MINILM in made.out
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = ["Where is the nearest station?", "The kettle has boiled, so let us have some tea."]
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    with torch.inference_mode():
        expected = transformers.AutoModel.from_pretrained(MINILM)(**tokens).last_hidden_state
    states, real = octavo.load("x")(**tokens)["last_hidden_state"], tokens["attention_mask"] == 1
    assert sqnr_db([expected[real].numpy()], [states[real].numpy()]) > 20
    embeddings = octavo.load("x")(**tokens)["sentence_embedding"].numpy()
    assert sqnr_db([SentenceTransformer(MINILM).encode(texts)], [embeddings]) > 20
