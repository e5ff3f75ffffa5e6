"""Real models from end to end, calibrated on the demo's sentences or on synthetic images."""

import numpy as np
import pytest
import torch

import octavo
from benchmarks.same_bits import differences, unseen_batches
from benchmarks.scoring import sqnr_db
from benchmarks.workloads import main_output, workload

FLOOR_DB, WORST_DB = 25, 20
SHRINK = torch.nn.AvgPool2d(2)


def on_one_worker(name):
    return pytest.param(name, marks=pytest.mark.xdist_group(name))


@pytest.fixture(
    scope="module", params=[*map(on_one_worker, ["minilm", "distilbert", "resnet18", "resnet50"])]
)
def subject(request):
    return workload(request.param)


@pytest.fixture(scope="module")
def fast(subject):
    if subject.is_text:
        return octavo.quantize(subject.model, subject.task.calibration())
    batches = [SHRINK(batch["pixel_values"]) for batch in subject.task.calibration()]
    return octavo.quantize(subject.model, batches)


@pytest.fixture
def batch(subject):
    return subject.task.full_batch(2, 12 if subject.is_text else 64)


def outputs(model, batch):
    with torch.inference_mode():
        result = main_output(model(**batch))
    if result.ndim == 3:  # Nothing reads the states of padding.
        result = result[batch["attention_mask"].bool()]
    return result.numpy()


def test_nearly_all_work_is_int8(fast):
    assert fast.report.int8_fraction >= 0.95
    assert fast.report.sqnr_db >= FLOOR_DB and fast.report.worst_sqnr_db >= WORST_DB


def test_the_floor_holds_on_samples_that_calibration_did_not_have(subject, fast):
    batches = subject.task.evaluation(4)
    if not subject.is_text:
        batches = [{name: SHRINK(x) for name, x in batch.items()} for batch in batches]
    expected = [outputs(subject.model, batch) for batch in batches]
    assert sqnr_db(expected, [outputs(fast, batch) for batch in batches]) >= FLOOR_DB


def test_no_step_is_left_to_pytorch(fast, batch, tmp_path):
    fast.save(tmp_path / "model.safetensors")
    engine = octavo.load(tmp_path / "model.safetensors")
    from_file = main_output(engine(**{name: x.numpy() for name, x in batch.items()}))
    np.testing.assert_array_equal(from_file, main_output(fast(**batch)).numpy())


def test_is_close_to_float_on_padded_batches_and_unseen_sizes(subject, fast):
    task = subject.task
    if subject.is_text:
        groups = [task.evaluation(5), task.evaluation(1), [task.full_batch(4, 77)]]
        assert not groups[0][0]["attention_mask"].all()
    else:
        oblong = {"pixel_values": task.full_batch(3, 150)["pixel_values"][..., :101]}
        groups = [[oblong], [task.full_batch(1, 97)]]
    for batches in groups:
        expected = [outputs(subject.model, batch) for batch in batches]
        assert sqnr_db(expected, [outputs(fast, batch) for batch in batches]) >= WORST_DB


def test_a_sample_does_not_depend_on_its_batch_or_its_padding(subject, fast):
    batch = unseen_batches(subject)[0]
    alone = []
    for row in range(3):
        length = int(batch["attention_mask"][row].sum()) if subject.is_text else None
        alone.append(outputs(fast, {name: x[row : row + 1, :length] for name, x in batch.items()}))
    np.testing.assert_array_equal(np.concatenate(alone), outputs(fast, batch))


def test_every_engine_gives_the_same_bits(subject, fast):
    assert differences(fast.program, unseen_batches(subject)) == []


def test_empty_calibration_is_refused(subject):
    with pytest.raises(octavo.OctavoError, match=r"(?i)calibration"):
        octavo.quantize(subject.model, iter([]))


def test_a_wrong_shape_or_dtype_is_refused_by_name(fast, batch):
    name, tensor = next(iter(batch.items()))
    other_kind = tensor.long() if tensor.is_floating_point() else tensor.float()
    for wrong in (tensor[0], tensor[:, :2], other_kind):
        with pytest.raises(octavo.OctavoError, match=name):
            fast(**batch | {name: wrong})


def test_a_bad_value_is_refused_by_name(subject, fast, batch):
    before = outputs(fast, batch)
    name, tensor = next(iter(batch.items()))
    for value in (-1, subject.model.config.vocab_size) if subject.is_text else (torch.nan,):
        spoiled = batch | {name: tensor.clone()}
        spoiled[name].view(-1)[5] = value
        with pytest.raises(octavo.OctavoError, match=name):
            fast(**spoiled)
        with pytest.raises(octavo.OctavoError, match=name):
            octavo.quantize(subject.model, [spoiled])
    np.testing.assert_array_equal(outputs(fast, batch), before)
