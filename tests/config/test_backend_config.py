import dataclasses
import json
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo import (
    AccumulatorBounds,
    BackendConfig,
    BackendPatternConfig,
    DTypeConfig,
    DTypeWithConstraints,
    ObservationType,
    OctavoError,
    QConfig,
    QConfigMapping,
    qint8,
    qint32,
    quint8,
)

EVERY_FIELD = BackendConfig(
    name="npu",
    configs=[
        BackendPatternConfig(
            pattern=(nn.Conv2d, nn.BatchNorm2d, operator.add, F.relu),
            dtype_configs=[
                DTypeConfig(
                    input_dtype=DTypeWithConstraints(
                        dtype=quint8,
                        quant_min_lower_bound=1,
                        quant_max_upper_bound=127,
                        scale_min_lower_bound=2**-12,
                        scale_max_upper_bound=0.7,
                        scale_exact_match=0.1,
                        zero_point_exact_match=3,
                    ),
                    output_dtype=quint8,
                    weight_dtype=qint8,
                    bias_dtype=qint32,
                    accumulator=AccumulatorBounds(pair_sum=128, weight_group_norm=99),
                ),
                DTypeConfig(input_dtype=qint8, weight_dtype=qint8, is_dynamic=True),
            ],
        ),
        BackendPatternConfig(
            pattern=nn.MaxPool2d, observation_type=ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT
        ),
    ],
)


@pytest.mark.parametrize("backend", [EVERY_FIELD, "cpu", "unbounded"])
def test_round_trips(backend):
    backend = octavo.get_backend_config(backend)
    assert json.loads(backend.to_json()) == backend.to_dict()
    assert BackendConfig.from_dict(backend.to_dict()) == backend
    assert BackendConfig.from_json(backend.to_json().encode("utf-8-sig")) == backend
    with pytest.raises(dataclasses.FrozenInstanceError):
        backend.name = "other"


@pytest.mark.parametrize(
    "spellings",
    [
        (nn.ReLU, F.relu, torch.relu, torch.relu_, torch.ops.aten.relu.default, "relu", "ReLU"),
        (operator.add, operator.iadd, torch.add, torch.Tensor.add, "add"),
        (nn.ConvTranspose2d, F.conv_transpose2d, "conv_transpose2d"),
        (nn.MaxPool2d, F.max_pool2d, "max_pool2d"),
        (nn.BatchNorm1d, nn.BatchNorm2d, F.batch_norm),
        (nn.Flatten, torch.reshape, "view"),
    ],
)
def test_spellings_of_an_op_are_one_pattern(spellings):
    assert len({BackendPatternConfig(pattern=op) for op in spellings}) == 1


def with_pattern(**pattern):
    return lambda: BackendConfig.from_dict({"configs": [{"dtype_configs": [], **pattern}]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BackendPatternConfig(pattern="linaer"), "nearest are 'linear'"),
        (lambda: BackendPatternConfig(pattern=nn.Sequential), "Sequential is not an op"),
        (lambda: BackendPatternConfig(pattern=(nn.ReLU, nn.Conv2d)), "forward order"),
        (lambda: BackendPatternConfig(pattern="relu", dtype_configs=DTypeConfig()), "list of"),
        (lambda: DTypeConfig(input_dtype=torch.float16), "not a quantized dtype"),
        (lambda: DTypeConfig(weight_dtype=qint32), "weight_dtype"),
        (lambda: DTypeConfig(weight_dtype=qint8, bias_dtype=qint32), "static input"),
        (lambda: DTypeConfig(is_dynamic=True), "dynamic"),
        (lambda: DTypeWithConstraints(dtype=qint8, quant_max_upper_bound=255), "-128..127"),
        (lambda: DTypeWithConstraints(dtype=qint8, zero_point_exact_match=128), "exclude"),
        (lambda: octavo.get_backend_config("CPU"), "nearest are .*'cpu'"),
        (lambda: BackendConfig.from_json("{"), "not JSON"),
        (lambda: BackendConfig.from_json("[]"), "not the data"),
        (with_pattern(pattern="relu", colour=1), "colour"),
        (with_pattern(pattern="relu", observation_type="SHARE"), "SHARE"),
        (with_pattern(pattern="os.system"), "not an op"),
        (lambda: QConfig(activation=octavo.MinMaxObserver), "MinMaxObserver()"),
        (lambda: QConfig(weight=octavo.DynamicObserver()), "only inputs"),
        (lambda: QConfigMapping(module_name={"fc": "int8"}), r"module_name\['fc'\]"),
        (lambda: QConfigMapping(module_name_regex={"(": None}), "regular expression"),
        (lambda: QConfigMapping(call_index={"fc": None}), r"\(path, n\)"),
    ],
)
def test_bad_configuration(make, message):
    with pytest.raises(OctavoError, match=message):
        make()
