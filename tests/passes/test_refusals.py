"""Each constraint and mapping entry is honoured, and each refusal names its cause and fix."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pass_checks import (
    backend_of,
    calibrated,
    calls,
    int8_weights,
    layers_of,
    precisions,
    reference_of,
    sqnr_db,
    static,
)
from small_models import Model
from torch import nn

import octavo
from octavo import DTypeWithConstraints, FixedObserver, OctavoError, QConfig, QConfigMapping

FIXED = QConfig(activation=FixedObserver(scale=2**-5, zero_point=128), weight=int8_weights())
WEIGHT_ONLY = QConfig(weight=int8_weights())
INT16 = static(dtype=octavo.qint16)
SIGNED = {"input_dtype": "qint8", "output_dtype": "qint8"}
ONE_LINEAR = nn.Sequential(nn.Linear(8, 8))
ONE_LINEAR[0].weight.data = torch.linspace(-0.3, 0.3, 64).view(8, 8)
ONE_LINEAR[0].bias.data.zero_()


def one_linear(qconfig, **dtypes):
    backend = backend_of([nn.Linear], **dtypes)
    return reference_of(ONE_LINEAR, 4, 8, qconfig=qconfig, backend=backend)


@pytest.mark.parametrize("role", ["input_dtype", "output_dtype"])
@pytest.mark.parametrize(
    ("constraint", "value", "fix", "repaired"),
    [
        ("quant_min_lower_bound", 1, "quant_min=1", static(quant_min=1)),
        ("quant_max_upper_bound", 127, "quant_max=127", static(quant_max=127)),
        ("scale_min_lower_bound", 2**-4, "eps=2**-4", static(eps=2**-4)),
        ("scale_exact_match", 2**-5, "FixedObserver(scale=2**-5", FIXED),
        ("zero_point_exact_match", 128, "symmetric=True", static(symmetric=True)),
    ],
)
def test_activation_constraints(constraint, value, fix, repaired, role):
    dtypes = {role: DTypeWithConstraints(dtype=octavo.quint8, **{constraint: value})}
    refused = one_linear(static(), **dtypes)
    layer = layers_of(refused)["0"]
    assert layer.precision == "float"
    assert constraint in layer.reason
    assert fix in layer.reason
    assert not calls(refused, "quantize_per_tensor")
    for qconfig in (repaired, None):
        node = calls(one_linear(qconfig, **dtypes), "quantize_per_tensor")[role == "output_dtype"]
        assert value in node.args[1:5]


@pytest.mark.parametrize("role", ["input", "weight", "output"])
def test_a_scale_above_the_bound_leaves_the_layer_exactly_float(role):
    model = nn.Sequential(nn.Linear(8, 8))
    dtype = octavo.qint8 if role == "weight" else octavo.quint8
    for bound, precision in ((1.0, "int8"), (1e-3, "float")):
        limits = {f"{role}_dtype": DTypeWithConstraints(dtype=dtype, scale_max_upper_bound=bound)}
        observed, x = calibrated(model, 4, 8, backend=backend_of([nn.Linear], **limits))
        reference = octavo.insert_quant_dequant(observed)
        assert precisions(reference) == [precision]
    assert f"(scale_max_upper_bound), but its {role} needs" in layers_of(reference)["0"].reason
    assert torch.equal(reference(x), model(x))


def test_a_refused_layer_leaves_its_neighbours_quantized():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[0, 0] = 50
    weights = DTypeWithConstraints(dtype=octavo.qint8, scale_max_upper_bound=0.1)
    observed, x = calibrated(model, 4, 8, backend=backend_of([nn.Linear], weight_dtype=weights))
    reference = octavo.insert_quant_dequant(observed)
    assert precisions(reference) == ["int8", "float", "int8"]
    assert len(calls(reference, "quantize_per_tensor")) == 4
    assert sqnr_db(model(x), reference(x)) > 25


@pytest.mark.parametrize(
    ("qconfig", "fix"),
    [
        (INT16, "Set dtype=quint8 on the activation observer"),
        (static(axis=1), "Set axis=None"),
        (QConfig(activation=octavo.MinMaxObserver()), "Set weight="),
        (QConfig(activation=octavo.MinMaxObserver(), weight=int8_weights(axis=1)), "Set axis=0"),
        (WEIGHT_ONLY, "runs it static, but its QConfig is weight-only"),
        (QConfigMapping(module_name={"0": None}), "module_name['0'] is None"),
    ],
)
def test_other_disagreements(qconfig, fix):
    assert fix in layers_of(one_linear(qconfig))["0"].reason


def test_dynamic_and_weight_only_back_ends():
    rows = one_linear(None, output_dtype=None, is_dynamic=True)
    assert calls(rows, "quantize_per_row")[0].args[1:] == (127, 0.0, torch.int8)
    assert precisions(one_linear(None, input_dtype=None, output_dtype=None)) == ["weight-int8"]


def test_a_qint32_bias_raises_the_weight_scale_until_it_fits():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].weight.data[0] *= 1e-9
    backend = backend_of([nn.Linear], bias_dtype="qint32")
    observed, x = calibrated(model, 4, 8, backend=backend)
    reference = octavo.insert_quant_dequant(observed)
    rows, weight, bias = calls(reference, "linear")[0].args
    integers, scales = (reference.get_buffer(each.target) for each in bias.args[:2])
    assert torch.equal(scales, reference.get_buffer(weight.args[1].target) * rows.args[1])
    assert integers.dtype == torch.int32
    torch.testing.assert_close(integers * scales, model[0].bias.data, atol=1e-4, rtol=0)
    assert sqnr_db(model(x), octavo.convert(reference)(x)) > 30


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda m, x: (y := m.fc(x)).relu() + y, "the output of fc (Linear) has 2 readers"),
        (lambda m, x: m.fc(x).tanh(), "Add the pattern (Linear, tanh)"),
        (lambda m, x: m.fc(x), "nothing that could be fused follows"),
    ],
)
def test_a_broken_pattern_is_explained(body, cause):
    backend = backend_of([(nn.Linear, nn.ReLU)])
    reference = reference_of(Model(body, fc=nn.Linear(8, 8)), 4, 8, backend=backend)
    assert cause in layers_of(reference)["fc"].reason


def test_unobserved_patterns_and_unusable_weights_stay_float():
    unobserved = octavo.BackendPatternConfig(
        pattern=nn.Linear,
        dtype_configs=backend_of([nn.Linear]).configs[0].dtype_configs,
        observation_type=octavo.ObservationType.INPUT_OUTPUT_NOT_OBSERVED,
    )
    reference = reference_of(ONE_LINEAR, 4, 8, backend=octavo.BackendConfig(configs=[unobserved]))
    assert "INPUT_OUTPUT_NOT_OBSERVED" in layers_of(reference)["0"].reason
    layer = nn.Linear(8, 8)
    layer.weight.data[0, 0] = torch.inf
    assert "inf or NaN" in layers_of(reference_of(layer, 4, 8))[""].reason
    computed = Model(lambda m, x: F.conv1d(x, x.tanh()))
    assert "computed as the model runs" in str(octavo.build_report(reference_of(computed, 2, 2, 3)))


class Gate(nn.Linear):
    pass


@pytest.fixture(scope="module")
def nested():
    """Calls, in order: block.0, block.1.0, block.1.1, block10, block10, gate."""
    block = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    parts = {"block": block, "block10": nn.Linear(8, 8), "gate": Gate(8, 8)}
    model = Model(lambda m, x: m.gate(m.block10(m.block10(m.block(x)))), **parts)
    return octavo.capture(model, torch.ones(2, 8))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"module_name": {"block": None}}, "fff888"),
        ({"module_name": {"block.1": INT16, "block": None, "block.1.1": WEIGHT_ONLY}}, "f6w888"),
        ({"module_name": {"": None, "gate": octavo.DEFAULT}}, "fffff8"),
        ({"object_type": {Gate: INT16, nn.Linear: None}}, "fffff6"),
        ({"object_type": {nn.Sequential: None}}, "fff888"),
        ({"object_type": {Model: None, nn.Sequential: INT16, Gate: WEIGHT_ONLY}}, "666ffw"),
        ({"object_type": {nn.Sequential: None, F.linear: INT16}}, "666666"),
        ({"object_type": {F.linear: INT16}, "global_qconfig": None}, "666666"),
        ({"module_name_regex": {r"block\.\d$": None, "b": INT16}}, "fff668"),
        ({"module_name_regex": {"g": INT16}, "object_type": {nn.Linear: None}}, "fffff6"),
        ({"module_name_regex": {"b": INT16}, "module_name": {"block.1": None}}, "6ff668"),
        ({"call_index": {("block10", 1): INT16}, "module_name": {"block10": None}}, "888f68"),
        ({"call_index": {("", nn.Linear, 2): None, ("block.1", "linear", 0): None}}, "8f888f"),
        ({"object_type": {nn.Conv2d: None}, "allow_absent_types": True}, "888888"),
    ],
)
def test_mapping_priorities(nested, entries, expected):
    codes = {"float": "f", "int8": "8", "int16": "6", "weight-int8": "w"}
    observed = octavo.insert_observers(nested, QConfigMapping(**entries))
    assert "".join(codes[each] for each in precisions(observed)) == expected


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"module_name": {"blok.1": None}}, "nearest are 'block.1'"),
        ({"module_name": {"block1": None}}, r"module_name\['block1'\] matches no layer"),
        ({"module_name_regex": {"gates.*": None}}, "nearest are 'gate'"),
        ({"object_type": {nn.Bilinear: None}}, "nearest are 'Linear'"),
        ({"call_index": {("block10", 2): None}}, "no such call"),
    ],
)
def test_an_entry_that_matches_nothing_is_an_error(nested, entries, message):
    with pytest.raises(OctavoError, match=message):
        octavo.insert_observers(nested, QConfigMapping(**entries), inplace=True)
    assert not list(nested.children())


def test_none_for_a_later_op_keeps_it_out_of_the_pattern():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU())
    only_conv = QConfigMapping(global_qconfig=None, object_type={nn.Conv1d: static()})
    assert precisions(reference_of(model, 2, 2, 3, qconfig=only_conv)) == ["int8"]
    not_relu = QConfigMapping(module_name={"2": None})
    assert precisions(reference_of(model, 2, 2, 3, qconfig=not_relu)) == ["int8", "float"]


@pytest.mark.parametrize(
    ("offset", "precision"),
    [
        (lambda x: torch.ones(8), "int8"),
        (lambda x: torch.arange(8).clamp_max(1) * -1e9, "float"),
        (lambda x: (x > 0).float() * -1e9, "float"),
    ],
)
def test_by_default_a_mask_is_added_in_float(offset, precision):
    model = Model(lambda m, x: x + offset(x))
    assert precisions(reference_of(model, 4, 8, backend=backend_of([torch.add]))) == [precision]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleList([nn.Linear(8, 8)])
        self.head, self.drop = nn.Linear(8, 8), nn.Dropout()

    def forward(self, x):
        x = self.drop(self.inner[0](x))
        return self.head(x if x.sum() > 0 else -x)


def test_a_class_covers_its_children_in_parts_and_in_exported_programs():
    x = torch.ones(2, 8)
    parts = octavo.prepare(Branching(), x, QConfigMapping(object_type={nn.ModuleList: None}))
    found = {name: x.precision for part in parts.variants() for name, x in layers_of(part).items()}
    assert found == {"inner.0": "float", "head": "int8"}
    with pytest.raises(OctavoError, match=r"each of its variants\(\)"):
        octavo.build_report(parts)
    model = Model(lambda m, x: m.b(m.model(x)), model=ONE_LINEAR, b=nn.Linear(8, 8))
    mapping = QConfigMapping(object_type={nn.Sequential: None})
    observed = octavo.prepare(torch.export.export(model, (x,)), x, mapping)
    found = {name: layer.precision for name, layer in layers_of(observed).items()}
    assert found == {"model.0": "float", "b": "int8"}


@pytest.mark.parametrize(
    "entry", [{"module_name": {"1": None}}, {"object_type": {nn.Dropout: None}}]
)
def test_an_entry_for_a_module_without_ops_says_so(entry):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    with pytest.raises(OctavoError, match="leaves no op to quantize"):
        calibrated(model, 4, 8, qconfig=QConfigMapping(**entry))


def test_an_unused_output_observer_is_reported():
    qconfig = replace(static(), output_activation=FIXED.activation)
    layer = layers_of(reference_of(ONE_LINEAR, 4, 8, qconfig=qconfig))["0"]
    assert layer.precision == "int8"
    assert "output_activation is not used" in layer.reason


def test_a_changed_copy_of_a_built_in_back_end_gets_its_fix():
    backend = replace(octavo.get_backend_config("cpu"), configs=[])
    assert "Add one" in layers_of(reference_of(ONE_LINEAR, 4, 8, backend=backend))["0"].reason


def test_a_subclass_may_give_its_own_parameters():
    class PowerOfTwo(octavo.Observer):
        def forward(self, x):
            self.peak = x.abs().max()
            return x

        def calculate_qparams(self):
            return 2 ** (self.peak / 127).log2().ceil(), 0

    observer = PowerOfTwo(dtype=octavo.qint8, symmetric=True)
    reference = one_linear(QConfig(activation=observer, weight=observer), **SIGNED)
    scales = [node.args[1] for node in calls(reference, "dequantize_per_tensor")]
    assert scales[1] == 2**-8
    assert all(math.log2(scale).is_integer() for scale in scales)


def test_observers_of_a_users_class_are_not_taken_for_one_another():
    class Given(octavo.Observer):
        def __init__(self, *limits):
            super().__init__()
            self.limits = limits

        def range(self):
            return self.limits

    model = Model(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    table = {"a": Given(0, 255), "b": Given(0, 510)}
    table = {name: replace(static(), activation=each) for name, each in table.items()}
    reference = reference_of(model, 4, 8, qconfig=QConfigMapping(module_name=table))
    assert sorted(node.args[1] for node in calls(reference, "quantize_per_tensor")) == [1, 2]


def test_the_passes_give_a_measured_report_and_a_quantized_model_is_refused():
    observed, x = calibrated(ONE_LINEAR, 4, 8)
    fast = octavo.convert(octavo.insert_quant_dequant(observed))
    assert 30 < fast.report.sqnr_db < 60
    with pytest.raises(OctavoError, match="quantized already"):
        octavo.quantize(fast, [x])


def test_attentions_output_projection_is_a_layer_of_its_own():
    model = Model(lambda m, x: m.attention(x, x, x)[0], attention=nn.MultiheadAttention(8, 2))
    mapping = QConfigMapping(module_name={"attention.out_proj": None})
    report = octavo.build_report(reference_of(model, 3, 2, 8, qconfig=mapping))
    found = {x.name: x.precision for x in report.layers if x.op == "Linear"}
    assert found == {"attention": "int8", "attention.out_proj": "float"}
