import numpy as np
import pytest
import torch
from torch import nn

from octavo import OctavoError
from octavo.interop.calibration.batches import make_batches
from octavo.interop.calibration.encoders import choose_encoder
from octavo.interop.calibration.samples import read_samples
from octavo.interop.models.source import ModelSource

ROWS = np.arange(30.0).reshape(10, 3)


class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x


@pytest.fixture
def batches(tmp_path):
    def batches(*unnamed, columns=(), fixed_sizes=(), **named):
        np.savez(tmp_path / "a.npz", *unnamed, **named)
        samples = read_samples(tmp_path / "a.npz", columns)
        source = ModelSource(Masked(), "masked", fixed_sizes=fixed_sizes)
        return list(make_batches(source, choose_encoder(samples, source), len(samples)))

    return batches


def test_arrays_go_to_the_parameters_of_their_names(batches):
    first, second = batches(labels=ROWS[:, 0], mask=ROWS > 4, x=ROWS.astype(">f8"))
    assert first.keys() == {"x", "mask"}
    assert (first["x"].dtype, first["mask"].dtype) == (torch.float32, torch.bool)
    np.testing.assert_array_equal(torch.cat([first["x"], second["x"]]), ROWS)


def test_other_names_go_by_position_where_the_order_is_known(batches):
    for found in (batches(ROWS), batches(a=ROWS), batches(b=-ROWS, a=ROWS, columns=["a"])):
        np.testing.assert_array_equal(found[0][0], ROWS[:8])
    assert batches(ROWS, mask=ROWS)[0].keys() == {"x", "mask"}
    with pytest.raises(OctavoError, match="named b, a, but the model takes x, mask"):
        batches(b=-ROWS, a=ROWS)


def test_no_array_is_dropped_for_its_letter_case_or_once_it_is_chosen(batches):
    for first, _ in (batches(X=ROWS, Mask=-ROWS), batches(b=-ROWS, a=ROWS, columns=["a", "b"])):
        np.testing.assert_array_equal(first["x"], ROWS[:8])
        np.testing.assert_array_equal(first["mask"], -ROWS[:8])
    assert batches(x=ROWS, b=ROWS, columns=["x", "b"])[0].keys() == {"x", "mask"}
    with pytest.raises(OctavoError, match="named a, b, c, but the model takes x, mask"):
        batches(a=ROWS, b=ROWS, c=ROWS, columns=["a", "b", "c"])


def test_a_fixed_batch_size_is_kept(batches):
    assert [len(batch["x"]) for batch in batches(x=ROWS, fixed_sizes=(4, 3))] == [4, 4]
    with pytest.raises(OctavoError, match="exactly 16 samples"):
        batches(x=ROWS, fixed_sizes=(16, 3))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no samples"),
        ({"x": ROWS[:0]}, "no samples"),
        ({"x": ROWS, "mask": ROWS[:4]}, "x has 10, mask has 4"),
        ({"x": np.array(["a", "b"])}, "x is <U1"),
        ({"x": np.array([[1], None], dtype=object)}, "other than arrays of numbers"),
    ],
)
def test_unusable_arrays_are_refused(batches, arrays, message):
    with pytest.raises(OctavoError, match=message):
        batches(**arrays)


def test_an_npy_file_is_one_array_and_a_cut_file_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    np.testing.assert_array_equal(
        read_samples(tmp_path / "a.npy", limit=5).named["arr_0"], ROWS[::2]
    )
    np.savez(tmp_path / "a.npz", ROWS)
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:99])
    with pytest.raises(OctavoError, match="damaged"):
        read_samples(tmp_path / "a.npz")
