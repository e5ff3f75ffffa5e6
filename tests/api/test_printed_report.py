"""The printed report, from the sentences that quantizing really writes."""

import pytest
import torch
from pinned_models import InParts
from torch import nn

import octavo
from octavo.report.decisions import LayerReport, Report

CAN_BE_SAVED = "It can be saved as one file, which runs without PyTorch."


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(500, 32), nn.Embedding(2, 32)
        self.mix, self.norm, self.head = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 16)

    def forward(self, ids):
        x = self.words(ids) + self.places(ids % 2)
        heads = self.mix(x).unflatten(-1, (2, 16)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return self.head(self.norm(x + mixed.transpose(1, 2).flatten(2)))


class Spectrum(nn.Linear):
    def forward(self, x):
        return torch.fft.rfft(super().forward(x)).abs()


class WithFlag(nn.Linear):
    def forward(self, x, negate):
        return -super().forward(x) if negate else super().forward(x)


def test_the_verdict_is_first_and_routine_reasons_wait_for_the_details():
    report = octavo.quantize(Encoder().eval(), [*torch.randint(500, (4, 8, 6))]).report
    first, second, third, *rest = str(report).splitlines()
    assert first.startswith(f"{report.int8_fraction:.1%} of the multiply-adds are in int8.")
    assert f"{report.sqnr_db:.1f} dB, and {report.worst_sqnr_db:.1f} dB in the worst" in second
    assert third == CAN_BE_SAVED
    *reasons, hint = filter(None, rest)
    assert all("of the output's error" in line for line in reasons)
    assert "report.details()" in hint
    assert len({layer.reason for layer in report.layers}) > 3
    assert report.details().splitlines()[:3] == [first, second, third]
    assert all(x.reason in report.details() and x.name in report.details() for x in report.layers)


def test_too_few_samples_are_the_second_line_and_are_said_once():
    text = str(octavo.quantize(nn.Linear(16, 4), [torch.randn(1, 16)]).report)
    assert "too few distinct samples" in text.splitlines()[1]
    assert text.count("too few") == 1
    assert text.splitlines()[2] == CAN_BE_SAVED


@pytest.mark.parametrize(
    ("build", "flags", "culprit"),
    [
        (lambda: Spectrum(4, 8), [{}], "fft"),
        (InParts, [{}], "InParts"),
        (lambda: WithFlag(4, 8), [{"negate": True}, {"negate": False}], "the model's own forward"),
    ],
)
def test_the_third_line_names_what_keeps_a_model_from_being_saved(build, flags, culprit):
    batches = [{"x": x, **each} for x in torch.randn(4, 8, 4) for each in flags]
    fast = octavo.quantize(build().eval(), batches)
    third = str(fast.report).splitlines()[2]
    assert fast.program is None
    assert third.startswith("It cannot be saved") and culprit in third
    assert fast.report.notes[0] in str(fast.report)


def test_a_graph_that_is_not_lowered_is_not_promised_to_be_saved():
    report = octavo.build_report(octavo.prepare(Spectrum(4, 8), torch.randn(8, 4)))
    assert str(report).splitlines()[1] == "The accuracy was not measured."
    assert CAN_BE_SAVED not in str(report)


def test_many_raises_for_one_cause_share_a_line():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8)))
    report = octavo.quantize(model, [*torch.randn(4, 8, 16)], min_sqnr_db=38).report
    raised = {x.reason for x in report.layers if "of the output's error" in x.reason}
    assert len(raised) > 2
    assert 0 < str(report).count("of the output's error") < len(raised)
    assert "each caused up to" in str(report)


def test_a_joined_line_keeps_the_largest_share_and_other_causes_keep_their_own():
    shares = ["under 1", "12", "3", "9", "40"]
    layers = [
        LayerReport(f"fc{n}", "Linear", "int16", f"it caused {share}% of it, and {cause}.")
        for n, (share, cause) in enumerate(zip(shares, "aaaab", strict=True))
    ]
    assert str(Report(tuple(layers))).splitlines()[4:6] == [
        "fc0 (Linear), fc1 (Linear), fc2 (Linear) and 1 more run in int16: "
        "each caused up to 12% of it, and a.",
        "fc4 (Linear) runs in int16: it caused 40% of it, and b.",
    ]
