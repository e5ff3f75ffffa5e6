import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from small_models import Model, batches, with_linear
from tiny_hub import bert, tokenized
from torch import nn

import octavo
from benchmarks.scoring import sqnr_db

SMALL_WEIGHTS = octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True, quant_min=-7, quant_max=7)
FOUR_BITS = octavo.QConfig(activation=octavo.MinMaxObserver(quant_max=15), weight=SMALL_WEIGHTS)
UINT8 = octavo.DTypeConfig(
    input_dtype=octavo.quint8,
    output_dtype=octavo.quint8,
    weight_dtype=octavo.qint8,
    bias_dtype=octavo.qint32,
)
NPU = octavo.BackendConfig(
    name="npu",
    configs=[
        octavo.BackendPatternConfig(pattern=pattern, dtype_configs=[UINT8])
        for pattern in (nn.Linear, nn.Conv2d, (nn.Conv2d, nn.BatchNorm2d, nn.ReLU))
    ],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    def body(m, x):
        x = m.pool(m.stem(x))
        x = torch.cat([(m.block(x) + x).relu(), m.up(x)[..., :4, :4]], 1)
        return m.head(m.norm(m.last(x).mean((2, 3))))

    return Model(
        body,
        stem=nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        pool=nn.MaxPool2d(2),
        block=nn.Conv2d(32, 32, 1),
        up=nn.ConvTranspose2d(32, 8, 2, groups=2),
        last=nn.Conv2d(40, 64, 1),
        norm=nn.LayerNorm(64),
        head=nn.Linear(64, 10),
    )


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
    for x in data:
        optimizer.zero_grad()
        (model(x) - x[:, 0, 0, :1]).square().mean().backward()
        optimizer.step()


def agreement_db(trainable, fast, x):
    return sqnr_db([trainable.eval()(x).detach().numpy()], [fast(x).numpy()])


def test_training_recovers_the_loss_on_handwritten_digits():
    run = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "qat.py"))
    exact, before, after = (run["accuracy"](run[x]) for x in ("model", "untrained", "fast"))
    assert exact - before > 2
    assert exact - after < (exact - before) / 2
    same = run["predictions"](run["fast"]) == run["predictions"](run["trainable"])
    assert same.float().mean() > 0.995


@pytest.mark.parametrize(("qconfig", "backend"), [(None, "cpu"), (FOUR_BITS, "cpu"), (None, NPU)])
def test_every_parameter_learns_and_the_converted_model_matches(qconfig, backend):
    model, data = network(), batches(4, 3, 8, 8, count=6)
    original = copy.deepcopy(model.state_dict())
    trainable = octavo.prepare_qat(model, 100 * torch.randn(1, 3, 8, 8), qconfig, backend)
    before = copy.deepcopy(dict(trainable.named_parameters()))
    train(trainable, data)
    assert [name for name, x in trainable.named_parameters() if x.equal(before[name])] == []
    assert any("log_gain" in name for name in before)
    assert not any("running" in name for name in trainable.state_dict())
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)
    x, fast = torch.randn(16, 3, 8, 8), octavo.convert(trainable)
    in_float = sqnr_db([trainable.observed()(x).numpy()], [fast(x).numpy()])
    assert agreement_db(trainable, fast, x) > in_float + 20


def test_ranges_come_from_the_first_training_batch_unless_others_were_given():
    model, loud, x = network().eval(), 100 * torch.randn(1, 3, 8, 8), torch.randn(8, 3, 8, 8)
    expected = [model(x).detach().numpy()]
    measured, given = (octavo.prepare_qat(model, loud, other_batches=more) for more in ([], [x]))
    assert sqnr_db(expected, [measured(x).detach().numpy()]) > 30
    assert sqnr_db(expected, [given(x).detach().numpy()]) < 20


def test_it_starts_where_refine_ended():
    data = batches(4, 3, 8, 8, count=8)
    refined = octavo.refine(octavo.prepare(network(), data[0]), data, min_sqnr_db=45)
    fast = octavo.convert(refined)
    assert "int16" in {layer.precision for layer in fast.report.layers}
    trainable = octavo.prepare_qat(refined)
    assert agreement_db(trainable, fast, data[0]) > 60
    train(trainable.train(), data, torch.optim.SGD(trainable.parameters(), 0.01, momentum=0.9))
    assert agreement_db(trainable, octavo.convert(trainable), data[0]) > 60
    assert torch.equal(octavo.convert(refined)(data[0]), fast(data[0]))


def test_training_resumes_from_a_state_dict_a_copy_or_a_pickle(tmp_path):
    data = batches(4, 3, 8, 8, count=4)
    trainable = octavo.prepare_qat(network(), data[0])
    train(trainable, data[:2])
    torch.save(trainable.state_dict(), tmp_path / "state.pt")
    resumed = octavo.prepare_qat(network(), torch.zeros(1, 3, 8, 8))
    resumed.load_state_dict(torch.load(tmp_path / "state.pt"))
    all_four = trainable, resumed, copy.deepcopy(trainable), pickle.loads(pickle.dumps(trainable))
    for each in all_four:
        train(each, data[2:])
    first, *others = (octavo.convert(each)(data[0]) for each in all_four)
    assert all(map(first.equal, others))


def test_a_hugging_face_model_gives_its_loss_and_keeps_frozen_parameters():
    model = bert(transformers.BertForSequenceClassification)
    model.bert.embeddings.requires_grad_(False)
    batch = {**tokenized()[0], "labels": torch.tensor([0, 1, 1, 0])}
    trainable = octavo.prepare_qat(model, batch)
    assert not any("embeddings" in name for name, _ in trainable.named_parameters())
    first = trainable(**batch).loss
    assert first.item() == pytest.approx(model(**batch).loss.item(), rel=0.05)
    first.backward()
    torch.optim.SGD(trainable.parameters(), 0.01).step()
    assert trainable(**batch).loss < first
    del batch["labels"]
    logits = trainable(**batch).logits.detach()
    torch.testing.assert_close(octavo.convert(trainable)(**batch).logits, logits, atol=0.01, rtol=0)
    on_meta = trainable.eval().to("meta")
    assert on_meta(**batch).logits.is_meta


def test_misuse_is_explained():
    x = torch.randn(2, 16)
    trainable = octavo.prepare_qat(nn.Linear(16, 4), x)
    branching = with_linear(lambda m, x: m.first(x) if x.sum() > 0 else m.second(x))
    with torch.no_grad():
        next(trainable.parameters()).fill_(torch.nan)
    for call, cause in (
        (lambda: octavo.prepare_qat(nn.Linear(16, 4)), "needs an example"),
        (lambda: octavo.prepare_qat(branching, x), "one graph"),
        (lambda: octavo.prepare_qat(octavo.prepare(nn.Linear(16, 4), x), x), "nothing else"),
        (lambda: octavo.quantize(trainable, [x]), "octavo.convert"),
        (lambda: octavo.convert(trainable), "diverged"),
        (lambda: trainable(x[:, :3]), "axis 1"),
    ):
        with pytest.raises(octavo.OctavoError, match=cause):
            call()


def test_an_attribute_or_a_hook_that_the_graph_would_ignore_is_refused():
    model = with_linear(lambda m, x: m.first(x) * m.gain + m.shifts[0], gain=2.0, shifts=[1.0])
    trainable, x = octavo.prepare_qat(model, torch.randn(4, 16)), torch.randn(4, 16)
    for each in (trainable, copy.deepcopy(trainable)):
        for name, value in (("gain", 3.0), ("first", nn.Identity())):
            with pytest.raises(octavo.OctavoError, match=f"{name} cannot change"):
                setattr(each, name, value)
    trainable.gain, trainable.epoch = 2.0, 1
    hook = trainable.register_forward_hook(lambda *seen: 2 * seen[-1])
    with hook, pytest.raises(octavo.OctavoError, match="has a hook"):
        octavo.convert(trainable)
    trainable.shifts[0] = 5.0
    for use in (lambda: trainable(x), lambda: octavo.convert(trainable)):
        with pytest.raises(octavo.OctavoError, match="shifts cannot change"):
            use()
