"""Which tensors the passes quantize."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from pass_checks import (
    backend_of,
    calibrated,
    calls,
    int8_weights,
    is_dequantized,
    layers_of,
    precisions,
    reference_of,
    sqnr_db,
    static,
)
from small_models import Model, assert_same
from torch import nn

import octavo
from octavo import OctavoError, QConfig, QConfigMapping


def conv(inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def trained(norm):
    for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
        tensor.detach().uniform_(0.3, 2)
    return norm


def residual_net():
    def body(m, x):
        x = m.pool(m.stem(x).relu())
        x = (m.norm(m.second(m.first(x).relu())) + x).relu()
        return (m.main(x) + m.down(x)).relu()

    convs = {name: conv() for name in ("stem", "first", "second", "main", "down")}
    return Model(body, pool=nn.MaxPool2d(2), norm=trained(nn.BatchNorm2d(8)), **convs)


def test_a_residual_net_stays_in_bytes_between_its_convolutions():
    observed, x = calibrated(model := residual_net(), 2, 8, 8, 8)
    assert_same(observed, model, x)
    reference = octavo.insert_quant_dequant(observed)
    (pool,) = calls(reference, "max_pool2d")
    assert pool.args[0].args[1:] == next(iter(pool.users)).args[1:3]
    for add in calls(reference, "add"):
        assert sorted(map(is_dequantized, add.args)) == [False, True]
    assert len(calls(reference, "quantize_per_tensor")) == 6
    assert not is_dequantized(reference.graph.output_node().args[0][0])
    assert layers_of(reference)["second"].op == "Conv2d+BatchNorm2d+add+relu"
    assert set(precisions(reference)) == {"int8"}
    assert sqnr_db(model(x), reference(x)) > 28
    assert octavo.lint(octavo.convert(reference)) == []


def test_cat_shares_one_scale_with_its_inputs():
    def body(m, x):
        skip = m.a(x).relu()
        return m.c(torch.cat([skip, 9 * m.b(skip)], 1))

    reference = reference_of(Model(body, a=conv(), b=conv(), c=conv(16)), 1, 8, 5, 5)
    (cat,) = calls(reference, "cat")
    assert {each.args[1:] for each in cat.args[0]} == {next(iter(cat.users)).args[1:3]}
    assert len(calls(reference, "quantize_per_tensor")) == 4


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.a(x) + x,
        lambda m, x: F.max_pool2d(m.a(x), 2),
        lambda m, x: F.adaptive_avg_pool2d(m.a(x).relu(), 1),
        lambda m, x: m.a(x) + m.offset,
    ],
    ids=["skip from the input", "max pool at the end", "average at the end", "constant"],
)
def test_only_what_a_layer_reads_is_quantized(body):
    reference = reference_of(Model(body, a=conv(), offset=torch.ones(8, 4, 4)), 1, 8, 4, 4)
    (dequantize,) = calls(reference, "dequantize_per_tensor")
    assert list(dequantize.users) == calls(reference, "convolution")


def test_a_transformer_quantizes_rows_and_keeps_its_stream_and_mask_float():
    def body(m, x):
        future = torch.ones(x.shape[1], x.shape[1]).triu(1) * -1e9
        y = m.norm(x)
        return x + F.scaled_dot_product_attention(m.q(y), m.k(y), m.v(y), future)

    linears = {name: nn.Linear(32, 32) for name in "qkv"}
    reference = reference_of(Model(body, norm=nn.LayerNorm(32), **linears), 2, 5, 32)
    (rows,) = calls(reference, "quantize_per_row")
    assert rows.args[1:] == (127, 203.0, torch.int8)
    assert not calls(reference, "quantize_per_tensor")
    ops = [layer.op for layer in octavo.build_report(reference).layers]
    assert ops == ["LayerNorm", *["Linear"] * 3, "scaled_dot_product_attention", "add"]


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "folds"),
    [
        (lambda: conv(groups=2, bias=False), lambda: nn.BatchNorm2d(8), (2, 8, 4, 4), True),
        (lambda: nn.Conv1d(8, 6, 1), lambda: nn.BatchNorm1d(6, affine=False), (2, 8, 4), True),
        (lambda: nn.ConvTranspose1d(4, 6, 2, groups=2), lambda: nn.BatchNorm1d(6), (2, 4, 4), True),
        (lambda: nn.Linear(8, 6), lambda: nn.BatchNorm1d(6), (2, 8), True),
        (lambda: nn.Linear(8, 6), lambda: nn.BatchNorm1d(6), (2, 6, 8), False),
    ],
    ids=["grouped", "no affine", "transposed", "linear", "another axis"],
)
def test_batch_norm_folding_keeps_the_function(layer, norm, shape, folds):
    observed, x = calibrated(model := nn.Sequential(layer(), trained(norm())), *shape)
    assert (not calls(observed, "batch_norm")) == folds
    assert_same(observed, model, x)
    assert sqnr_db(model(x), octavo.insert_quant_dequant(observed)(x)) > 30


@pytest.mark.parametrize(
    ("body", "norms_left"),
    [(lambda m, x: m.norm(y := m.a(x)) + y, 1), (lambda m, x: m.norm(m.a(x)) + m.a(-x), 0)],
    ids=["output", "weight"],
)
def test_folding_spares_other_readers(body, norms_left):
    model = Model(body, a=conv(), norm=trained(nn.BatchNorm2d(8)))
    observed, x = calibrated(model, 2, 8, 4, 4)
    assert len(calls(observed, "batch_norm")) == norms_left
    assert_same(observed, model, x)


def test_a_module_called_twice_has_two_ranges_and_one_weight():
    model = Model(lambda m, x: (m.a(x), m.a(x * 100)), a=conv())
    reference = reference_of(model, 1, 8, 4, 4)
    faint, strong = (node.args[1] for node in calls(reference, "quantize_per_tensor"))
    assert strong == pytest.approx(100 * faint)
    assert len(calls(reference, "dequantize_per_channel")) == 1
    assert [each.dtype for each in reference.buffers() if each.dim() == 4] == [torch.int8]


def test_a_tied_weight_follows_each_layers_own_qconfig():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    model[1].weight = model[0].weight
    graph = octavo.capture(model, ids := torch.arange(6))
    assert precisions(octavo.insert_observers(graph)) == ["float", "int8"]
    table = QConfig(weight=octavo.MinMaxObserver(axis=0))
    observed = octavo.insert_observers(graph, QConfigMapping(module_name={"0": table, "1": None}))
    assert precisions(observed) == ["weight-int8", "float"]
    assert 35 < sqnr_db(model(ids), octavo.convert(observed)(ids)) < 70


def test_passes_leave_their_argument_alone_unless_inplace():
    def snapshot(module):
        choices = [node.meta.get("choice") for node in module.graph.nodes]
        state = {name: each.tolist() for name, each in module.state_dict().items()}
        return str(module.graph), state, choices, module.meta.get("stage")

    graph = octavo.capture(residual_net(), x := torch.randn(2, 8, 8, 8))
    before = snapshot(graph)
    observed = octavo.insert_observers(graph)
    observed(x)
    assert snapshot(graph) == before

    before = snapshot(observed)
    reference = octavo.insert_quant_dequant(observed)
    expected = reference(x)
    for buffer in reference.buffers():
        buffer.zero_()
    assert snapshot(observed) == before

    assert octavo.insert_observers(graph, inplace=True) is graph
    graph(x)
    for twin in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), graph):
        assert octavo.insert_quant_dequant(twin, inplace=True) is twin
        assert torch.equal(twin(x), expected)
        assert not list(twin.children())


def test_a_pass_refuses_the_wrong_stage_and_loses_nothing():
    graph = octavo.capture(nn.Sequential(conv()), x := torch.randn(1, 8, 4, 4))
    observed = octavo.insert_observers(graph)
    for call, message in [
        (lambda: octavo.insert_observers(conv()), "given a Conv2d"),
        (lambda: octavo.insert_observers(observed), "needs the result of octavo.capture"),
        (lambda: octavo.insert_quant_dequant(graph), "octavo.insert_observers"),
        (lambda: octavo.insert_quant_dequant(observed, inplace=True), "No data has reached"),
    ]:
        with pytest.raises(OctavoError, match=message):
            call()
    observed(x)
    assert precisions(octavo.insert_quant_dequant(observed)) == ["int8"]


@pytest.mark.parametrize(
    ("qconfig", "precision", "least_db"),
    [
        (static(), "int8", 30),
        (static(dtype=octavo.qint8, symmetric=True), "int8", 30),
        (static(dtype=octavo.qint16), "int16", 40),
        (QConfig(activation=octavo.L2Observer(), weight=octavo.MinMaxObserver(axis=0)), "int8", 30),
        (QConfig(activation=octavo.DynamicObserver(), weight=int8_weights()), "int8", 30),
        (QConfig(weight=int8_weights(axis=0)), "weight-int8", 40),
        (None, "float", 100),
    ],
)
def test_each_kind_of_qconfig_runs_on_the_cpu_engine(qconfig, precision, least_db):
    model = nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 16))
    observed, x = calibrated(model, 8, 40, qconfig=QConfigMapping(global_qconfig=qconfig))
    fast = octavo.convert(observed)
    assert [layer.precision for layer in fast.report.layers] == [precision] * 2
    assert sqnr_db(model(x), fast(x)) > least_db
    weights = {each.dtype.name for each in fast.program.constants.values() if each.size >= 384}
    assert weights == {"float32" if precision == "float" else "int8"}


def test_a_back_end_with_quantized_outputs_observes_each_tensor_once():
    def body(m, x):
        y = m.pool(m.a(x).relu())
        return (m.b(y) * y).flatten(1)

    model = Model(body, a=conv(), b=conv(), pool=nn.MaxPool2d(2))
    backend = backend_of([nn.Conv2d, (nn.Conv2d, nn.ReLU), torch.mul], [nn.MaxPool2d, "view"])
    observed, x = calibrated(model, 2, 8, 4, 4, qconfig=static(), backend=backend)
    assert len(list(observed.children())) == 4 + 2  # The input, a, b and mul, and two weights.
    reference = octavo.insert_quant_dequant(observed)
    for name in ("convolution", "max_pool2d", "mul", "reshape"):
        assert all(is_dequantized(node.args[0]) for node in calls(reference, name))
    assert not any(is_dequantized(node.args[0]) for node in calls(reference, "quantize_per_tensor"))
    assert is_dequantized(reference.graph.output_node().args[0][0])
    assert sqnr_db(model(x), octavo.convert(reference)(x)) > 25


def test_a_narrower_reader_requantizes():
    mapping = QConfigMapping(global_qconfig=static(), module_name={"1": static(quant_max=127)})
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    reference = reference_of(model, 4, 8, qconfig=mapping, backend=backend_of([nn.Linear]))
    assert [node.args[4] for node in calls(reference, "quantize_per_tensor")] == [
        255,
        255,
        127,
        127,
    ]


def test_lint_finds_pairs_in_a_graph_and_in_a_program():
    backend = backend_of([nn.Sigmoid], output_dtype=None)
    pooled = backend_of([nn.Softmax], output_dtype=None, input_dtype="qint8")
    assert len(octavo.lint(reference_of(nn.Sequential(nn.Linear(8, 8)), 4, 8))) == 1
    assert octavo.lint(reference_of(nn.Sequential(nn.Sigmoid()), 4, 8, backend=backend)) == []
    assert octavo.lint(reference_of(nn.Sequential(nn.Softmax(1)), 4, 8, backend=pooled)) == []
    wide = backend_of([nn.Linear], output_dtype=None, input_dtype="qint32")
    fast = octavo.convert(reference_of(nn.Sequential(nn.Linear(8, 8)), 4, 8, backend=wide))
    (finding,) = octavo.lint(fast)
    assert "that 0 reads as floats" in finding
    with pytest.raises(OctavoError, match="given a Linear"):
        octavo.lint(nn.Linear(2, 2))
