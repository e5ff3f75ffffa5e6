"""A whole model on an adapter, among its callers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines.test_calls import poke
from small_programs import everything, sample

import octavo
from octavo import OctavoError
from octavo.cli.main import main
from octavo.engines.loading import create_engine
from octavo.program.file import write_program

pytestmark = pytest.mark.xdist_group("vulkan")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    write_program(everything(), path := tmp_path_factory.mktemp("vulkan") / "model.safetensors")
    return path


@pytest.fixture
def engine(saved):
    return octavo.load(saved, device="vulkan")


def test_any_size_is_one_submit_and_compiles_nothing(engine, monkeypatch):
    on_cpu, queue, submits = create_engine(everything()), engine.device.handle.queue, []
    compiled, submit = len(engine.device.pipelines), queue.submit
    monkeypatch.setattr(queue, "submit", lambda work: (submits.append(work), submit(work)))
    calls = [sample(), sample(5, 70, 33, seed=1), sample(1, 1, 2), sample(0), sample()]
    for inputs, outputs in [(inputs, engine(*inputs)) for inputs in calls]:
        for name, expected in on_cpu(*inputs).items():
            np.testing.assert_allclose(outputs[name], expected, 0.03, 0.03, strict=True)
    assert (len(submits), len(engine.device.pipelines)) == (len(calls), compiled)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ids, image: (poke(ids, 50), image),
        lambda ids, image: (poke(ids, 2**32 + 1), image),
        lambda ids, image: (ids, poke(image, np.nan)),
        lambda ids, image: (poke(ids, -1), poke(image, np.nan)),
        lambda ids, image: (ids, image[..., :1]),
    ],
)
def test_bad_input_gets_the_cpus_message_and_does_no_harm(engine, spoil):
    before, messages = engine(*sample())["scores"], set()
    for each in (engine, create_engine(everything())):
        with pytest.raises(OctavoError) as refusal:
            each(*spoil(*sample()))
        messages.add(str(refusal.value))
    assert len(messages) == 1
    np.testing.assert_array_equal(engine(*sample())["scores"], before)


def test_a_sample_depends_on_neither_its_batch_nor_other_threads(engine):
    ids, image = sample(batch=7, length=9, size=11)
    with ThreadPoolExecutor(4) as pool:
        alone = pool.map(lambda row: engine(ids[[row]], image[[row]])["scores"], range(7))
        together = copy.deepcopy(engine)(ids, image)["scores"]
        np.testing.assert_array_equal(np.concatenate([*alone]), together)


def test_the_profile_has_each_layers_time_on_the_adapter(engine, adapter):
    profile = octavo.profile(engine, *sample(4, 32, 32))
    layers = {layer.name: layer for layer in profile.layers}
    assert (layers["conv"].m, layers["conv"].n, layers["conv"].k) == (4 * 32 * 32, 16, 27)
    assert layers["conv"].kernel.startswith("gemm_")
    assert all(layer.seconds > 1e-8 for layer in profile.layers)
    assert adapter.name in str(profile)
    assert "timestamps" in profile.to_html()


def test_devices_lists_the_adapter_and_a_wrong_choice_names_it(saved, adapter, capsys):
    for command in (["devices"], ["profile", str(saved), "--device", "vulkan:99"]):
        with pytest.raises(SystemExit):
            main(command)
        assert adapter.name in "".join(capsys.readouterr())
    for choice in ("vulkan:0", f"vulkan:{adapter.name[:5].upper()}"):
        assert octavo.load(saved, choice).adapter == adapter
