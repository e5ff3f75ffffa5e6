"""Rotating a Linear's input: where it is done, what it gains, and that every reader copes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from engine_checks import run_everywhere
from small_models import batches, with_spikes
from small_programs import rotating_program
from torch import nn

import octavo
from octavo.accuracy import refine
from octavo.config.built_in import BUILT_IN
from octavo.graph.rotation import rotated, rotation_from
from octavo.program.steps import expressions
from octavo.program.verify import verify


def rotating_steps(fast):
    return [x for x in fast.program.steps if "hadamard" in {node.op for node in expressions(x)}]


def sqnr_db(expected, actual):
    return float(20 * torch.log10(expected.norm() / (actual - expected).norm()).detach())


@pytest.fixture(scope="module")
def spiky():
    model, data = with_spikes()
    return model, data, octavo.quantize(model, data[:-1])


@pytest.mark.parametrize("width", [16, 48, 2064])
def test_the_primitive_is_hadamards_matrix(width):
    rng = np.random.default_rng(0)
    whole = rng.integers(-999, 999, (19, width)).astype(np.float32)
    calls = [whole], [rng.standard_normal((3, width), np.float32)]
    (once, *_), _ = run_everywhere(rotating_program(width), *calls)
    np.testing.assert_array_equal(once, rotated(torch.from_numpy(whole)))


def test_a_row_must_be_whole_blocks():
    with pytest.raises(octavo.OctavoError, match="not whole blocks"):
        verify(rotating_program(40))


def test_it_gains_where_single_values_stand_out(spiky, monkeypatch):
    model, (*data, x), fast = spiky
    monkeypatch.setattr(refine, "rotate", lambda *_: 0.0)
    with_it, without = fast, octavo.quantize(model, data)
    assert rotating_steps(with_it) and not rotating_steps(without)
    assert with_it.report.int8_fraction >= without.report.int8_fraction
    assert sqnr_db(model(x), with_it(x)) > sqnr_db(model(x), without(x)) + 1


def test_the_norm_the_rotation_and_the_quantize_are_one_step(spiky):
    _, data, fast = spiky
    assert len(rotating_steps(fast)[0].stores) == 3
    run_everywhere(fast.program, [data[0].numpy()], [data[1][:1, :3].numpy()])


def test_each_layers_error_is_in_the_float_models_units(spiky):
    model, data, fast = spiky
    layers = octavo.compare(model, fast, data[-1:]).layers
    assert min(min(x.sqnr_db, x.accumulated_sqnr_db) for x in layers) > 35


@pytest.mark.parametrize("width", [64, 72])
def test_even_or_ragged_inputs_are_left_alone(width):
    torch.manual_seed(0)
    data = [x if width == 64 else x**5 for x in batches(32, width, count=8)]
    assert not rotating_steps(octavo.quantize(nn.Linear(width, 32), data))


def test_another_back_end_is_not_asked_to_rotate():
    theirs = replace(BUILT_IN["cpu"], name="theirs")
    assert not rotating_steps(octavo.quantize(*with_spikes(), backend=theirs))


def test_a_graph_whose_matrix_was_edited_is_lowered_as_it_stands():
    model, data = with_spikes()
    reference = octavo.convert_to_reference(octavo.refine(octavo.prepare(model, data[0]), data))
    for _, product, _ in filter(None, map(rotation_from, reference.graph.nodes)):
        getattr(reference, product.args[1].target)[0] *= 0.5
    fast = octavo.convert(reference)
    assert not rotating_steps(fast)
    assert sqnr_db(reference(data[0]), fast(data[0])) > 45


def test_a_tied_table_is_rotated_back_and_stored_once():
    torch.manual_seed(0)
    table, head = nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False)
    table.weight.data **= 3
    head.weight = table.weight
    model, data = (
        nn.Sequential(table, nn.LayerNorm(64), head),
        list(torch.randint(2000, (9, 4, 16))),
    )
    fast = octavo.quantize(model, data[:-1])
    assert sum(x.size == 2000 * 64 for x in fast.program.constants.values()) == 1
    assert sum(x.op == "hadamard" for step in fast.program.steps for x in expressions(step)) == 2
    assert sqnr_db(model(data[-1]), fast(data[-1])) > 35
    assert min(x.sqnr_db for x in octavo.compare(model, fast, data[-1:]).layers) > 35


def test_training_goes_on_from_a_rotated_graph():
    model, data = with_spikes()
    trainable = octavo.prepare_qat(octavo.refine(octavo.prepare(model, data[0]), data))
    optimizer = torch.optim.SGD(trainable.parameters(), 1e-3)
    (trainable(data[0]) - model(data[0]).detach()).square().mean().backward()
    optimizer.step()
    fast = octavo.convert(trainable)
    assert rotating_steps(fast) and sqnr_db(model(data[1]), fast(data[1])) > 35
