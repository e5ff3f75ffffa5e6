"""What the Vulkan engine does without float64."""

import numpy as np
import pytest
import torch
from engines.test_arithmetic import program_of
from engines.test_wide_floats import long_pool_program, long_sums_program
from lowering.test_ops import Function

from octavo import OctavoError
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.graph.capture import capture
from octavo.lowering.lower import lower


def test_float64_inside_a_step_is_refused_at_load():
    program = program_of(lambda x: [(x.to("float64") - 1.7e9).to("float32")], "int64")
    with pytest.raises(OctavoError, match=r'test computes in float64.*device="cpu"'):
        VulkanEngine(program)


def test_long_sums_carry_their_rounding_errors():
    x, engine = np.full(50_001, 0.1, np.float32), VulkanEngine(long_sums_program())
    whole, running = engine.run([x])
    np.testing.assert_allclose(running, x.cumsum(dtype=np.float64), 1e-7)
    np.testing.assert_allclose(whole, running[-1], 1e-7)
    (pooled,) = VulkanEngine(long_pool_program()).run([np.tile(x[:, None], (1, 1, 19))])
    np.testing.assert_allclose(pooled, running[-1], 3e-7)
    _, running = engine.run([np.float32([1, np.inf, 1, -np.inf])])
    np.testing.assert_array_equal(running, [1, np.inf, np.inf, np.nan])


def test_exact_functions_of_float32_need_no_float64():
    def exact(x):
        digits = torch.linspace(0, x.shape[0] - 1, x.shape[0]) % 8
        return [x % 60, (10**digits).long(), x.sin()]

    x = torch.logspace(0, 30, 100)
    *equal, sines = VulkanEngine(lower(capture(Function(exact), x)))(x)
    assert all(map(torch.equal, equal, exact(x)))
    torch.testing.assert_close(sines, x.sin(), rtol=0, atol=3e-7)


def test_a_double_model_that_needs_only_float32_runs():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 4).double(), torch.randn(3, 8, dtype=torch.float64)
    engine = VulkanEngine(lower(capture(model, x)))
    torch.testing.assert_close(engine(x), model(x), rtol=0, atol=1e-6)
