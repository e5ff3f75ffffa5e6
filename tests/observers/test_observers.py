import numpy as np
import pytest
import torch

import octavo
from octavo import (
    KLObserver,
    L2Observer,
    MinMaxObserver,
    MovingAverageObserver,
    OctavoError,
    PercentileObserver,
    qint8,
)

MERGE_EXACTLY = [MinMaxObserver, PercentileObserver, L2Observer, KLObserver]
EVERY_KIND = pytest.mark.parametrize("kind", [*MERGE_EXACTLY, MovingAverageObserver])
AXES = pytest.mark.parametrize("axis", [None, 1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fed(observer, *batches):
    for batch in batches:
        assert observer(batch) is batch
    return observer


def assert_same_params(a, b):
    torch.testing.assert_close(a.calculate_qparams(), b.calculate_qparams(), rtol=0, atol=0)


def squared_error(x, observer):
    scale, zero_point, dtype, low, high, _ = observer.qparams()
    y = octavo.fake_quantize_per_tensor(x, scale, zero_point, dtype, quant_min=low, quant_max=high)
    return (x - y).square().sum()


@AXES
@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("dtype", "limits"),
    [
        ("quint8", {}),
        ("quint8", {"quant_min": 0, "quant_max": 127}),
        ("qint8", {}),
        ("qint8", {"quant_min": -127, "quant_max": 127}),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_min_max_parameters_equal_torch_ao(dtype, limits, symmetric, moving, axis):
    ao = pytest.importorskip("torch.ao.quantization.observer")
    name = "MovingAverage" * moving + "PerChannel" * bool(axis) + "MinMaxObserver"
    scheme = f"per_{'channel' if axis else 'tensor'}_{'symmetric' if symmetric else 'affine'}"
    for _ in range(25):
        size, offset = 10 ** torch.empty(()).uniform_(-6, 6), torch.randn(3, 1) * 3
        batches = [(torch.randn(2, 3, 5) + offset) * size for _ in range(3)]
        settings = {"eps": 2**-12, **limits}
        theirs = getattr(ao, name)(
            dtype=getattr(torch, dtype),
            qscheme=getattr(torch, scheme),
            **settings | ({"ch_axis": axis} if axis else {}),
        )
        for batch in batches:
            theirs(batch)
        kind = MovingAverageObserver if moving else MinMaxObserver
        ours = fed(kind(dtype=dtype, symmetric=symmetric, axis=axis, **settings), *batches)
        for got, want in zip(ours.calculate_qparams(), theirs.calculate_qparams(), strict=True):
            assert got.tolist() == want.tolist()


@pytest.mark.parametrize("percentile", [90, 99.9, 100])
def test_percentile_is_near_the_exact_one_even_beside_a_huge_outlier(percentile):
    x = torch.cat([torch.randn(100_000), torch.tensor([1e5])])
    low, high = fed(PercentileObserver(percentile=percentile), *x.split(30_000)).range()
    expected = np.percentile(x, [100 - percentile, percentile])
    assert [low.item(), high.item()] == pytest.approx(expected, rel=0.01)
    _, peak = fed(PercentileObserver(percentile=percentile, symmetric=True), x).range()
    assert peak.item() == pytest.approx(np.percentile(x.abs(), percentile), rel=0.01)


@pytest.mark.parametrize("settings", [{"quant_max": 15}, {"dtype": qint8, "symmetric": True}])
@pytest.mark.parametrize("shape", [torch.clone, torch.relu, torch.nn.functional.gelu])
def test_l2_is_within_a_quarter_db_of_a_search_over_the_data(shape, settings):
    x = shape(torch.distributions.Laplace(0, 1).sample((20_000,)))
    errors, pinned = [], MinMaxObserver(**settings)
    for low in torch.linspace(0.3, 1, 8) * x.min():
        for high in torch.linspace(0.3, 1, 15) * x.max():
            pinned.pin(low, high)
            errors.append(squared_error(x, pinned))
    assert squared_error(x, fed(L2Observer(**settings), x)) <= 10**0.025 * min(errors)


@pytest.mark.parametrize("shape", [torch.clone, torch.relu, lambda x: x.sort().values])
def test_a_large_tensor_is_sampled_but_its_tails_are_exact(shape):
    x = shape(torch.randn(1_000_003))
    whole, in_pieces = fed(L2Observer(), x), fed(L2Observer(), *x.split(100_000))
    tails = slice(-60, None)  # The last half octave, beyond 3.4 standard deviations.
    assert torch.equal(whole.counts[..., tails], in_pieces.counts[..., tails])
    assert whole.counts.sum() == pytest.approx(len(x), rel=0.001)
    assert whole.qparams().scale == pytest.approx(in_pieces.qparams().scale, rel=0.01)
    high = fed(PercentileObserver(percentile=90), x).range()[1].item()
    assert high == pytest.approx(np.percentile(x, 90), rel=0.01)


def test_kl_drops_an_outlier_but_keeps_common_values():
    x = torch.randn(100_000)
    _, high = fed(KLObserver(), x, torch.tensor([500.0])).range()
    assert x.max() <= high < 40
    assert fed(KLObserver(quant_max=15), torch.randint(4, (9999,))).range()[1] == 3


@pytest.mark.parametrize("kind", [PercentileObserver, L2Observer, KLObserver])
def test_each_channel_gets_its_own_range(kind):
    gains = torch.tensor([2.0**-20, 1, 2.0**20, 0])
    x = torch.randn(4000, 1) * gains
    low, high = fed(kind(axis=1, quant_max=15), x).range()
    assert 1.5 < high[1] <= x[:, 1].max()
    for end in (low, high):
        torch.testing.assert_close(end, end[1] * gains, atol=0, rtol=1e-6)


@AXES
@pytest.mark.parametrize("kind", MERGE_EXACTLY)
def test_merging_and_order_change_nothing(kind, axis):
    batches = [torch.zeros(5, 3), *(torch.randn(500, 3) * size for size in (1e-9, 30, 1))]
    whole = fed(kind(axis=axis), *batches)
    first, second = fed(kind(axis=axis), *batches[:2]), fed(kind(axis=axis), *batches[:1:-1])
    merged = kind(axis=axis).merge(first).merge(kind(axis=axis)).merge(second)
    torch.testing.assert_close(merged.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert_same_params(first, fed(kind(axis=axis), *batches[:2]))


def test_moving_averages_merge_by_their_batch_counts():
    first = fed(MovingAverageObserver(), *[torch.tensor([-1.0, 1.0])] * 3)
    second = fed(MovingAverageObserver(), torch.tensor([-5.0, 9.0]))
    assert first.merge(second).range() == (-2, 3)


@AXES
@EVERY_KIND
def test_state_stays_one_size_and_survives_a_state_dict(kind, axis):
    observer, sizes = kind(axis=axis), set()
    for step in range(1, 20):
        observer(torch.randn(step, 3, requires_grad=True) * 3**step)
        sizes.add(sum(each.numel() for each in observer.buffers()))
    assert len(sizes) == 1
    restored = observer.fresh()
    assert not restored.calibrated
    restored.load_state_dict(observer.state_dict())
    assert_same_params(restored, observer)


@EVERY_KIND
def test_odd_data(kind):
    observer = fed(kind(), torch.empty(0), np.float64([0, np.inf, -np.inf]))
    assert observer.qparams().scale == np.float32(observer.eps)
    assert np.isfinite(fed(kind(), torch.tensor([3e38, -3e38])).qparams().scale)
    with pytest.raises(OctavoError, match="NaN"):
        observer(torch.tensor([1.0, np.nan]))
    with pytest.raises(OctavoError, match="No data"):
        kind().qparams()


def test_misuse():
    for call, message in [
        (lambda: MinMaxObserver(quant_max=256), r"within 0\.\.255"),
        (lambda: MinMaxObserver(eps=0), "eps"),
        (lambda: PercentileObserver(percentile=0.99), "as 99.99"),
        (lambda: MovingAverageObserver(averaging_constant=0), "averaging_constant"),
        (lambda: octavo.FixedObserver(scale=1, zero_point=-1), "zero_point"),
        (lambda: octavo.DynamicObserver(dtype=octavo.quint8), "Use qint8"),
        (lambda: MinMaxObserver().merge(MinMaxObserver(dtype=qint8)), "settings must agree"),
        (lambda: fed(MinMaxObserver(axis=2), torch.ones(2)), "axis 2"),
        (lambda: fed(L2Observer(axis=0), torch.ones(2), torch.ones(3)), "had 2 channels"),
    ]:
        with pytest.raises(OctavoError, match=message):
            call()


def test_an_observer_with_state_of_its_own_must_say_how_to_merge():
    class LastBatch(octavo.Observer):
        def update(self, rows):
            self.last = rows.amin(1), rows.amax(1)

        def range(self):
            return self.last

    observer = fed(LastBatch(), torch.tensor([900.0]), torch.tensor([255.0]))
    assert observer.qparams().scale == 1
    with pytest.raises(OctavoError, match="absorb"):
        observer.merge(fed(LastBatch(), torch.tensor([2000.0])))
    assert observer.high == 900


@EVERY_KIND
def test_any_numpy_array_is_observed_and_misuse_is_explained(kind):
    with pytest.raises(OctavoError, match="No data"):
        kind().range()
    with pytest.raises(OctavoError, match=r"no setting qscheme\. Use symmetric"):
        kind(qscheme=torch.per_tensor_symmetric)
    with pytest.raises(OctavoError, match="real numbers"):
        kind()("text")
    backwards = np.broadcast_to(np.arange(5.0)[::-1], (2, 5))
    assert fed(kind(), backwards).high == 4


def test_own_parameters_keep_to_the_settings():
    class Halved(MinMaxObserver):
        def calculate_qparams(self):
            scales, zero_points = super().calculate_qparams()
            return scales / 2, zero_points + 1

    x = torch.tensor([[0.0, 255.0], [0.0, 0.0]])
    params = fed(Halved(axis=0, eps=0.25), x).qparams()
    assert (params.scale.tolist(), params.zero_point.tolist()) == ([0.5, 0.25], [1, 1])
    with pytest.raises(OctavoError, match="must give the zero point 128"):
        fed(Halved(symmetric=True), x).qparams()


def test_a_subclasss_own_counters_do_not_stop_a_merge():
    class Counting(MinMaxObserver):
        count = 0

        def reset(self):
            super().reset()
            self.count = 0

        def update(self, rows):
            self.count += rows.numel()

        def absorb(self, other):
            self.count += other.count

    assert fed(Counting(), torch.ones(2)).merge(fed(Counting(), torch.ones(3))).count == 5
