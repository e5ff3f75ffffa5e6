"""A seeded slice of `fuzzing.fuzz`."""

import json
import subprocess
import sys
import typing
from pathlib import Path

from fuzzing.seeds import write_seeds

from octavo.program.file import read_program
from octavo.program.steps import Step


def test_each_mutation_of_a_file_is_refused_or_runs_safely(tmp_path):
    write_seeds(tmp_path)
    paths = [path for path in tmp_path.glob("*.safetensors") if path.stem != "version_1"]
    steps = [step for path in paths for step in read_program(path).steps]
    assert {type(step) for step in steps} == set(typing.get_args(Step))
    assert any(getattr(step, "live", None) for step in steps)

    command = [sys.executable, "-m", "fuzzing.fuzz", tmp_path, "--count", "2000"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads(done.stdout)
    assert min(outcomes["ran"], outcomes["refused at the call"]) > 20
