import pytest
import torch
from torch import nn

import octavo

X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (X.to_sparse(), "input is sparse"),
        (X.to("meta"), "meta device"),
        ({"inptu": X}, r"input is a dict with the keys \['inptu'\]"),
    ],
)
def test_an_unusable_batch_is_named(batch, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.quantize(nn.Linear(4, 4), [batch])


def test_the_batches_that_are_kept_do_not_follow_their_order(monkeypatch):
    data = [torch.randn(4, 16) * 1.2**number for number in range(20)]
    monkeypatch.setattr("octavo.api.batches.MEMORY_LIMIT", 6 * data[0].nbytes)
    model = torch.nn.Linear(16, 16)
    forwards, backwards = (octavo.quantize(model, each) for each in (data, data[::-1]))
    assert forwards.report == backwards.report
    assert torch.equal(forwards(data[0]), backwards(data[0]))
