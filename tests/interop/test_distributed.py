import copy
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import octavo

pytestmark = pytest.mark.xdist_group("distributed")

SCRIPT = Path(__file__).with_name("two_ranks.py")
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
MODEL, BATCHES = script.model_and_batches()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, SCRIPT, folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=300,
    )
    return [pickle.loads((folder / rank).read_bytes()) for rank in "01"]


@pytest.fixture(scope="module")
def fast():
    return octavo.quantize(MODEL, BATCHES)


def test_merged_ranges_are_those_of_one_process(ranks):
    expected = script.ranges(script.calibrated(MODEL, BATCHES[0], BATCHES))
    for rank in ranks:
        torch.testing.assert_close(rank["ranges"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("split", ["fast", "alone"])
def test_every_rank_gets_the_model_of_one_process(ranks, fast, split):
    for rank in ranks:
        assert torch.equal(rank[split](BATCHES[3]), fast(BATCHES[3]))
        assert rank[split].report.sqnr_db == pytest.approx(fast.report.sqnr_db)
        assert rank[split].program.interface == fast.program.interface


def test_a_bad_batch_on_one_rank_stops_all(ranks):
    assert ranks[0]["error"] == f"Rank 1 failed: {ranks[1]['error']}"
    assert "NaN" in ranks[1]["error"]


def test_parallel_training_is_training_on_the_joined_batches(ranks):
    trainable = octavo.prepare_qat(MODEL, BATCHES[0], other_batches=BATCHES)
    script.train(trainable, torch.cat(BATCHES[:8]).split(4))
    torch.testing.assert_close(ranks[0]["state"], trainable.state_dict(), rtol=0, atol=1e-4)
    assert torch.equal(*(rank["trained"](BATCHES[8]) for rank in ranks))


def test_it_needs_a_process_group():
    with pytest.raises(octavo.OctavoError, match="init_process_group"):
        octavo.quantize(MODEL, BATCHES, distributed=True)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_that_has_run_serves_in_a_pool(fast, method):
    expected = [copy.deepcopy(fast)(x) for x in BATCHES]
    with multiprocessing.get_context(method).Pool(1) as pool:
        actual = pool.map_async(fast, BATCHES).get(timeout=120)
    assert all(map(torch.equal, actual, expected))


def test_sending_a_model_holds_no_file_open_for_each_weight(fast):
    ForkingPickler.dumps(twin := copy.deepcopy(fast))
    assert not any(tensor.is_shared() for tensor in twin.reference.buffers())
