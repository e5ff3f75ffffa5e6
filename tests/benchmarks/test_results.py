import math

import pytest

from benchmarks.results import Race, Result, summary


def ranked(*results):
    race = Race("model", "batch 1", "top-1", list(results))
    race.rank()
    return race


@pytest.mark.parametrize("broken_db", [9.9, math.nan])
def test_a_broken_peer_is_not_the_fastest(broken_db):
    race = ranked(
        Result("torch-float", 12.0),
        Result("ort-int8", 2.0, sqnr_db=broken_db),
        Result("openvino-int8", 6.0, sqnr_db=10.0),
        Result("octavo", 3.0, sqnr_db=30.0),
    )
    assert race.fastest_peer == "openvino-int8"
    assert [result.ratio for result in race.results] == [0.5, 3.0, 1.0, 2.0]


def test_the_summary_is_a_geometric_mean():
    races = [ranked(Result("torch-float", ms), Result("octavo", 1.0)) for ms in (1.0, 4.0)]
    assert summary(races).endswith("geometric mean 2.00, lowest 1.00")
