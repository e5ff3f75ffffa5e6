"""On random graphs of ATen ops with free sizes, PyTorch and the two engines agree.

Set OCTAVO_TEST_GRAPHS to try more of them.
"""

import json
import os

import numpy as np
import pytest
from engine_checks import ALL_ISAS, run_everywhere
from random_graphs import RandomGraph

from octavo.engines.reference.engine import ReferenceEngine
from octavo.lowering.lower import lower
from octavo.program.encoding import decode, encode

COUNT = int(os.environ.get("OCTAVO_TEST_GRAPHS", "150"))


def check(seed, isas):
    graph = RandomGraph(seed)
    program = lower(graph.module)
    program = decode(json.loads(json.dumps(encode(program))), program.constants)
    if isas:
        results = run_everywhere(program, *graph.calls, isas=isas)
    else:
        results = map(ReferenceEngine(program).run, graph.calls)
    for call, outputs in enumerate(results):
        for value, got in zip(graph.outputs, outputs, strict=True):
            want = value.results[call].numpy()
            where = f"seed {seed}, call {call}, {value.node} of\n{graph.module.graph}"
            if value.is_exact:
                np.testing.assert_array_equal(got, want, where, strict=True)
            else:
                slack = 1e-4 * (1 + np.abs(want).max(initial=0))
                np.testing.assert_allclose(got, want, 0, slack, err_msg=where, strict=True)


@pytest.mark.parametrize("part", range(4))
def test_the_reference_engine_follows_pytorch(part):
    for seed in range(part, COUNT, 4):
        check(seed, isas=[])


@pytest.mark.parametrize("seed", range(COUNT, COUNT + COUNT // 25))
def test_the_cpu_engine_has_the_same_bits(seed):
    check(seed, ALL_ISAS)
