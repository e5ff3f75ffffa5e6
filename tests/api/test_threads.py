import logging
import math
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import Model, assert_near, batches, with_linear
from torch import nn
from torch.nn import functional

import octavo
from octavo.graph.capture import tracing
from octavo.graph.capture.subject import plain_inference
from octavo.interop.torch_compile import backend


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def at_once(*jobs):
    barrier = threading.Barrier(len(jobs))

    def run(job):
        barrier.wait()
        with torch.no_grad():
            return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def settings():
    return {
        "streams": (sys.stdout, sys.stderr),
        "logging": logging.root.manager.disable,
        "fused attention": torch.backends.mha.get_fastpath_enabled(),
        "oneDNN": torch.backends.mkldnn.enabled,
        "anomalies": torch.is_anomaly_enabled(),
        "compiling": (torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        "symbolic": torch.fx._symbolic_trace.is_fx_symbolic_tracing(),
        "builtins": (repr(max(torch.tensor(1.0), 2.0)), repr(math.pow(2, 3))),
    }


def patched():
    return list(warnings.filters), len, max, nn.Module.__call__, torch.random.default_generator


def quantize_beside(job):
    """Run `job` in another thread in each run and trace of a model, and as that is decomposed."""
    results = []

    def pause(*_):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(job).result())

    class Pausing(torch.fx.Interpreter):
        def output(self, *args, **kwargs):
            pause()
            return output(self, *args, **kwargs)

    def body(m, x):
        pause()
        return m.second(m.first(x).flatten(0, 0).t().t())

    output = torch.fx.Interpreter.output
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.fx.Interpreter, "output", Pausing.output)
        fast = octavo.quantize(with_linear(body), batches(8, 16))
    assert fast.program, fast.report.notes
    assert {"first", "second"} <= {layer.name for layer in fast.report.layers}
    return results


def test_calls_at_once_give_the_models_that_they_give_in_turn():
    def job(model, data):
        return lambda: octavo.quantize(model, data)(data[0])

    convolutions = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1))
    branching = with_linear(lambda m, x: m.second(m.first(x) if x.sum() > 0 else x))
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    jobs = [
        job(convolutions, batches(4, 3, 8, 8)),
        job(branching, [torch.rand(8, 16) for _ in range(4)]),
        job(encoder, batches(4, 5, 16)),
    ]
    in_turn = [each() for each in jobs]
    before = settings(), patched()
    torch.testing.assert_close(at_once(*jobs), in_turn, rtol=0, atol=0)
    assert (settings(), patched()) == before


def test_another_thread_keeps_its_settings_output_and_warnings(capsys, caplog):
    def job():
        print("printed", file=sys.stderr)
        logging.getLogger("elsewhere").error("logged")
        warnings.warn("warned", stacklevel=1)
        return settings()

    with pytest.warns(UserWarning) as warned:
        seen = quantize_beside(job)
    assert seen == [settings()] * len(seen)
    assert capsys.readouterr().err == "printed\n" * len(seen)
    assert caplog.messages == ["logged"] * len(seen)
    assert [str(each.message) for each in warned] == ["warned"] * len(seen)


def test_a_filter_that_another_thread_adds_meanwhile_stays():
    count = iter(range(1000))
    added = quantize_beside(lambda: warnings.filterwarnings("ignore", f"number {next(count)}"))
    assert sum("number" in str(each[1]) for each in warnings.filters) == len(added)


def test_another_thread_draws_the_numbers_that_it_would_draw_alone():
    def job():
        if not drawn:
            torch.manual_seed(7)
        drawn.append(torch.rand(()))

    drawn = []
    quantize_beside(job)
    torch.manual_seed(7)
    assert drawn == [torch.rand(()) for _ in drawn]


def test_another_thread_runs_trains_and_builds_its_own_models():
    shared = nn.Linear(6, 6)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), shared, shared)
    x = torch.randn(2, 4, 8, 8)
    ready = [torch.compile(nn.Linear(8, 4), backend=each) for each in ("eager", backend)]
    ready.append(octavo.quantize(nn.Linear(8, 4), [x]))

    def job():
        gradients = torch.autograd.grad(model(x).square().sum(), shared.weight)
        return *gradients, nn.BatchNorm1d(3).running_var, *(each(x) for each in ready)

    alone = job()
    for beside in quantize_beside(job):
        torch.testing.assert_close(beside, alone, rtol=0, atol=0)


def test_a_compiled_model_in_another_thread_is_not_compiled_again():
    def count(graph, examples):
        graphs.append(graph)
        return graph.forward

    graphs, x = [], torch.randn(4, 16)
    model = with_linear(lambda m, x: m.first(x) / max(len(x.shape), 1))
    fast = torch.compile(model, backend=count)
    alone = fast(x)
    assert all(torch.equal(beside, alone) for beside in quantize_beside(lambda: fast(x)))
    assert len(graphs) == 1
    fast(x[:3])
    assert len(graphs) == 2


def test_a_failed_trace_says_nothing(capfd):
    model = with_linear(lambda m, x: m.first(x) if x.sum() > 0 else x)
    with warnings.catch_warnings(action="error"):
        octavo.prepare(model, torch.rand(4, 16))
    assert capfd.readouterr() == ("", "")


def test_first_compiled_calls_at_once_all_end_in_int8():
    model, x = with_linear(lambda m, x: m.second(m.first(x).relu())), torch.randn(8, 16)
    fast = torch.compile(model.eval(), backend=backend)
    with warnings.catch_warnings(action="error", category=UserWarning):
        first, *others = at_once(*[lambda: fast(x)] * 3)
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, model(x))
    assert_near(fast, model, x)


DRAWS = [
    lambda x: torch.randn(3, 20),
    lambda x: torch.rand_like(x),
    lambda x: torch.randint(9, (30,)),
    lambda x: torch.randint_like(x, 2, 9),
    lambda x: torch.randperm(20),
    lambda x: torch.normal(x, 2.0),
    lambda x: torch.poisson(x * 9),
    lambda x: x.clone().exponential_(),
    lambda x: x.bernoulli(),
    lambda x: x.multinomial(3),
    lambda x: functional.dropout(x),
    lambda x: functional.rrelu(-x, training=True),
    lambda x: functional.gumbel_softmax(x),
    lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    lambda x: torch.distributions.Beta(x, x).sample(),
    lambda x: nn.Linear(4, 4).weight,
    lambda x: torch.ops.aten.randn.default([5]),
    lambda x: torch.ops.aten.native_dropout.default(x, 0.5, True)[0],
    lambda x: torch.rand(5, generator=torch.Generator().manual_seed(3)),
    lambda x: torch.rand(5, generator=torch.manual_seed(4)) + torch.rand(5),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_entry_draws_one_stream_and_leaves_the_global_one_alone(draw):
    x = torch.rand(4, 8)
    torch.manual_seed(0)
    first, second = draw(x), draw(x)
    state = torch.get_rng_state()
    with plain_inference():
        assert torch.equal(draw(x), first)
        with plain_inference():
            assert torch.equal(draw(x), first)
        assert torch.equal(draw(x), second)
    assert torch.equal(torch.get_rng_state(), state)


def test_quantizing_draws_from_no_global_generator():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    model, data = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 6)), batches(4, 4, 8)
    before = states()
    octavo.quantize(model, data)
    assert states() == before


def test_a_model_that_seeds_its_own_noise_keeps_that_noise():
    def body(m, x):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return m.first(x) + torch.randn(16)

    model = Model(body, first=nn.Linear(16, 16))
    assert_near(octavo.quantize(model, batches(8, 16)), model, torch.randn(8, 16))


def test_a_pytorch_without_the_private_names_still_quantizes(monkeypatch):
    monkeypatch.setattr(tracing, "import_module", lambda name: SimpleNamespace())
    for name in ("_symbolic_trace", "traceback"):
        monkeypatch.setattr(tracing, name, SimpleNamespace())
    model, before = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(6, 6)), (settings(), patched())
    fast = octavo.quantize(model, batches(4, 3, 8, 8))
    assert fast.program
    assert_near(fast, model, torch.randn(2, 3, 11, 8))
    assert (settings(), patched()) == before
