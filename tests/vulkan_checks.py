"""Runs a Program on the Vulkan engine, laid out for each kind of adapter, beside the reference."""

from dataclasses import replace

import numpy as np
from engine_checks import bits

from octavo.engines.reference.engine import ReferenceEngine
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.engines.vulkan.tuning import DISCRETE, INTEGRATED, SOFTWARE

BOTH = SOFTWARE, DISCRETE
EACH_TILE = [
    replace(tuning, name=f"{tuning.name} {tile.height}x{tile.width}", tiles=(tile,))
    for tuning in (SOFTWARE, INTEGRATED, DISCRETE)
    for tile in tuning.tiles
]


def run_on_vulkan(program, *calls, tunings=BOTH, exact=False):
    """Integers must be equal, and floats near or, with `exact`, equal."""
    expected = list(map(ReferenceEngine(program).run, calls))
    for tuning in tunings:
        engine = VulkanEngine(program, exact=exact, tuning=tuning)
        for inputs, wanted in zip(calls, expected, strict=True):
            for number, (want, got) in enumerate(zip(wanted, engine.run(inputs), strict=True)):
                where = f"output {number}, laid out for {tuning.name}"
                if exact or want.dtype.kind != "f":
                    np.testing.assert_array_equal(bits(got), bits(want), where, strict=True)
                else:
                    slack = 1e-5 * (1 + np.abs(want[np.isfinite(want)]).max(initial=0))
                    np.testing.assert_allclose(got, want, 0, slack, err_msg=where, strict=True)
    return expected
