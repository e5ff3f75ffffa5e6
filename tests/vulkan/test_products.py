"""Every tile of every kind of adapter, on whichever adapter there is."""

import numpy as np
import pytest
from engines.test_products import CONVOLUTIONS, product_program
from vulkan_checks import BOTH, EACH_TILE, run_on_vulkan

from octavo.engines.vulkan.engine import VulkanEngine
from octavo.engines.vulkan.tuning import DISCRETE, INTEGRATED

SMALL = [EACH_TILE[0], EACH_TILE[-1]]  # One that reads directly, and one in stages.


def values(rng, shape, dtype):
    if dtype == "float32":
        return rng.standard_normal(shape, np.float32)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)


@pytest.mark.parametrize("tuning", EACH_TILE, ids=lambda tuning: tuning.name)
def test_each_tile_is_exact_below_at_and_above_its_size(tuning):
    rng, (tile,) = np.random.default_rng(0), tuning.tiles
    weight = values(rng, (2 * tile.width - 4, 3, 48), "int8")
    lengths = 1, tile.height - 1, tile.height, 2 * tile.height + 1
    calls = ([values(rng, (1, length, 48), "uint8")] for length in lengths)
    run_on_vulkan(product_program("uint8", weight, 201, padding=1), *calls, tunings=[tuning])


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    rng, (shape, options) = np.random.default_rng(len(name)), CONVOLUTIONS[name]
    axes, channels = len(shape) - 2, shape[-1] * options.get("groups", 1)
    sizes = (1, *[3] * axes), (2, *(9, 14, 5)[:axes])
    calls = ([values(rng, (*size, channels), "uint8")] for size in sizes)
    program = product_program("uint8", values(rng, shape, "int8"), 77, **options)
    run_on_vulkan(program, *calls, tunings=SMALL if "stem" in name else [SMALL[len(name) % 2]])


@pytest.mark.parametrize(("shape", "groups"), [((10, 3, 7), 2), ((9, 3, 1), 9)])
@pytest.mark.parametrize("dtypes", ["int16 int8", "float32 int8", "float32 float32"])
def test_other_dtypes(dtypes, shape, groups):
    rng, (dtype, weight_dtype) = np.random.default_rng(0), dtypes.split()
    x = values(rng, (2, 11, shape[-1] * groups), dtype)
    if dtype == "float32":
        x[0, 4, -1] = x[1, 0, 0] = np.nan  # Neither may reach a neighbour that does not read it.
    weight, zero_point = values(rng, shape, weight_dtype), -5 * (dtype == "int16")
    run_on_vulkan(product_program(dtype, weight, zero_point, groups, 1, 1), [x], tunings=SMALL)


def test_the_largest_sums_are_exact_though_partial_sums_wrap():
    weight = np.int8([[-128] * 511, [127] * 511])
    x = np.int16([[-32768] * 511, [32767] * 511])
    ((sums,),) = run_on_vulkan(product_program("int16", weight), [x], tunings=SMALL[1:])
    assert sums.max() == 2**31 - 2**22


def test_a_gpu_takes_a_larger_tile_only_where_that_fills_it():
    program = product_program("uint8", np.ones((256, 16), np.int8))
    engine = VulkanEngine(program, tuning=BOTH[1])
    chosen = [engine.plan(((rows, 16),)).dispatches[0].kernel.name for rows in (49, 3136, 12544)]
    assert chosen == ["gemm_u8s8_16x32", "gemm_u8s8_64x64", "gemm_u8s8_128x128"]


@pytest.mark.parametrize(
    ("tuning", "threads", "memory"), [(INTEGRATED, 128, 16), (DISCRETE, 256, 32)]
)
def test_tiles_fit_their_adapters_at_every_width(tuning, threads, memory):
    for tile in (
        x.fitted(columns, tuning.lanes) for x in tuning.tiles for columns in range(1, 300)
    ):
        assert tuning.lanes <= tile.across * tile.down <= threads
        assert tile.across * tile.down % tile.stage == 0
        assert 16 * tile.stage * (tile.height + tile.width + 2) <= memory << 10
