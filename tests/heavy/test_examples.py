"""The examples that no quicker test runs, as a user would run them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.tasks import synthetic_image

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments, **variables):
    command = [sys.executable, EXAMPLES / name, *arguments]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ray_data_gives_the_same_bits():
    # Even with usage statistics off, Ray asks the clouds' metadata servers where it is, unless it
    # finds a cluster's configuration. Without clusters it keeps to the loopback address.
    with tempfile.TemporaryDirectory() as home:  # Short, since it will hold Unix sockets.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        output = output_of("ray_data.py", HOME=home, RAY_TMPDIR=home, RAY_ADDRESS="local", **local)
    assert "1000 rows, with the same bits as here: True" in output


def test_a_pretrained_timm_model(tmp_path):
    for seed in range(16):
        synthetic_image(seed, 224).save(tmp_path / f"{seed}.jpg")
    share, decibels = output_of("timm_model.py", tmp_path).split(" dB")[0].split("% int8, at")
    assert int(share) > 80
    assert float(decibels) > 20


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hub_pipeline.py", ["[{'label': 'POSITIVE'", "{'label': 'NEGATIVE'"]),
        ("sentence_embeddings.py", ["tensor([["]),
        ("onnx_export.py", ["the error is"]),
        ("process_pool.py", ["[["]),
    ],
)
def test_the_others(name, expected):
    output = output_of(name)
    assert all(text in output for text in expected)
