import pytest
import torch
from torch import nn

import octavo


def test_the_state_dict_carries_the_model(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(8, 16)
    first, second = (octavo.quantize(nn.Linear(16, 4), [x]) for _ in range(2))
    assert not torch.equal(first(x), second(x))
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(first(x), second(x))


def test_refine_names_a_floor_that_is_no_number():
    x = torch.randn(8, 16)
    with pytest.raises(octavo.OctavoError, match="min_sqnr_db"):
        octavo.refine(octavo.prepare(nn.Linear(16, 4), x), [x], "high")
