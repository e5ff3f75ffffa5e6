import copy

import pytest
import torch
from small_models import Model, assert_within_25_db
from torch import nn

from octavo.interop.checksums import Checksums
from octavo.interop.torch_compile import backend

pytestmark = pytest.mark.filterwarnings("error:A region of the model")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(model):
    reports = []
    options = {"on_report": reports.append}
    return torch.compile(model.eval(), backend=backend, options=options), reports


def train(model, optimizer, x):
    with torch.enable_grad():
        model(x).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def through_numpy(model, x):
    model[0].weight.detach().numpy()[:] *= -1


def new_data(model, x):
    model[0].weight.data = torch.randn(32, 32)


CHANGES = [
    lambda model, x: train(model, torch.optim.Adam(model.parameters(), 0.1, fused=True), x),
    lambda model, x: model.train()(x * 9 + 5),
    lambda model, x: model[0].weight.data.mul_(2),
    lambda model, x: model[0].weight.data.copy_(model[0].weight.flip(0)),
    lambda model, x: model[0].weight.data[16:].zero_(),
    lambda model, x: model[0].bias.data.add_(1),
    through_numpy,
    new_data,
]


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_follows_a_change(change):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)), torch.randn(8, 32)
    fast, reports = compiled(model)
    fast(x)
    change(model, x)
    model.eval()
    assert_within_25_db(fast(x), model(x))
    assert len(reports) == 2


def test_a_fused_step_on_one_row_is_seen_and_that_of_another_model_is_not():
    model, ids = nn.Sequential(nn.Embedding(4000, 32), nn.Linear(32, 32)), torch.tensor([2345])
    fast, reports = compiled(model)
    other = copy.deepcopy(model)
    fast(ids)
    for trained, compilations in ((other, 1), (model, 2)):
        train(trained, torch.optim.SGD(trained[0].parameters(), 3.0, fused=True), ids)
        assert_within_25_db(fast(ids), model(ids))
        assert len(reports) == compilations


def test_one_changed_value_is_seen_within_a_call_for_each_512_bytes():
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    fast, reports = compiled(model)
    fast(x)
    model.weight.data[41, 13] = 3.0
    for _ in range(model.weight.nbytes // 512):
        result = fast(x)
    assert_within_25_db(result, model(x))
    assert len(reports) == 2


@pytest.mark.parametrize("size", [1, 3, 127, 128, 129, 511, 512, 513, 3000, 6 * 512])
def test_checksums_cover_each_byte_of_a_tensor_and_none_beside_it(size):
    memory = torch.randint(256, (size + 2,), dtype=torch.uint8)
    for place in {0, 1, size, size + 1, *torch.randint(size, (20,)).tolist()}:
        in_samples, whole = (Checksums([torch.ones(0), memory[1:-1]]) for _ in range(2))
        memory[place] ^= 128
        found = [in_samples.differ(0.0) for _ in range(-(-size // 512))]
        assert found[-1] == whole.differ(1.0) == (0 < place <= size)


def test_checksums_cover_a_view_to_its_last_value():
    matrix = torch.randn(50, 40)
    checksums = Checksums([matrix.T[::2], matrix[0, :1].expand(10**6)])
    assert not checksums.differ(1.0)
    matrix[-1, -2] = 0
    assert checksums.differ(1.0)


def in_unlike_units():
    model, units = nn.Linear(32, 16), torch.ones(32)
    units[5] = 1e-4
    model.weight /= units
    return model, torch.randn(32, 32) * units


def with_a_loud_idle_feature():
    model, x = nn.Linear(32, 16), torch.randn(32, 32)
    model.weight[:, 3], x[:, 3] = 0, 500
    return model, x


def with_a_level_in_each_row():
    model = nn.Linear(32, 16, bias=False)
    model.weight -= model.weight.mean(1, keepdim=True)
    return nn.Sequential(model, nn.LayerNorm(16)), torch.randn(32, 1) + torch.randn(32, 32) / 300


@pytest.mark.parametrize(
    "build", [in_unlike_units, with_a_loud_idle_feature, with_a_level_in_each_row]
)
def test_no_warm_up_hides_an_input_that_int8_gets_wrong(build, recwarn):
    model, x = build()
    fast, reports = compiled(model)
    for fill in (torch.randn_like,) * 30 + (torch.zeros_like,):
        fast(fill(x))
    assert [report.int8_fraction for report in reports] == [1]
    for _ in range(2):
        assert_within_25_db(fast(x), model(x))


def test_decisions_are_checked_too():
    layer, x = in_unlike_units()
    model = Model(lambda m, x: m.layer(x).argmax(1), layer=layer)
    fast, _ = compiled(model)
    fast(torch.zeros_like(x))
    with pytest.warns(UserWarning, match="of its decisions"):
        assert torch.equal(fast(x), model(x))


def test_a_single_score_near_zero_leaves_the_region_in_int8():
    model = nn.Linear(32, 1, bias=False)
    fast, reports = compiled(model)
    x, (direction,) = torch.randn(1, 32), nn.functional.normalize(model.weight)
    across = x - 0.9999 * (x @ direction) * direction
    for each in (direction[None], across, 2 * direction[None]):
        assert_within_25_db(fast(each), model(each))
    assert not torch.equal(fast(direction[None]), model(direction[None]))
    assert len(reports) == 1


def test_usual_calls_seldom_run_in_pytorch(monkeypatch):
    fast, _ = compiled(nn.Linear(32, 32))
    for _ in range(100):
        fast(torch.randn(16, 32))
    call, runs = torch.fx.GraphModule._call_impl, []
    monkeypatch.setattr(
        torch.fx.GraphModule, "_call_impl", lambda *args: runs.append(1) or call(*args)
    )
    for _ in range(1100):
        fast(torch.randn(16, 32))
    assert 1 <= len(runs) <= 10
