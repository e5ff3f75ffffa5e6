"""An engine among its callers: bad input, new sizes, copies and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from small_programs import everything, linear_program, sample

from octavo import OctavoError
from octavo.engines.cpu import compiler
from octavo.engines.cpu.builder import IS_X86
from octavo.engines.cpu.executable import generate
from octavo.engines.cpu.isa import ISAS
from octavo.engines.cpu.kernel import Workshop
from octavo.engines.loading import create_engine
from octavo.program.builder import ProgramBuilder
from octavo.program.expr import load
from octavo.program.interface import Input
from octavo.program.steps import Loop, Store


@pytest.fixture(scope="module", params=["cpu", "reference"])
def engine(request):
    return create_engine(everything(), request.param)


def poke(array, value):
    array = array.copy()
    array.flat[-1] = value
    return array


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ids, image: (poke(ids, 50), image), "table, which takes 0 to 49: ids holds .* 50"),
        (lambda ids, image: (poke(ids, -(2**62)), image), "ids holds -"),
        (lambda ids, image: (ids, poke(image, np.nan)), "image holds NaN"),
        (lambda ids, image: (ids, image.astype(float)), "image is float64"),
        (lambda ids, image: (ids.tolist(), image), "ids"),
        (lambda ids, image: (ids[0], image), "ids has shape"),
        (lambda ids, image: (ids, image[:, :2]), "image has shape"),
        (lambda ids, image: (ids, image[..., :1]), r"image.shape\[3\] is 1"),
        (lambda ids, image: (ids[:, :0], image), r"ids.shape\[1\] is 0"),
    ],
)
def test_bad_input_is_named_and_does_no_harm(engine, spoil, message):
    before = engine(*sample())["scores"]
    with pytest.raises(OctavoError, match=message):
        engine(*spoil(*sample()))
    np.testing.assert_array_equal(engine(*sample())["scores"], before)


def test_a_sample_does_not_depend_on_its_batch_or_on_its_strides(engine):
    ids, image = sample(batch=7, length=9, size=11)
    together = engine(ids, np.asfortranarray(image))["scores"]
    for row in range(7):
        alone = engine(ids[row : row + 1], image[row : row + 1])["scores"]
        np.testing.assert_array_equal(alone, together[row : row + 1])
    assert engine(ids[:0], image[:0])["scores"].shape == (0, 16)


def test_torch_in_gives_torch_out(engine):
    ids, image = map(torch.from_numpy, sample())
    scores = copy.deepcopy(engine)(image=image.requires_grad_(), ids=ids)["scores"]
    assert torch.equal(scores, torch.from_numpy(engine(*sample())["scores"]))


def test_a_new_size_compiles_nothing_and_spares_earlier_outputs():
    engine = create_engine(everything())
    first = engine(*sample())["pixels"]
    kept, compiled = first.copy(), len(compiler._libraries)
    assert engine(*sample(5, 70, 33, seed=1))["scores"].shape == (5, 16)
    assert len(compiler._libraries) == compiled
    np.testing.assert_array_equal(first, kept)


def test_eight_threads_share_one_engine():
    engine = create_engine(everything(), threads=3)
    calls = [sample(1 + n % 4, 3 + n, 40, seed=n) for n in range(16)]
    expected = [engine.run(inputs)[0] for inputs in calls]
    with ThreadPoolExecutor(8) as pool:
        for outputs, want in zip(pool.map(engine.run, calls * 20), expected * 20, strict=True):
            np.testing.assert_array_equal(outputs[0], want)


@pytest.mark.parametrize(
    ("name", "value"), [("OCTAVO_ISA", "mmx"), ("OCTAVO_THREADS", "0"), ("OCTAVO_THREADS", "two")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(OctavoError, match=name):
        create_engine(everything())


def test_an_array_that_misstates_its_shape_is_read_as_it_is():
    class Boastful(np.ndarray):
        shape = (10**6, 4)

    assert create_engine(linear_program(3, 4)).run([Boastful((2, 4), np.uint8)])[0].shape == (2, 3)


@pytest.mark.skipif(not IS_X86, reason="needs LLVM's x86 target")
def test_every_kernel_assembles_for_avx512_with_no_library_call():
    isa, program = ISAS["avx512vnni"], everything()
    shop = Workshop(isa, program.constants)
    for index, step in enumerate(program.steps):
        text = compiler.assembly(generate(step, shop, index).ir(), isa)
        assert "retq" in text
        assert "@PLT" not in text


def test_a_huge_output_reuses_memory_only_once_every_view_of_it_is_gone():
    builder = ProgramBuilder([Input("x", "float32", (1,))])
    output = builder.temporary("float32", (1 << 12, 1 << 11))
    value = load(builder.inputs[0].reshape((1, 1)).expand(output.shape))
    builder.steps.append(Loop("", output.shape, (Store(output, value),)))
    engine = create_engine(builder.finish([output]))
    corner = engine(torch.ones(1))[:2, :2]
    second = engine(np.full(1, 2, np.float32)).T[1:]
    place = second.ctypes.data
    assert (corner == 1).all() and (second == 2).all()
    del second
    assert engine(np.full(1, 3, np.float32)).T[1:].ctypes.data == place
    assert (corner == 1).all()
