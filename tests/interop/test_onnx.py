import json
import os
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.numpy import load, save
from small_models import Model, batches, with_linear, with_spikes
from tiny_hub import bert, tokenized
from torch import nn

import octavo
from benchmarks.runtimes.onnx_files import in_onnx_runtime, in_openvino
from benchmarks.scoring import sqnr_db
from octavo.program.file import read_program, write_program

WEIGHT = octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True, axis=0)
STATIC = octavo.QConfig(activation=octavo.MinMaxObserver(), weight=WEIGHT)
FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def converted(model, data, qconfig=None, backend="cpu"):
    prepared = octavo.prepare(model.eval(), data[0], qconfig, backend)
    for x in data:
        prepared(x)
    return octavo.convert(prepared)


def exported(fast, folder, **options):
    octavo.export_onnx(fast, path := folder / "model.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    return path


def assert_as_accurate(run, model, fast, inputs, margin_db=1.0):
    with torch.no_grad():
        expected = [model(x).numpy() for x in inputs]
    own = sqnr_db(expected, [fast(x).numpy() for x in inputs])
    assert sqnr_db(expected, [run([x.numpy()]) for x in inputs]) > min(own, 60) - margin_db


def residual_net():
    def body(m, x):
        x = m.pool(m.stem(x).relu())
        x = (m.wide(m.first(x).relu()) + x).relu()
        x = (m.narrow(m.depthwise(x).relu()) + m.shortcut(x)).relu()
        return m.head(m.last(x).relu().mean((2, 3)))

    return Model(
        body,
        stem=nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)),
        pool=nn.MaxPool2d(2),
        first=nn.Conv2d(16, 16, 3, padding=1),
        wide=nn.Conv2d(16, 16, 3, padding=1),
        depthwise=nn.Conv2d(16, 16, 3, 2, 1, groups=16),
        narrow=nn.Conv2d(16, 32, 1),
        shortcut=nn.Conv2d(16, 32, 1, 2),
        last=nn.Conv2d(32, 32, 1, 2),
        head=nn.Linear(32, 10),
    )


def test_rotated_inputs_are_exported_from_a_saved_file(tmp_path):
    model, data = with_spikes()
    (fast := octavo.quantize(model, data)).save(tmp_path / "model.safetensors")
    path = exported(tmp_path / "model.safetensors", tmp_path)
    assert any("hadamard" in x.name for x in onnx.load(path).graph.initializer)
    assert_as_accurate(in_onnx_runtime(path).run, model, fast, [data[0], data[1][:1, :3]])


@pytest.mark.parametrize("heads", [(), (2,), (2, 2)])
def test_spelled_out_attention_of_any_rank(heads, tmp_path):
    def body(m, x):
        x = m.first(x).unflatten(-1, (*heads, -1)).movedim(1, -2)
        scores = (x @ x.mT / 4).masked_fill(torch.ones(x.shape[-2], x.shape[-2]).triu(1) > 0, -1e9)
        return m.second((scores.softmax(-1) @ x).movedim(-2, 1).flatten(2))

    model, data = with_linear(body), batches(3, 5, 16)
    (fast := converted(model, data)).save(tmp_path / "model.safetensors")
    assert "attention" in {step.kind for step in fast.program.steps}
    path = exported(tmp_path / "model.safetensors", tmp_path)
    assert_as_accurate(in_onnx_runtime(path).run, model, fast, [data[0], torch.randn(2, 9, 16)])


def test_a_static_model_lands_on_int8_kernels_at_any_size(tmp_path):
    model = residual_net()
    fast = converted(model, batches(1, 3, 8, 8, count=64), STATIC)
    path = exported(fast, tmp_path)
    sizes = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    assert [x.dim_param or x.dim_value for x in sizes] == ["x_0", 3, "x_2", "x_3"]
    runtime, vino = in_onnx_runtime(path), in_openvino(path)
    assert FLOAT_KERNELS.isdisjoint(runtime.kernels)
    assert runtime.kernels["QLinearConv"] == 5
    assert sum(vino.kernels.values()) == 8
    assert all(kernel.endswith("8") for kernel in vino.kernels)
    inputs = [torch.randn(40, 3, 8, 8), torch.randn(3, 3, 17, 23), torch.randn(1, 3, 2, 2)]
    assert_as_accurate(vino.run, model, fast, inputs)
    # It rounds the output of `wide` before the add, which is much of so small a model's error.
    assert_as_accurate(runtime.run, model, fast, inputs, margin_db=2)
    assert str(Path(octavo.__file__).parent).encode() not in path.read_bytes()


def test_plain_keeps_each_layer_as_it_is(tmp_path):
    fast = converted(residual_net(), batches(2, 3, 8, 8), STATIC, "unbounded")
    nodes = onnx.load(exported(fast, tmp_path, plain=True)).graph.node
    counts = Counter(node.op_type for node in nodes)
    quantized = sum("quantize_per_tensor" in str(x.target) for x in fast.reference.graph.nodes)
    assert (counts["Conv"], counts["QuantizeLinear"]) == (7, quantized // 2)


@pytest.mark.parametrize(
    "qconfig",
    [
        None,
        replace(STATIC, activation=octavo.MinMaxObserver(dtype=octavo.qint8, quant_max=99)),
        replace(STATIC, weight=octavo.MinMaxObserver(axis=0)),
    ],
)
def test_the_largest_products_do_not_saturate(qconfig, tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1, groups=2), nn.Conv2d(8, 16, 1, groups=8)
    layers += nn.ConvTranspose2d(16, 8, 2, groups=2), nn.Conv2d(8, 8, 1), nn.Linear(7, 8)
    model = nn.Sequential(*layers, nn.Linear(8, 8))
    for layer in model:
        nn.init.uniform_(layer.weight, 0.9, 1)
    data = [torch.rand(2, 3, 8, 8) / 10 + 0.9 for _ in range(2)]
    fast = converted(model, data, qconfig, "unbounded")
    path = exported(fast, tmp_path)
    for runner in (in_onnx_runtime, in_openvino):
        assert_as_accurate(runner(path).run, model, fast, data)


def test_other_precisions_and_ops(tmp_path):
    def body(m, x):
        states, _ = m.lstm(m.first(x).cumsum(1))
        return m.second(states).sort(1).values

    wide = octavo.QConfig(activation=octavo.MinMaxObserver(dtype=octavo.qint16), weight=WEIGHT)
    qconfig = octavo.QConfigMapping(
        module_name={"first": wide, "second": octavo.QConfig(weight=WEIGHT)}
    )
    model = with_linear(body, lstm=nn.LSTM(16, 16, batch_first=True))
    fast = converted(model, batches(2, 5, 16, count=16), qconfig)
    run = in_onnx_runtime(exported(fast, tmp_path)).run
    assert_as_accurate(run, model, fast, [torch.randn(3, 7, 16) / 2, torch.randn(1, 1, 16) / 2])


def test_a_saved_transformer_exports_with_its_names_and_labels(tmp_path):
    model = bert(transformers.BertModel)
    fast = octavo.quantize(model, tokenized())
    fast.metadata["labels"] = ["a", "b"]
    fast.save(saved := tmp_path / "model.safetensors")
    runtime = in_onnx_runtime(path := exported(saved, tmp_path))
    written = onnx.load(path)
    assert [x.name for x in written.graph.output] == ["last_hidden_state", "pooler_output"]
    assert {x.key: x.value for x in written.metadata_props} == {"labels": '["a", "b"]'}
    assert runtime.kernels["MatMulIntegerToFloat"] >= 6
    tokens = tokenized(["good bad " * 20, "film", "very very good"] * 4, 12)[0]
    arrays = {name: x.numpy() for name, x in tokens.items()}
    expected = [model(**tokens).last_hidden_state.detach().numpy()]
    own = sqnr_db(expected, [fast(**tokens).last_hidden_state.numpy()])
    for run in (runtime.run, in_openvino(path).run):
        assert sqnr_db(expected, [run(arrays)]) > own - 1


def test_the_file_does_not_repeat_its_weights(tmp_path):
    model = nn.Sequential(nn.Conv2d(64, 128, 3), nn.Flatten(), nn.Linear(128, 512))
    converted(model, batches(2, 64, 3, 3)).save(tmp_path / "model")
    assert read_program(tmp_path / "model").constants["reference"].size < 10_000


def test_what_cannot_be_exported_is_named_and_spoils_no_file(tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    data = batches(2, 16)
    branching = with_linear(lambda m, x: m.first(x) if x.sum() > 0 else m.second(x))
    special = with_linear(lambda m, x: torch.special.zeta(m.first(x).abs() + 2, 1))
    for model, cause in (
        (branching, "Quantize it first"),
        (converted(branching, data), "needs one graph"),
        (converted(special, data), "zeta"),
        (Path(__file__).parent.parent / "program" / "version_1.safetensors", "save it again"),
    ):
        with pytest.raises(octavo.OctavoError, match=cause):
            octavo.export_onnx(model, path)
    with pytest.raises(octavo.OctavoError, match="Cannot write"):
        octavo.export_onnx(converted(nn.Linear(16, 4), data), tmp_path / "absent" / "model.onnx")
    assert (os.listdir(tmp_path), path.read_text()) == (["model.onnx"], "old")


@pytest.mark.parametrize(
    "change", [{"op": "aten.save.default"}, {"kwargs": {"x=print()#": 0}}, {"args": [{"node": 99}]}]
)
def test_a_damaged_reference_graph_is_refused(change, tmp_path):
    converted(nn.Linear(16, 4), batches(2, 16)).save(path := tmp_path / "model")
    program = read_program(path)
    arrays = load(zlib.decompress(program.constants["reference"]))
    nodes = json.loads(arrays["graph"].tobytes())
    nodes[-2] |= change
    arrays["graph"] = np.frombuffer(json.dumps(nodes).encode(), np.uint8)
    packed = np.frombuffer(zlib.compress(save(arrays)), np.uint8)
    write_program(replace(program, constants={**program.constants, "reference": packed}), path)
    with pytest.raises(octavo.OctavoError, match="reference graph is damaged"):
        octavo.export_onnx(path, tmp_path / "model.onnx")


def test_a_weight_stored_twice_is_not_taken_for_one_with_a_like_name(tmp_path):
    def body(m, x):
        tied = nn.functional.conv_transpose2d(nn.functional.conv2d(x, m.w), m.w)
        return nn.functional.conv2d(tied, m.w_1)

    model, data = Model(body), batches(2, 8, 6, 6)
    model.w, model.w_1 = (nn.Parameter(torch.randn(8, 8, 3, 3)) for _ in range(2))
    fast = converted(model, data, STATIC, "unbounded")
    assert_as_accurate(in_onnx_runtime(exported(fast, tmp_path)).run, model, fast, data)


def test_a_saved_model_is_not_exported_over_itself(tmp_path):
    path = tmp_path / "model"
    converted(nn.Linear(8, 8), batches(2, 8), None).save(path)
    with pytest.raises(octavo.OctavoError, match="is the model to export"):
        octavo.export_onnx(path, path)
    assert octavo.load(path)(torch.zeros(2, 8)).shape == (2, 8)
