"""What the Vulkan engine does without float64."""

import numpy as np
import pytest
from engines.test_arithmetic import program_of
from engines.test_wide_floats import long_pool_program, long_sums_program

from octavo import OctavoError
from octavo.engines.vulkan.engine import VulkanEngine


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
