import pytest
import torch
from torch import nn

import octavo
from octavo.graph.ops import accumulator_groups, largest_group_norm


@pytest.mark.parametrize("is_loud", [False, True])
def test_the_norm_bound_is_kept_only_where_activations_let_it_pay(is_loud):
    torch.manual_seed(0)
    batches = [torch.rand(4, 64, 6, 6) ** (1 if is_loud else 40) for _ in range(8)]
    program = octavo.quantize(nn.Conv2d(64, 64, 1), batches).program
    (weight,) = (x for x in program.constants.values() if x.dtype == "int8")
    rows = torch.tensor(weight).flatten(1).float()
    assert accumulator_groups(rows).sum(-1).abs().max() <= 128
    assert (largest_group_norm(rows).max() > 127) == is_loud
