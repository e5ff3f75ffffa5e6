"""The terminal table, JSON, CSV and the trace show the same data, and names stay text."""

import csv
import io
import json
from dataclasses import replace
from itertools import pairwise

import pytest
from rich.console import Console

import octavo
from octavo.report.comparison import Comparison, LayerComparison, OutputComparison


def rendered(profile, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(profile)
    return console.file.getvalue()


@pytest.mark.parametrize("width", [80, 200])
def test_the_terminal_shows_whole_names_as_text(hostile, hostile_names, width):
    for text in (str(hostile), rendered(hostile, width)):
        assert all(name in text for name in hostile_names[:3])
        assert "[red]\\x1b[2J" in text
        assert "\x1b" not in text
        assert ["48", "1024", "256"] in ([*line.split()][-10:-7] for line in text.splitlines())


def test_a_long_table_folds_equal_layers_but_not_a_faulty_one(hostile):
    layers = [replace(hostile.layers[0], name=f"blocks.{i}.fc") for i in range(40)]
    layers[7] = replace(layers[7], kernel="gemm_words")
    text = str(replace(hostile, layers=tuple(layers)))
    assert "blocks.*.fc (x39)" in text
    assert "blocks.7.fc" in text


def test_json_is_strict_and_holds_the_names_unchanged(hostile, hostile_names):
    data = json.loads(hostile.to_json(), parse_constant=pytest.fail)
    assert [layer["name"] for layer in data["layers"]] == hostile_names
    assert [layer["sqnr_db"] for layer in data["layers"]] == [41.5, 30.25, "inf", 35.0]
    assert [layer["phases"] for layer in data["layers"]] == [x.phases for x in hostile.layers]
    assert (data["seconds"], len(data["steps"])) == (hostile.seconds, len(hostile.steps))
    assert data["machine"]["levels"][0]["name"] == "L2"


def test_csv_has_no_formulas(hostile):
    rows = list(csv.DictReader(io.StringIO(hostile.to_csv())))
    assert [row["name"] for row in rows[:2]] == ["<script>", "'=1+1"]
    assert [float(row["seconds"]) for row in rows] == [x.seconds for x in hostile.layers]
    assert float(rows[3]["gemm_seconds"]) == hostile.layers[3].phases["gemm"]
    for text in ("+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"):
        layer = replace(hostile.layers[0], name=text, reason=text, sqnr_db=-3.0)
        (row,) = csv.DictReader(io.StringIO(replace(hostile, layers=(layer,)).to_csv()))
        assert {row["name"][0], row["reason"][0]} <= {"'", "\\"}
        assert row["sqnr_db"] == "-3.0"


def test_the_trace_lays_layers_kernels_and_phases_end_to_end(hostile, hostile_names):
    events = [x for x in json.loads(hostile.to_trace())["traceEvents"] if x["ph"] == "X"]
    layers, kernels, phases = ([x for x in events if x["tid"] == track] for track in (1, 2, 3))
    assert [x["name"] for x in layers] == hostile_names
    assert [x["name"] for x in kernels] == [step.kernel for step in hostile.steps]
    assert {"choose", "pack", "gemm", "epilogue"} <= {x["name"] for x in phases}
    for track in (layers, kernels, phases):
        assert sum(x["dur"] for x in track) == pytest.approx(1e6 * hostile.layer_seconds, abs=0.1)
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.0011 for a, b in pairwise(track))


def test_a_comparison_brings_its_errors(hostile):
    calls = (("=1+1", 25.0, 21.0), ("=1+1", 27.0, 20.0), ("<script>", 40.0, 40.0))
    layers = tuple(LayerComparison(name, "Linear", "int8", *errors) for name, *errors in calls)
    joined = hostile.with_errors(Comparison((OutputComparison("output", 19.0),), layers))
    assert [layer.sqnr_db for layer in joined.layers] == [40, 25, None, None]
    assert "=1+1: 25.0 dB in int8, 20.0 dB accumulated" in joined.to_html()
    assert "output 19.0 dB" in joined.to_html()
    assert "dB accumulated" not in hostile.to_html()


def test_save_picks_the_view_by_the_name(hostile, tmp_path):
    views = {"a.HTML": "html", "a.csv": "csv", "a.json": "json", "a.trace.json": "trace"}
    for name, view in views.items():
        hostile.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().decode() == getattr(hostile, f"to_{view}")()
    (tmp_path / "model.safetensors").write_text("weights")
    with pytest.raises(octavo.OctavoError, match=r"End it with \.html"):
        hostile.save(tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors").read_text() == "weights"
    with pytest.raises(octavo.OctavoError, match="Cannot write"):
        hostile.save(tmp_path / "absent" / "a.csv")
