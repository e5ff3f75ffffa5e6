"""Binding calls and building results, as a saved model does without torch."""

import json
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest

from octavo import OctavoError
from octavo.program.signature import Parameter, Signature
from octavo.program.structure import Constant, Group, Slot

A, B, C = (np.zeros(size) for size in (1, 2, 3))
Pair = namedtuple("Pair", "scores loss")
SIGNATURE = Signature(
    parameters=(
        Parameter("x", Slot()),
        Parameter("state", Group("tuple", (0, 1), (Slot(), Slot()))),
        Parameter("gain", Constant(2.0)),
        Parameter("mask", Constant(None), optional=True),
    ),
    positions=("x", "state", "mask"),
    output=Group("record", Pair._fields, (Slot(), Constant(None)), lambda items: Pair(**items)),
    output_dtypes=("float32",),
)


def test_arguments_bind_by_position_or_name_in_any_order():
    for args, kwargs in [
        ((A, (B, C)), {"gain": 2.0}),
        ((A, [B, C], None), {"gain": 2}),
        ((), {"gain": 2.0, "state": (B, C), "x": A}),
    ]:
        assert [len(x) for x in SIGNATURE.bind(args, kwargs)] == [1, 2, 3]
    assert SIGNATURE.input_names == ("x", "state[0]", "state[1]")


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((A, (B, C)), {}, "gain is missing"),
        ((A, (B, C)), {"gain": 3.0}, r"gain was always 2\.0"),
        ((A, (B, C), A), {"gain": 2.0}, "mask was always None.*a tensor"),
        ((A, (B,)), {"gain": 2.0}, "state must be a tuple of 2"),
        ((None, (B, C)), {"gain": 2.0}, "x must be a tensor"),
        ((A, (B, C)), {"gain": 2.0, "extra": 1}, "extra was not given in calibration"),
        ((A, (B, C)), {"gain": 2.0, "x": A}, "x was given both"),
        ((A, (B, C), None, 2.0), {}, "takes 3 positional arguments"),
    ],
)
def test_what_cannot_be_honoured_raises(args, kwargs, message):
    with pytest.raises(OctavoError, match=message):
        SIGNATURE.bind(args, kwargs)


def test_a_class_becomes_a_dict_unless_asked_for():
    assert SIGNATURE.build([7]) == {"scores": 7, "loss": None}
    assert SIGNATURE.build([7], own_classes=True) == Pair(7, None)
    assert SIGNATURE.output_names == ("scores",)


def test_it_survives_json():
    assert Signature.from_data(json.loads(json.dumps(SIGNATURE.to_data()))) == SIGNATURE


@pytest.mark.parametrize(
    "damage",
    [
        {"parameters": 3},
        {"positions": [1]},
        {"output": {"tuple": [[0, "matrix"]]}},
        {"output": {"value": [1]}},
        {"output_dtypes": ["float32", "float32"]},
        replace(SIGNATURE, parameters=(Parameter("x", Slot(), optional=True),)).to_data(),
    ],
)
def test_damaged_data_raises(damage):
    with pytest.raises(OctavoError, match="signature is damaged"):
        Signature.from_data(SIGNATURE.to_data() | damage)
