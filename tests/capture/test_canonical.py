"""The form of a captured graph, and what capture leaves alone."""

import copy
import pickle
import threading

import pytest
import torch
from small_models import Model, assert_same, with_linear
from torch import nn

from octavo import OctavoError, capture
from octavo.graph.capture import NotCapturable

aten = torch.ops.aten

PRODUCTS = {
    "right": lambda m, x: x @ m.matrix.T + m.row,
    "left": lambda m, x: m.matrix @ x.mT,
    "vector": lambda m, x: x @ m.matrix[0],
    "addmm": lambda m, x: torch.addmm(m.row, x.flatten(0, 1), m.matrix.T, beta=2, alpha=-0.5),
    "expanded": lambda m, x: torch.bmm(x, m.matrix.T.expand(len(x), -1, -1)),
    "einsum": lambda m, x: torch.einsum("bti,oi->bot", x, m.matrix.tanh()),
}


def ops(graph):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("body", PRODUCTS.values(), ids=PRODUCTS)
def test_a_product_with_a_constant_is_a_linear(body):
    model = Model(body, matrix=torch.randn(5, 8), row=torch.randn(5))
    graph = capture(model, torch.randn(2, 3, 8))
    (linear,) = graph.graph.find_nodes(op="call_function", target=aten.linear.default)
    assert {node.op for node in linear.args[1:] if node} == {"get_attr"}
    assert not {aten.bmm.default, aten.matmul.default, aten.add.Tensor} & set(ops(graph))
    assert_same(graph, model, torch.randn(4, 7, 8))


def test_layers_are_single_nodes_that_know_their_module():
    conv = nn.Conv1d(3, 3, 4, padding="same")
    model = nn.Sequential(conv, nn.BatchNorm1d(3), nn.Dropout(), nn.Sequential(nn.ReLU(True)), conv)
    graph = capture(model, torch.randn(2, 3, 9))
    nodes = [x for x in graph.graph.nodes if x.op == "call_function" and "pad" not in x.name]
    assert [(x.target, x.meta["module_type"]) for x in nodes] == [
        (aten.convolution.default, nn.Conv1d),
        (aten.batch_norm.default, nn.BatchNorm1d),
        (aten.relu.default, nn.ReLU),
        (aten.convolution.default, nn.Conv1d),
    ]
    assert [x.meta["path"] for x in nodes[:3]] == ["0", "1", "3.0"]
    assert (len(nodes[0].args), nodes[0].meta["shape"]) == (9, (2, 3, 9))
    for other in copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)):
        other.recompile()
        assert_same(other, model, torch.randn(1, 3, 20))


def writes_to_a_view(m, x):
    y = m.first(x)
    view = y[:, :4]
    y.relu_()
    return view


def writes_after_dropout(m, x):
    y = m.first(x)
    nn.functional.dropout(y, training=False).relu_()
    return y


@pytest.mark.parametrize(
    "body", [lambda m, x: m.first(x).add_(x).relu_(), writes_to_a_view, writes_after_dropout]
)
def test_writes_in_place_become_functional(body):
    graph = capture(model := with_linear(body), torch.randn(2, 16))
    assert not any(op._schema.is_mutable for op in ops(graph))
    assert_same(graph, model, torch.randn(5, 16))


def test_assignment_through_a_mask_is_pointwise():
    def body(m, x):
        y = m.first(x)
        y[x[..., 0] > 0] = 0.5
        return y

    graph = capture(model := with_linear(body), torch.randn(2, 3, 16))
    assert aten.index_put.default not in ops(graph)
    assert_same(graph, model, torch.randn(4, 5, 16))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_are_float32_inside(dtype):
    def body(m, x):
        return m.first(x).masked_fill(x > 0, torch.finfo(x.dtype).min).float().softmax(-1).to(dtype)

    model, x = with_linear(body).to(dtype), torch.randn(4, 16, dtype=dtype)
    graph = capture(model, x)
    assert {buffer.dtype for buffer in graph.buffers()} == {torch.float32}
    assert aten._to_copy.default not in ops(graph)
    torch.testing.assert_close(graph(x), model(x), atol=1e-3, rtol=1e-2)


def test_the_callers_model_batch_and_random_state_are_untouched():
    model = with_linear(lambda m, x: m.norm(m.first(x.mul_(2))), norm=nn.BatchNorm1d(16))
    model.lock = threading.Lock()
    x = torch.randn(4, 16)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    graph = capture(model, x)
    graph(x)
    for buffer in graph.buffers():
        buffer.zero_()
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert model.norm.training
    assert model.first.weight.requires_grad


def test_an_exported_program_keeps_its_paths_and_its_range():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU()))
    sizes = ({0: torch.export.Dim("batch", max=64)},)
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=sizes)
    graph = capture(program, {"input": torch.randn(1, 4)})
    assert [x.meta["path"] for x in graph.graph.nodes if x.op == "call_function"] == ["0", "1.0"]
    assert_same(graph, model, torch.randn(64, 4))
    with pytest.raises(OctavoError, match="is 65"):
        graph(torch.randn(65, 4))


def counts_calls(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.first(x) * m.calls


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: x if x.sum() > 0 else m.first(x), "depends on the values in a tensor"),
        (counts_calls, "changes from call to call"),
    ],
)
def test_what_no_graph_can_do_raises(body, reason):
    with pytest.raises(NotCapturable, match=reason):
        capture(with_linear(body), torch.randn(4, 16))
