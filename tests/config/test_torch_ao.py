import operator

import pytest
import torch
from torch import nn

import octavo
from octavo import OctavoError, from_torch_ao, qint8, quint8

pytest.importorskip("torch.ao.quantization.quantize_fx")
ao = pytest.importorskip("torch.ao.quantization")
old = pytest.importorskip("torch.ao.quantization.backend_config")
pytestmark = pytest.mark.filterwarnings("ignore:Please use quant_min", "ignore::DeprecationWarning")


def test_observers_keep_their_settings():
    qconfig = from_torch_ao(ao.get_default_qconfig("x86"))
    assert repr(qconfig.activation) == repr(octavo.L2Observer(quant_max=127))
    assert repr(qconfig.weight) == repr(octavo.MinMaxObserver(dtype=qint8, symmetric=True, axis=0))
    trained = from_torch_ao(ao.get_default_qat_qconfig("qnnpack")).activation
    assert repr(trained) == repr(octavo.MovingAverageObserver())
    assert from_torch_ao(ao.default_dynamic_qconfig).is_dynamic
    assert from_torch_ao(ao.float_qparams_weight_only_qconfig).activation is None


def test_what_has_no_counterpart_is_refused():
    class Mine(ao.MinMaxObserver):
        pass

    for config, message in [
        (ao.QConfig(activation=Mine, weight=ao.default_weight_observer), "Mine has no counterpart"),
        (ao.float16_static_qconfig, "float16"),
        (octavo.QConfig(), "converts torch.ao's"),
    ]:
        with pytest.raises(OctavoError, match=message):
            from_torch_ao(config)
    with pytest.raises(OctavoError, match="from_torch_ao"):
        octavo.prepare(nn.Linear(2, 2), torch.ones(1, 2), qconfig=ao.default_qconfig)


def test_a_mapping_keeps_all_five_priorities():
    mapping = ao.QConfigMapping().set_object_type(nn.Linear, ao.default_dynamic_qconfig)
    mapping.set_module_name_regex("[12]", None).set_module_name("2", ao.default_qconfig)
    mapping.set_module_name_object_type_order("", nn.Linear, 3, None)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)), nn.Conv1d(2, 2, 1))
    report = octavo.build_report(octavo.prepare(model, torch.ones(1, 2, 4), from_torch_ao(mapping)))
    assert [x.precision for x in report.layers] == ["int8", "float", "int8", "float", "float"]


def test_a_back_end_keeps_its_patterns_and_constraints():
    uint8 = old.DTypeWithConstraints(dtype=torch.quint8, scale_min_lower_bound=2**-12)
    dtypes = old.DTypeConfig(uint8, uint8, torch.qint8, torch.float)
    fused = torch.ao.nn.intrinsic.ConvReLU2d
    wildcard = ao.utils.MatchAllNode
    residual = nn.ReLU, (operator.add, wildcard, (nn.BatchNorm2d, nn.Conv2d))
    backend = old.BackendConfig("npu").set_backend_pattern_configs(
        [
            old.BackendPatternConfig((nn.Conv2d, nn.ReLU)).set_fused_module(fused),
            old.BackendPatternConfig(fused).add_dtype_config(dtypes),
            old.BackendPatternConfig()._set_pattern_complex_format(residual),
            old.BackendPatternConfig(nn.Sequential),
        ]
    )
    with pytest.warns(UserWarning, match=r"left out: \(Sequential\)"):
        conv_relu, block = from_torch_ao(backend).configs
    assert conv_relu.ops == ("conv2d", "relu")
    (offer,) = conv_relu.dtype_configs
    assert offer.input == octavo.DTypeWithConstraints(dtype=quint8, scale_min_lower_bound=2**-12)
    assert block.ops == ("conv2d", "batch_norm", "add", "relu")


@pytest.mark.filterwarnings("error:These patterns")
def test_pytorchs_own_defaults_quantize_a_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(72, 9), nn.Sigmoid()).eval()
    batches = list(torch.randn(8, 4, 3, 8, 8))
    qconfig = from_torch_ao(ao.get_default_qconfig_mapping())
    backend = from_torch_ao(old.get_native_backend_config())
    fast = octavo.quantize(model, batches, qconfig=qconfig, backend=backend)
    assert {layer.precision for layer in fast.report.layers} == {"int8"}
    assert fast.report.sqnr_db > 30
    steps = fast(batches[0]) * 256
    assert torch.equal(steps, steps.round())
