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
