"""What version 0.3.0 kept with `torch.save` opens, and gives the bits that it gave then."""

import copy
import pickle
from pathlib import Path

import pinned_models
import pytest
import torch

import octavo

FOLDER = Path(__file__).parent / "pinned"
ANSWERS = torch.load(FOLDER / "answers.pt")


def whole(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_same_bits(model, name):
    for x, expected in ANSWERS[name]:
        assert torch.as_tensor(model(x)).view(torch.int32).equal(expected.view(torch.int32))


@pytest.mark.parametrize(("name", "programs"), [("plain", 1), ("in_parts", 2)])
def test_a_quantized_model_opens_and_can_be_kept_again(name, programs):
    fast = whole(name)
    assert len(fast.programs) == programs
    assert fast.report.int8_fraction == 1
    assert "100.0% of" in str(fast.report)
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same_bits(each, name)


def test_a_quantized_model_can_be_saved_as_a_file(tmp_path):
    whole("plain").save(tmp_path / "model")
    engine = octavo.load(tmp_path / "model")
    assert_same_bits(lambda x: engine(x.numpy()), "plain")


@pytest.mark.parametrize(
    ("name", "build"), [("plain", pinned_models.plain), ("in_parts", pinned_models.InParts)]
)
def test_a_state_dict_loads_into_a_model_that_was_quantized_today(name, build):
    shape = ANSWERS[name][0][0].shape[1:]
    fast = octavo.quantize(build().eval(), [*torch.randn(8, 8, *shape)])
    fast.load_state_dict(torch.load(FOLDER / f"{name}_state.pt"))
    assert_same_bits(fast, name)


def resumed():
    trainable = octavo.prepare_qat(pinned_models.plain(), torch.randn(8, 2, 4, 4))
    trainable.load_state_dict(torch.load(FOLDER / "trainable_state.pt"))
    return trainable


@pytest.mark.parametrize("open_it", [resumed, lambda: whole("trainable")], ids=["state", "pickle"])
def test_a_training_checkpoint_converts_and_trains_on(open_it):
    trainable = open_it()
    assert_same_bits(octavo.convert(trainable), "trainable")
    trainable(ANSWERS["trainable"][0][0]).square().sum().backward()
    assert all(each.grad.any() for each in trainable.parameters() if each.dim() > 1)
