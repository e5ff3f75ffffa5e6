import numpy as np
import pytest
import torch
from small_programs import clipping_program, with_tallies
from tallied_models import KERNELS, calls_of
from torch import nn
from vulkan_checks import BOTH, run_on_vulkan

import octavo
from octavo.engines.reference.engine import ReferenceEngine
from octavo.engines.vulkan.engine import VulkanEngine


def assert_same_sums(program, calls):
    for tuning in BOTH:
        engine = VulkanEngine(program, tuning=tuning)
        for inputs in calls:
            expected = ReferenceEngine(program)._execute(inputs)[-1]
            np.testing.assert_array_equal(engine._execute(inputs)[-1], expected)


def test_sums_stop_at_their_allowance_as_on_the_cpu():
    rng = np.random.default_rng(0)
    calls = [[rng.integers(-20, 280, (3, n), np.int32)] for n in (1, 15, 100, 2500)]
    assert_same_sums(
        clipping_program(-1000, 2**20, 3000), [*calls, [np.full((2, 9000), 2**30, "i4")]]
    )


@pytest.mark.parametrize("name", ["thin", "depthwise", "pool", "cat"])
def test_every_kernel_counts_each_clipped_value_once(name):
    torch.manual_seed(0)
    assert_same_sums(with_tallies(*KERNELS[name]()), calls_of(name))


def test_loud_and_faint_samples_are_recomputed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 8, 3, bias=False), nn.ReLU(), nn.Conv1d(8, 4, 3, bias=False))
    fast = octavo.quantize(model, torch.randn(16, 2, 1500))
    x = torch.randn(3, 2, 1500) * torch.tensor([1, 8, 0.004])[:, None, None]
    ((actual,),) = run_on_vulkan(fast.program, [x.numpy()])
    expected = model(x).detach().numpy()
    errors, sizes = (np.linalg.norm(y, axis=(1, 2)) for y in (actual - expected, expected))
    assert (errors < 0.05 * sizes).all()
