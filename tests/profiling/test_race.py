"""The race of fully connected layers checks each result before it times it."""

import numpy as np
import pytest
import torch

from octavo.bench.fully_connected import race
from octavo.bench.layers import installed_runtimes
from octavo.bench.results import FLOAT, OCTAVO, LayerResult, layer_tables
from octavo.bench.shapes import FBGEMM_SHAPES, Shape
from octavo.errors import OctavoError

SHAPE = Shape(300, 5, 37)


def spoiled(name, change):
    runtime = installed_runtimes()[name]

    def make(layer, threads):
        job = runtime(layer, threads)
        return lambda: change(np.asarray(job()))

    return make


def spoil_one_value(output):
    output[123, 4] += 1
    return output


def test_every_installed_runtime_is_right_and_timed():
    runtimes = installed_runtimes()
    settings = torch.get_num_threads(), torch.backends.quantized.engine
    results = list(race([SHAPE, Shape(1, 1, 1)], [2], runtimes, 0.001))
    assert [(x.m, x.threads, x.caches) for x in results[:2]] == [
        (300, 2, "warm"),
        (300, 2, "flushed"),
    ]
    assert all(x.wrong == () and [*x.seconds] == [*runtimes] for x in results)
    assert (torch.get_num_threads(), torch.backends.quantized.engine) == settings


def test_a_wrong_peer_is_named_and_not_timed():
    runtimes = {name: installed_runtimes()[name] for name in (OCTAVO, FLOAT)}
    runtimes["faulty"] = spoiled(FLOAT, spoil_one_value)
    results = list(race([SHAPE], [1], runtimes, 0.001))
    assert all(x.wrong == ("faulty",) and "faulty" not in x.seconds for x in results)
    assert "wrong" in str(layer_tables(results, [*runtimes])[2])


@pytest.mark.parametrize("change", [spoil_one_value, lambda x: np.nextafter(x, np.float32(9))])
def test_a_wrong_result_of_octavo_stops_the_race(change):
    runtimes = {OCTAVO: spoiled(OCTAVO, change), FLOAT: installed_runtimes()[FLOAT]}
    with pytest.raises(OctavoError, match=r"wrong for M, N, K = \(300, 5, 37\)"):
        next(race([SHAPE], [1], runtimes, 0.001))


def test_the_speed_up_is_over_the_fastest_other():
    results = [
        LayerResult(10, 10, 10, 1, "warm", {OCTAVO: 1e-6, FLOAT: 9e-6, "peer": 8e-6}, ()),
        LayerResult(1, 2, 3, 1, "warm", {OCTAVO: 2e-6, FLOAT: 1e-6, "peer": 8e-6}, ()),
    ]
    assert [(x.speedup, x.gops) for x in results] == [
        (8, pytest.approx(2)),
        (0.5, pytest.approx(0.006)),
    ]
    assert (
        "2.00 in geometric mean, and 0.50 at worst (1,2,3)" in layer_tables(results, [OCTAVO])[-1]
    )
    assert len(set(FBGEMM_SHAPES)) == 36
