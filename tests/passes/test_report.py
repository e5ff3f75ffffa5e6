import io
import json
import math

import pytest
from pass_checks import reference_of
from rich.console import Console
from torch import nn

import octavo
from octavo.report.decisions import LayerReport, Report


def test_int8_fraction_counts_multiply_adds():
    model = nn.Sequential(
        nn.Conv1d(4, 6, 3, groups=2), nn.ConvTranspose1d(6, 2, 2, stride=2), nn.Linear(16, 5)
    )
    mapping = octavo.QConfigMapping(module_name={"1": None})
    report = octavo.build_report(reference_of(model, 1, 4, 10, qconfig=mapping))
    assert [layer.multiply_adds for layer in report.layers] == [288, 192, 160]
    assert report.int8_fraction == 448 / 640


def test_a_long_report_folds_but_keeps_the_odd_layer_out():
    layers = [LayerReport(f"b.{n}.fc1", "Linear", "int8", "", 40.0 - n / 10) for n in range(200)]
    layers[7] = LayerReport("b.7.fc1", "Linear", "int16", "it hurt.")
    lines = Report(tuple(layers), 25.04, ("A note.",)).details().splitlines()
    assert lines[1] == "The output's SQNR is 25.0 dB."
    assert [line.split() for line in lines[5:7]] == [
        ["b.*.fc1", "Linear", "199", "int8", "20.1"],
        ["b.7.fc1", "Linear", "1", "int16"],
    ]
    assert lines[8:] == ["A note.", "b.7.fc1 (Linear) runs in int16: it hurt."]


def test_names_stay_text():
    report = Report((LayerReport("[red]a[/]\x1b[2J", "Linear", "float", "[/b] why"),))
    console = Console(file=io.StringIO(), width=200)
    console.print(report)
    for text in (str(report), report.details(), console.file.getvalue()):
        assert r"[red]a[/]\x1b[2J (Linear) stays in float: [/b] why" in text


def test_data_round_trip_is_strict_json():
    report = Report((LayerReport("a", "Linear", "int8", "", math.inf, 9),), -math.inf, ("n",), 0.5)
    assert Report.from_data(json.loads(json.dumps(report.to_data(), allow_nan=False))) == report
    for damaged in (None, {}, {**report.to_data(), "layers": [{"name": 3}]}):
        with pytest.raises(octavo.OctavoError, match="damaged"):
            Report.from_data(damaged)
