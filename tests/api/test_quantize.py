"""`quantize`, its stages and the module that they return."""

import copy
import dataclasses
import inspect
import math
import pickle
from collections import UserDict

import pytest
import torch
from small_models import assert_near, assert_within_25_db, batches
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import octavo
from octavo import OctavoError
from octavo.api import batches as reading
from octavo.graph.capture.calls import Forward


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    details: dict


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 16), nn.Linear(16, 8)
        self.config = {"labels": 8}

    def forward(self, ids, weights, labels=None, *, squash=False):
        scores = self.head(self.table(ids) * weights[..., None])
        return Result(scores.tanh() if squash else scores, {"rows": len(ids), "loss": labels})


def draw(batch=8, length=6):
    return {"ids": torch.randint(40, (batch, length)), "weights": torch.rand(batch, length)}


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    model, data = Tagger(), [draw() for _ in range(4)]
    return model, data, octavo.quantize(model, iter(data))


def test_the_result_is_called_like_the_model(tagger):
    model, _, fast = tagger
    batch = draw(3, 11)
    result = fast(batch["ids"], weights=batch["weights"].numpy(), squash=False)
    assert isinstance(result, Result)
    assert result.details == {"rows": 3, "loss": None}
    assert_within_25_db(result.scores, model(**batch).scores)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert fast.config == model.config


def test_the_reported_sqnr_is_that_of_the_engine(tagger):
    model, batch = tagger[0], draw()
    prepared = octavo.prepare(model, batch)
    prepared(**batch)
    fast = octavo.convert(prepared)
    expected, actual = model(**batch).scores.detach(), fast(**batch).scores
    measured = 20 * math.log10(expected.norm() / (expected - actual).norm())
    assert fast.report.sqnr_db == pytest.approx(measured, abs=0.01)


def test_copies_and_files_give_the_same_bits(tagger, tmp_path):
    fast, batch = tagger[2], draw(2, 3)
    expected = fast(**batch).scores
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert torch.equal(other(**batch).scores, expected)
        assert other.report == fast.report
    fast.save(tmp_path / "model.safetensors")
    assert torch.equal(octavo.load(tmp_path / "model.safetensors")(**batch)["scores"], expected)


def test_the_stages_give_what_quantize_gives(tagger):
    model, data, fast = tagger
    prepared = octavo.prepare(model, data[0])
    assert isinstance(prepared, torch.fx.GraphModule)
    for batch in data:
        prepared(**batch)
    reference = octavo.convert_to_reference(octavo.refine(prepared, data))
    staged = octavo.convert(reference)
    assert torch.equal(staged(**data[0]).scores, fast(**data[0]).scores)
    assert staged.report == fast.report
    torch.testing.assert_close(prepared(**data[0]).scores, model(**data[0]).scores)


BAD_INPUTS = {
    "NaN": ({"weights": torch.full((8, 6), math.nan)}, "weights holds NaN"),
    "shape": ({"weights": torch.rand(8, 5)}, r"weights .*shape \(8, 5\)"),
    "dtype": ({"ids": torch.rand(8, 6)}, "ids .*float32"),
    "token id": ({"ids": torch.full((8, 6), 40)}, "ids .*40"),
    "unknown name": ({"wieghts": torch.rand(8, 6)}, "wieghts"),
}


@pytest.mark.parametrize(("change", "message"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_a_bad_input_is_named_at_every_stage(tagger, change, message):
    model, data, fast = tagger
    bad = draw() | change
    with pytest.raises(OctavoError, match=message):
        octavo.quantize(model, [bad, *data])
    with pytest.raises(OctavoError, match=message):
        octavo.quantize(model, [*data, bad])
    with pytest.raises(OctavoError, match=message):
        octavo.prepare(model, data[0])(**bad)
    with pytest.raises(OctavoError, match=message):
        fast(**bad)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nn.Linear(2, 2), [], "calibration data is empty"),
        (nn.Linear(2, 2), [torch.zeros(0, 2)], "calibration data is empty"),
        (nn.Linear(2, 2), None, "must be an iterable"),
        (nn.Linear(2, 2), ["text"], "batch 0: A batch is a str"),
        (
            nn.Linear(2, 2),
            [torch.ones(2), torch.full((2,), math.inf)],
            "batch 1: input holds an inf",
        ),
        (nn.LazyLinear(2), [torch.ones(2)], "parameters without values"),
        (torch.relu, [torch.ones(2)], "must be a torch.nn.Module"),
    ],
)
def test_unusable_arguments_raise(model, data, message):
    with pytest.raises(OctavoError, match=message):
        octavo.quantize(model, data)


def test_convert_needs_a_prepared_model():
    with pytest.raises(OctavoError, match=r"octavo\.prepare"):
        octavo.convert(nn.Linear(2, 2))


def test_every_form_of_batch_is_the_same_call():
    ids, weights = draw().values()

    def reusing_a_buffer():
        yield ids, (buffer := weights.clone())
        buffer.zero_()

    for data in [
        [(ids, weights)],
        [[ids.numpy(), weights.numpy()]],
        [UserDict(weights=weights, ids=ids)],
        [({"ids": ids, "weights": weights}, torch.zeros(8))],
        {"ids": ids, "weights": weights},
        DataLoader(TensorDataset(ids, weights, torch.zeros(8)), batch_size=8),
        reusing_a_buffer(),
    ]:
        forward = Forward.of(Tagger())
        (call,) = reading.Calibration(forward, data).kept
        torch.testing.assert_close(forward.by_name(call), {"ids": ids, "weights": weights})


def test_an_additive_mask_may_hold_minus_infinity():
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    assert len(reading.Calibration(Forward.of(nn.Identity()), [mask]).kept) == 1


def test_batches_beyond_the_memory_limit_are_still_seen(monkeypatch):
    monkeypatch.setattr(reading, "MEMORY_LIMIT", 1)
    model, data = Tagger(), [draw(), draw(), draw() | {"squash": True}]
    assert len(reading.Calibration(Forward.of(model), data).kept) == 1
    fast = octavo.quantize(model, iter(data))
    assert_within_25_db(fast(**data[2]).scores, model(**data[2]).scores)


def test_min_sqnr_db_is_met_or_raises():
    model, data = nn.Linear(64, 64), batches(16, 64)
    assert octavo.quantize(model, data, min_sqnr_db=60).report.sqnr_db >= 60
    coarse = octavo.QConfig(
        activation=octavo.MinMaxObserver(dtype=octavo.quint8),
        weight=octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True),
    )
    with pytest.raises(OctavoError, match="min_sqnr_db"):
        octavo.quantize(model, data, qconfig=coarse, min_sqnr_db=60)


def test_it_works_in_inference_mode_and_prints_nothing(capsys):
    with torch.inference_mode():
        model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8))
        fast = octavo.quantize(model, batches(4, 4, 9))
        assert_near(fast, model, torch.randn(2, 4, 12))
    assert tuple(capsys.readouterr()) == ("", "")
