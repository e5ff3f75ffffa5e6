"""The tutorial and the reference pages show code that runs, and its real output."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
import torch

import octavo

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "backend_config.py"


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


@pytest.fixture(scope="module")
def tutorial():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        names = runpy.run_path(str(SCRIPT))
    return names, output.getvalue()


def test_the_tutorial_shows_its_script_and_what_that_prints(tutorial):
    for code in blocks("tutorial.md", "python"):
        assert code in SCRIPT.read_text()
    for text in blocks("tutorial.md", "text"):
        assert text in tutorial[1]


@pytest.mark.parametrize(
    ("batch_norm", "eps", "quantized"),
    [(False, 2**-12, ["linear", "conv"]), (True, 2**-12, ["linear"]), (False, 2**-13, [])],
)
def test_the_tutorials_three_experiments(tutorial, batch_norm, eps, quantized):
    names, _ = tutorial
    report = octavo.build_report(names["quantize_for_npu"](names["Net"](batch_norm), eps))
    assert [layer.name for layer in report.layers if layer.precision == "int8"] == quantized
    assert all(layer.reason for layer in report.layers if layer.precision == "float")


@pytest.mark.parametrize("page", ["tensors.md", "configuration.md", "migration.md"])
@pytest.mark.filterwarnings("ignore:Please use quant_min", "ignore::DeprecationWarning")
def test_examples_run(page):
    if page == "migration.md":
        pytest.importorskip("torch.ao.quantization")
    torch.manual_seed(0)
    exec("\n".join(blocks(page, "python")), {})
