import gc
import weakref

import pytest
import torch
import transformers
from small_models import Model, assert_within_25_db, with_linear
from tiny_hub import bert, tokenized
from torch import nn

import octavo
from octavo.interop.torch_compile import backend  # test_installing.py finds it by its name.

pytestmark = pytest.mark.filterwarnings("error:A region of the model")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    reports = []
    options["on_report"] = reports.append
    return torch.compile(model.eval(), backend=backend, dynamic=dynamic, options=options), reports


def assert_quantized(fast, model, x):
    actual, expected = fast(x), model(x)
    assert_within_25_db(actual, expected)
    assert not torch.allclose(actual, expected)


@pytest.mark.parametrize(("dynamic", "compilations"), [(None, 2), (True, 1)])
def test_new_sizes_and_scales_need_no_calibration(dynamic, compilations):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Linear(8, 4), nn.LayerNorm(4))
    fast, reports = compiled(model, dynamic)
    for batch, gain in ((2, 0), (2, 1), (5, 1000), (7, 1e-3)):
        assert_quantized(fast, model, gain * torch.randn(batch, 3, 10))
    assert len(reports) == compilations
    precisions = {layer.name: layer.precision for layer in reports[0].layers}
    assert (precisions["0"], precisions["2"]) == ("float", "int8")


def test_a_transformer_keeps_its_output_class():
    model = bert(transformers.BertModel)
    fast, reports = compiled(model, dynamic=True)
    with torch.inference_mode():
        for batch in tokenized(size=3)[:3]:
            assert_within_25_db(fast(**batch).last_hidden_state, model(**batch).last_hidden_state)
    (report,) = reports
    wide = {x.op for x in report.layers if x.multiply_adds and x.precision != "int8"}
    assert wide == {"scaled_dot_product_attention"} and 0.9 < report.int8_fraction < 1


def test_modules_that_share_a_graph_keep_their_own_weights_across_graph_breaks():
    def body(m, x):
        x = m.first(x)
        return m.second(x if x.sum() > 0 else -x)

    model = nn.Sequential(with_linear(body), with_linear(body))
    fast, reports = compiled(model)
    for _ in range(2):
        assert_quantized(fast, model, torch.rand(64, 16))
    assert len(reports) >= 4


def test_new_weights_are_noticed_and_old_ones_are_let_go():
    model, x = nn.Linear(16, 8), torch.randn(4, 16)
    fast, reports = compiled(model)
    for _ in range(2):
        model.load_state_dict(nn.Linear(16, 8).state_dict())
        assert_quantized(fast, model, x)
    first = weakref.ref(reports.pop())
    model.weight = nn.Parameter(torch.randn(8, 16))
    assert_quantized(fast, model, x)
    torch.compiler.reset()
    gc.collect()
    assert first() is None


def test_a_floor_raises_the_precision():
    model, x = nn.Linear(64, 8), torch.randn(32, 64)
    x[:, 0], model.weight.data[:, 0] = 300, 0
    fast, reports = compiled(model, min_sqnr_db=30)
    assert_quantized(fast, model, x)
    assert reports[0].layers[0].precision == "int16"


def count_after_a_break(m, x):
    y, count = m.first(x), m.count[:1]
    torch._dynamo.graph_break()
    count.add_(1)
    return y


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda m, x: m.first(x.mul_(2)), "writes to its input"),
        (lambda m, x: (m.first(x), x[0]), "view of its input"),
        (lambda m, x: (m.first(x), x.chunk(2)[0]), "view of its input"),
        (count_after_a_break, "view of its input"),
        (lambda m, x: m.first(x) * m.count.add_(1), "changes its attribute .*count"),
        (lambda m, x: nn.functional.dropout(m.first(x), 1e-9), "random"),
    ],
)
def test_a_region_with_side_effects_stays_in_pytorch(body, cause):
    results = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model, x = Model(body, first=nn.Linear(16, 16)), torch.ones(2, 16)
        model.register_buffer("count", torch.ones(1))
        if is_compiled:
            with pytest.warns(UserWarning, match=cause):
                results.append((compiled(model)[0](x), x, model.count))
        else:
            results.append((model(x), x, model.count))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_gradients_and_unknown_options_are_refused():
    fast, _ = compiled(nn.Linear(16, 8))
    with pytest.raises(octavo.OctavoError, match="prepare_qat"):
        fast(torch.randn(4, 16)).sum().backward()
    with pytest.raises(Exception, match="does not know floor"):
        compiled(nn.Linear(3, 3), floor=3)[0](torch.ones(3))


def test_a_reset_lets_go_of_what_was_made_for_a_living_model():
    model = nn.Linear(16, 8)
    fast, reports = compiled(model)
    fast(torch.randn(4, 16))
    made = weakref.ref(reports.pop())
    torch.compiler.reset()
    gc.collect()
    assert made() is None


@torch.inference_mode()
def test_new_weights_are_noticed_in_a_model_made_in_inference_mode():
    model, x = nn.Linear(16, 8), torch.randn(4, 16)
    fast, reports = compiled(model)
    for _ in range(2):
        model.load_state_dict(nn.Linear(16, 8).state_dict())
        assert_quantized(fast, model, x)
        fast(x)
    assert len(reports) == 2


@torch.no_grad()
def test_a_state_that_each_call_replaces_is_not_compiled_for_ever():
    def body(m, x):
        m.state = m.first(x) + m.state
        return m.state

    model, x = with_linear(body), torch.randn(4, 16)
    model.state = torch.zeros(4, 16)
    fast, reports = compiled(model)
    with pytest.warns(UserWarning, match="keep changing"):
        for count in range(1, 11):
            assert_within_25_db(fast(x), count * model.first(x))
    assert len(reports) == 8


@pytest.mark.parametrize("dynamic", [None, True])
def test_code_after_a_break_finds_the_strides_of_pytorch(dynamic):
    def body(m, x):
        left, right = m.first(x).chunk(2, -1)
        turned = (left * 2).transpose(1, 2)
        torch._dynamo.graph_break()
        return turned.transpose(1, 2).view(-1, 8) + left.flatten(0, 1) + right.flatten(0, 1)

    model = with_linear(body)
    assert_quantized(compiled(model, dynamic)[0], model, torch.randn(2, 5, 16))


@torch.no_grad()
def test_a_write_after_a_break_reaches_the_tensor_behind_a_view():
    def body(m, x):
        whole = m.first(x)
        part = whole[:, :2]
        torch._dynamo.graph_break()
        part.zero_()
        return whole

    with pytest.warns(UserWarning, match="two views of one tensor"):
        assert not compiled(with_linear(body))[0](torch.randn(4, 16))[:, :2].any()
    at_the_end = with_linear(lambda m, x: (y := m.first(x), y[:, 0]))
    fast, reports = compiled(at_the_end)
    fast(torch.randn(4, 16))
    assert len(reports) == 1
