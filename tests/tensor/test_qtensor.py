import pickle

import numpy as np
import pytest
import torch

import octavo
from octavo import OctavoError, qint8, qint32, quint8

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
PER_TENSOR = octavo.quantize_per_tensor(X, 0.02, 120, quint8)
PER_CHANNEL = octavo.quantize_per_channel(X, [0.02, 0.05, 0.3], [1, -2, 3], 1, qint8)
BOTH = pytest.mark.parametrize("q", [PER_TENSOR, PER_CHANNEL], ids=["tensor", "channel"])


@pytest.mark.parametrize(("dtype", "name"), [(quint8, "uint8"), (qint8, "int8"), (qint32, "int32")])
def test_int_repr_is_a_copy_in_the_storage_type_and_the_inputs_kind(dtype, name):
    for x, storage in ((X, np.dtype(name)), (torch.tensor(X), getattr(torch, name))):
        q = octavo.quantize_per_tensor(x, 0.1, 60, dtype)
        integers = q.int_repr()
        assert type(integers) is type(q.dequantize()) is type(x)
        assert integers.dtype == storage
        integers[...] = 0
        assert q.int_repr().all()


def test_getters():
    assert (PER_TENSOR.q_scale(), PER_TENSOR.q_zero_point()) == (np.float32(0.02), 120)
    assert PER_CHANNEL.q_per_channel_axis() == 1
    assert PER_CHANNEL.q_per_channel_zero_points().tolist() == [1, -2, 3]
    PER_CHANNEL.q_per_channel_scales()[:] = 9
    np.testing.assert_array_equal(PER_CHANNEL.q_per_channel_scales(), np.float32([0.02, 0.05, 0.3]))
    with pytest.raises(OctavoError, match="q_per_channel_scales"):
        PER_CHANNEL.q_scale()
    with pytest.raises(OctavoError, match="q_scale"):
        PER_TENSOR.q_per_channel_scales()


@BOTH
@pytest.mark.parametrize(
    "key",
    [
        1,
        (1, 2, 3),
        np.s_[:, 1],
        np.s_[:, ::-1],
        np.s_[None, ..., 1:2, None, 2],
        np.s_[:, 3:],
        np.s_[:0],
        np.s_[:0, 1],
        np.s_[:, [2, 0, 2]],
        np.s_[[1, 0], :, [3, 1]],
        np.s_[:, []],
        X > 0,
    ],
    ids=lambda key: repr(key)[:40],
)
def test_indexing_commutes_with_dequantizing(q, key):
    assert q[key].shape == X[key].shape
    np.testing.assert_array_equal(q[key].dequantize(), q.dequantize()[key])


def test_indexing_keeps_the_channel_axis_unless_it_picks_one_channel():
    assert PER_CHANNEL[0, 1:2].q_per_channel_axis() == 0
    assert PER_CHANNEL[:, 1].q_zero_point() == -2
    assert PER_CHANNEL[:, torch.tensor([2, 0])].q_per_channel_zero_points().tolist() == [3, 1]
    assert [row.shape for row in PER_CHANNEL] == [(3, 4)] * 2
    with pytest.raises(OctavoError, match="several axes"):
        PER_CHANNEL[:, [[0, 1], [1, 2]]]


@BOTH
def test_layout_changes_commute_with_dequantizing(q):
    floats = q.dequantize()
    for changed, expected in [
        (q.transpose(1, -1), floats.swapaxes(1, 2)),
        (q.permute(1, 2, 0), floats.transpose(1, 2, 0)),
        (q.T, floats.T),
        (q.reshape(1, 2, 3, -1, 2), floats.reshape(1, 2, 3, 2, 2)),
        (q.T.reshape((2, 2, 3, 2)), floats.T.reshape(2, 2, 3, 2)),
        (q[:, :1].reshape(8), floats[:, 0].reshape(8)),
    ]:
        np.testing.assert_array_equal(changed.dequantize(), expected, strict=True)


def test_bad_layout_changes():
    with pytest.raises(OctavoError, match="split or merge axis 1"):
        PER_CHANNEL.reshape(3, 2, 4)
    with pytest.raises(OctavoError, match=r"\(2, 3, 4\)"):
        PER_TENSOR.reshape(5)
    with pytest.raises(OctavoError, match="once"):
        PER_TENSOR.permute(0, 1, 1)


def test_from_integers_copies_and_checks():
    integers = torch.tensor([[0, 255]], dtype=torch.uint8)
    q = octavo.from_integers(integers, [0.5, 2], [1, 250], axis=1)
    integers.zero_()
    assert (q.dtype, q.dequantize().tolist()) == (quint8, [[-0.5, 10]])
    for bad in ([300], [1.5]):
        with pytest.raises(OctavoError, match=r"within 0\.\.255"):
            octavo.from_integers(bad, 1.0, 0, quint8)


def test_repr_shows_values_and_parameters():
    q = octavo.quantize_per_tensor([0.5, -1.0], 0.1, 20)
    assert repr(q) == "QTensor([ 0.5, -1. ], shape=(2,), dtype=quint8, scale=0.1, zero_point=20)"
    assert "axis=1, scales=[0.02, 0.05, 0.3 ], zero_points=[ 1, -2,  3]" in repr(PER_CHANNEL)


@BOTH
def test_pickles(q):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())


@BOTH
def test_misuse_is_explained(q):
    with pytest.raises(OctavoError, match="out of bounds") as caught:
        q[9]
    assert isinstance(caught.value, IndexError)
    with pytest.raises(OctavoError, match="dequantize"):
        np.asarray(q)


def test_numpy_integers_and_torch_devices_mean_what_plain_ones_do():
    assert PER_CHANNEL[np.int64(0), 1:2].is_per_channel
    q = octavo.quantize_per_tensor(X, 0.02, 120, quint8, device=torch.device("cpu"))
    np.testing.assert_array_equal(q.int_repr(), PER_TENSOR.int_repr())


@pytest.mark.parametrize("eps", [0, -1, float("nan")])
def test_choose_qparams_checks_eps(eps):
    with pytest.raises(OctavoError, match="eps"):
        octavo.choose_qparams(np.zeros(3), eps=eps)
