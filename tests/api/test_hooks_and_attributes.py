import copy
import inspect
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from small_models import assert_near, batches
from tiny_hub import bert, tokenized
from torch import nn
from torch.nn.utils import prune

import octavo
from octavo.graph.capture.calls import with_signature


class Scaled(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.body = nn.Linear(16, 16), nn.Linear(16, 16)
        self.gain, self.options, self._floor = 2.0, {"limits": [float("nan"), 9.0]}, None
        self.config = SimpleNamespace(slope=0.1)
        self.register_buffer("offset", torch.zeros(16))

    def forward(self, x):
        x = nn.functional.leaky_relu(self.first(x), self.config.slope) + self.offset
        return (self.body(x) * self.gain + self.shift).clamp(self._floor, self.options["limits"][1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(8, 16)


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    return octavo.quantize(Scaled(), batches(8, 16))


@pytest.fixture(params=[copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def fast(original, request):
    return request.param(original)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "gain", 3.0),
        lambda m: setattr(m, "shift", 1.0),
        lambda m: setattr(m, "_floor", 0.0),
        lambda m: setattr(m, "first", nn.Identity()),
        lambda m: setattr(m, "body", nn.Identity()),
        lambda m: setattr(m, "offset", torch.ones(16)),
        lambda m: setattr(m, "config", SimpleNamespace(slope=1)),
        lambda m: delattr(m, "gain"),
        lambda m: m.add_module("first", nn.Identity()),
        lambda m: m.register_buffer("offset", torch.ones(16)),
    ],
)
def test_what_the_kernels_were_made_from_cannot_be_set(fast, original, x, change):
    with pytest.raises(octavo.OctavoError, match="Set it on the float model"):
        change(fast)
    assert torch.equal(fast(x), original(x))


def test_a_write_inside_an_attribute_stops_calls_until_it_is_undone(fast, original, x, tmp_path):
    fast.options["limits"][1] = 0.1
    with pytest.raises(octavo.OctavoError, match="options cannot change"):
        fast(x)
    fast.options["limits"][1], fast.config.slope = 9.0, 0.5
    with pytest.raises(octavo.OctavoError, match=r"config\.slope cannot change"):
        fast.save(tmp_path / "model")
    fast.config.slope = 0.1
    assert torch.equal(fast(x), original(x))


def test_other_attributes_are_free(fast):
    fast.gain, fast.owner = 2.0, "a"
    fast.owner, fast.metadata = "b", {}
    assert (fast.train().gain, fast.owner, fast.program.metadata) == (2.0, "b", {})


def test_the_labels_of_a_config_may_change_and_its_flags_may_not():
    data = tokenized()
    fast = octavo.quantize(bert(transformers.BertForSequenceClassification), data)
    fast.config.id2label = {0: "no", 1: "yes"}
    fast(**data[0])
    fast.config.output_hidden_states = True
    with pytest.raises(octavo.OctavoError, match="output_hidden_states"):
        fast(**data[0])


def test_a_hook_on_the_result_fires_and_is_not_left_out_of_a_file(fast, original, x, tmp_path):
    with fast.register_forward_hook(lambda module, args, output: -output):
        assert torch.equal(fast(x), -original(x))
        with pytest.raises(octavo.OctavoError, match="has a hook"):
            fast.save(tmp_path / "model")
    fast.save(tmp_path / "model")
    fast.forward = partial(lambda x: -original(x))
    with pytest.raises(octavo.OctavoError, match="another forward"):
        fast.save(tmp_path / "model")


def test_no_module_inside_the_result_takes_a_hook(fast):
    for module in list(fast.modules())[1:]:
        for register in (module.register_forward_hook, module.register_forward_pre_hook):
            with pytest.raises(octavo.OctavoError, match="fused"):
                register(print)


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, module, args, output):
        self.seen.append(output)

    def and_double(self, module, args, output):
        self.seen.append(output)
        return 2 * output


def keep_in(seen, module, args, output):
    seen.append(output)


@pytest.mark.parametrize(
    "hook_of",
    [
        lambda recorder: recorder,
        lambda recorder: recorder.and_double,
        lambda recorder: partial(keep_in, recorder.seen),
        lambda recorder: lambda module, args, output: recorder.seen.append(output) or -output,
    ],
)
@pytest.mark.parametrize("path", ["", "first"])
def test_a_hook_that_records_goes_on_seeing_real_tensors(hook_of, path, x):
    model, recorder = Scaled(), Recorder()
    model.get_submodule(path).register_forward_hook(hook_of(recorder))
    fast = octavo.quantize(model, batches(8, 16))
    assert {type(each) for each in recorder.seen} == {torch.Tensor}
    recorder.seen.clear()
    assert_near(fast, model, x)
    quantized, expected = recorder.seen
    assert 0 < (quantized - expected).norm() < expected.norm() / 10
    assert any("has a hook" in note for note in fast.report.notes)


def test_a_hook_that_prints_goes_on_printing(x, capsys):
    model = Scaled()
    model.first.register_forward_pre_hook(lambda module, args: print(type(args[0]).__name__))
    fast = octavo.quantize(model, batches(8, 16))
    assert set(capsys.readouterr().out.split()) == {"Tensor"}
    fast(x)
    assert capsys.readouterr().out == "Tensor\n"


def halve_weight(module, args):
    module.weight = module.raw / 2


def with_computed_weight(layer):
    layer.raw = layer._parameters.pop("weight")
    layer.register_forward_pre_hook(halve_weight)


def negate_in_place(module, args, output):
    output.neg_()


@pytest.mark.parametrize(
    "install",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.spectral_norm,
        with_computed_weight,
        lambda layer: layer.register_forward_hook(negate_in_place),
        lambda layer: layer.register_forward_hook(lambda m, args, y: y + layer.bias.sum()),
        lambda layer: layer.register_forward_pre_hook(lambda m, args: args[0].tanh()),
    ],
)
def test_a_hook_that_only_changes_values_is_saved(install, x, tmp_path):
    install((model := Scaled()).first)
    octavo.quantize(model, batches(8, 16)).save(tmp_path / "model")
    assert_near(octavo.load(tmp_path / "model"), model, x)


class Tapped(Scaled):
    def __init__(self, by_closure, is_read=True):
        super().__init__()
        self.taps, self.is_read = {}, is_read
        closure = lambda *seen: self.tap(*seen)  # noqa: E731
        self.first.register_forward_hook(closure if by_closure else self.tap)

    def tap(self, module, args, output):
        self.taps["first"] = output

    def forward(self, x):
        return super().forward(x) + (self.taps["first"] if self.is_read else 0)


@pytest.mark.parametrize("by_closure", [False, True])
def test_features_that_the_model_takes_from_its_own_hooks_are_saved(by_closure, x, tmp_path):
    model, data = Tapped(by_closure), batches(8, 16)
    with torch.no_grad():
        model(data[0])
    last = model.taps["first"]
    octavo.quantize(model, data).save(tmp_path / "model")
    assert model.taps["first"] is last
    assert_near(octavo.load(tmp_path / "model"), model, x)


class Explainer:
    def __init__(self, model):
        self.model = model
        model.first.register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.features = output


def test_a_hook_whose_record_would_be_lost_in_a_copy_is_refused(x):
    annotated = Scaled()
    annotated.first.register_forward_hook(lambda module, args, y: setattr(module, "last", y))
    for model in (Tapped(True, is_read=False), Explainer(Scaled()).model, annotated):
        with pytest.raises(octavo.OctavoError, match="hook on first only stores"):
            octavo.quantize(model, [x])


def test_a_hook_on_all_modules_is_refused(x):
    hook = nn.modules.module.register_module_forward_hook(seen := Recorder())
    with hook, pytest.raises(octavo.OctavoError, match="all modules"):
        octavo.quantize(Scaled(), [x])
    assert {type(each) for each in seen.seen} == {torch.Tensor}


def test_a_pickle_of_an_earlier_version_is_guarded_too(original, x):
    old = copy.deepcopy(original)
    vars(old)["forward"] = with_signature(old.body.forward, inspect.signature(old.forward))
    del vars(old)["_fixed"], vars(old)["_forward"]
    fast = pickle.loads(pickle.dumps(old))
    assert torch.equal(fast(x), original(x))
    with pytest.raises(octavo.OctavoError, match="gain cannot change"):
        fast.gain = 1.0
