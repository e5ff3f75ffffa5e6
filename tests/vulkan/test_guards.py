"""Where wgpu or a driver would abort, hang or answer wrongly."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from engines.test_arithmetic import program_of
from engines.test_products import product_program
from small_programs import partly_filled_program
from vulkan_checks import BOTH, run_on_vulkan

import octavo
from octavo import OctavoError
from octavo.engines.vulkan.device import open_device
from octavo.engines.vulkan.engine import VulkanEngine
from octavo.program.expr import apply
from octavo.program.file import write_program


@pytest.fixture
def limits(monkeypatch):
    """Lowers a limit of the adapter, so that small tensors meet it."""
    return lambda name, value: monkeypatch.setitem(open_device("vulkan").limits, name, value)


@pytest.fixture
def run_script(tmp_path):
    write_program(product_program("uint8", np.ones((3, 4), np.int8)), tmp_path / "model")

    def run(script, **environment):
        command = [sys.executable, "-c", f"import os, sys, numpy as np\n{script}"]
        options = {"cwd": tmp_path, "env": os.environ | environment, "timeout": 120}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_it_needs_neither_torch_nor_llvmlite_and_a_forked_child_is_refused(run_script):
    script = """
sys.modules.update(torch=None, llvmlite=None)
import octavo
engine, x = octavo.load("model", device="vulkan"), np.ones((2, 4), np.uint8)
q = octavo.quantize_per_tensor([1.0], 0.5, 0, device="vulkan")
if not (child := os.fork()):
    for use in (lambda: engine(x), q.int_repr, lambda: octavo.load("model", device="vulkan")):
        try:
            use()
        except octavo.OctavoError as error:
            print(error)
    del engine, q
    sys.exit()
print(os.waitpid(child, 0)[1], engine(x).sum(), q.int_repr())
"""
    *refusals, parent = run_script(script).splitlines()
    assert ["spawn" in line for line in refusals] == [True] * 3
    assert parent == "0 24 [2]"


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("", "No Vulkan driver"),
        ("import wgpu; wgpu.gpu.enumerate_adapters_sync()", "No Vulkan driver"),  # OpenGL's too.
        ("sys.modules['wgpu'] = None", "octavo[vulkan]"),
    ],
)
def test_without_a_driver_nothing_runs_elsewhere(run_script, setup, message):
    script = f"""{setup}
import octavo
try:
    octavo.load("model", device="vulkan")
except octavo.OctavoError as error:
    print(error)
"""
    assert message in run_script(script, VK_DRIVER_FILES="none", VK_ICD_FILENAMES="none")


def test_too_little_memory_and_a_lost_device_are_errors(run_script, adapter):
    if adapter.kind != "software":
        pytest.skip("only a software driver's memory can be limited from here")
    script = """
import octavo, resource
engine, x = octavo.load("model", device="vulkan"), np.ones((2**22, 4), np.uint8)
def attempt(rows):
    try:
        print(engine(x[:rows]).sum())
    except octavo.OctavoError as error:
        print(error)
attempt(2)
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**26, -1))
attempt(len(x))
attempt(2)
engine.device.handle.destroy()
attempt(2)
"""
    before, too_large, after, lost = run_script(script).splitlines()
    assert before == after == "24"
    assert "memory" in too_large
    assert "Start the program again" in lost


def test_a_loop_is_right_up_to_the_drivers_limit_and_refused_beyond_it():
    program = program_of(lambda x: [apply("running_sum", x)], "int32")
    engine = VulkanEngine(program, tuning=replace(BOTH[1], most_turns=BOTH[0].most_turns))
    longest = 4 * 65_533
    assert engine(np.ones(longest, np.int32))[-1] == longest
    with pytest.raises(OctavoError, match="test loops 65,535 times"):
        engine(np.ones(longest + 1, np.int32))


def test_tensors_beyond_one_binding_and_one_row_of_workgroups(limits):
    limits("max-storage-buffer-binding-size", 2**14)
    limits("max-compute-workgroups-per-dimension", 16)
    rng = np.random.default_rng(0)
    program = product_program("uint8", rng.integers(-128, 128, (65, 300), np.int8), 5)
    tuning = replace(BOTH[1], tiles=BOTH[1].tiles[-1:])
    run_on_vulkan(program, [rng.integers(0, 256, (131, 300), np.uint8)], tunings=[tuning])
    with pytest.raises(OctavoError, match=r"more than .* can bind"):
        limits("max-storage-buffers-per-shader-stage", 8)
        VulkanEngine(program, tuning=tuning)(np.zeros((999, 300), np.uint8))


def test_more_than_65535_workgroups():
    x = np.arange(4 * 65_537, dtype=np.int32)
    run_on_vulkan(
        program_of(lambda x: [x + 1], "int32"), [x], tunings=[replace(BOTH[1], threads=1)]
    )


def test_a_step_with_more_operands_than_bindings(limits):
    limits("max-storage-buffers-per-shader-stage", 8)
    dtypes = ["int16", "uint8"] * 5
    program = program_of(lambda *xs: [sum(x.to("int32") * i for i, x in enumerate(xs))], *dtypes)
    inputs = [np.arange(i, i + 7, dtype=dtype) for i, dtype in enumerate(dtypes)]
    run_on_vulkan(program, inputs, tunings=BOTH[1:])


def test_a_tensor_too_large_for_the_adapter_is_refused(monkeypatch):
    monkeypatch.setattr(open_device("vulkan"), "most_bytes", 2**20)
    with pytest.raises(OctavoError, match="A tensor of 2 MiB is too large"):
        octavo.quantize_per_tensor(np.zeros(2**19), 1, 0, device="vulkan")


def test_a_result_outlives_its_operands_and_its_engine():
    engine = VulkanEngine(program_of(lambda x: [x + x], "int8"))
    (result,) = engine.run_on_device(engine.run_on_device([np.int8([1, 2, 3])]))
    del engine
    assert result.read().tolist() == [4, 8, 12]


def test_no_name_from_a_model_reaches_a_shader():
    program = product_program("uint8", np.ones((3, 2, 4), np.int8))
    text = "".join(source.text for source in VulkanEngine(program).device.pipelines)
    assert not any(name in text for name in ("size0", "layer", "constant.", "temporary.", "\0"))


def test_a_temporary_that_is_not_filled_shows_nothing_of_an_earlier_call():
    run_on_vulkan(partly_filled_program(), *([np.ones(count, np.uint8)] for count in (9, 2, 0)))
