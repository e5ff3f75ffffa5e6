"""The least time that this machine allows for a step."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo.engines.cpu.host import cpu_name
from octavo.engines.cpu.isa import ISAS, available_isas
from octavo.engines.cpu.limits import measure_limits
from octavo.profiling.work import Work
from octavo.report.profile import Machine


class Method(NamedTuple):
    """How a kernel goes about its work.

    It uses the arithmetic of `peak`, and does one in `economy` of the operations, as `saving` says.
    """

    peak: str
    economy: float = 1
    saving: str = ""


def this_machine(threads: int) -> Machine:
    isa = ISAS[available_isas()[-1]]
    return Machine(cpu_name(), isa.name, threads, *measure_limits(isa, threads))


def method_of(kernel: str, work: Work) -> Method:
    if kernel == "winograd_paired":
        saving = (
            "The paired winograd kernel does 5/32 of a 3x3 convolution's multiplications, in "
            "int16. Its GOPS count them all, so they can pass the int8 peak; its limit is 6.4 "
            "times the int16 peak."
        )
        return Method("int16", 32 / 5, saving)
    if kernel == "winograd":
        saving = (
            "The winograd kernel does 1/4 of a 3x3 convolution's multiplications, in int16. Its "
            "GOPS count them all, so they can pass the int8 peak; its limit is 4 times the int16 "
            "peak."
        )
        return Method("int16", 4, saving)
    if kernel == "stem":
        saving = (
            "The stem kernel does about 1/3 of its convolution's multiplications, in int16. Its "
            "GOPS count them all, and its limit is 3 times the int16 peak."
        )
        return Method("int16", 3, saving)
    if kernel == "sparse":
        saving = (
            "The sparse kernel skips inputs that are 0. Its GOPS count them all, so they can pass "
            "the int8 peak; its limit is that peak over the share of other inputs in calibration."
        )
        return Method("int8", 1 / max(work.density, 0.01), saving)
    if kernel == "gemm_paired":
        saving = "The paired kernel does 5/8 of the multiplications, so it can pass the int8 peak."
        return Method("int8", 8 / 5, saving)
    if kernel == "attention_int16":
        return Method("int16")
    if work.precision in ("float", "weight-int8"):
        return Method("float")
    # Byte instructions add four neighbouring channels, which a depthwise layer keeps apart.
    return Method("int16" if kernel == "depthwise" else work.precision)


def bandwidth(machine: Machine, working_set: float) -> float:
    """In bytes a second, of the nearest level that holds `working_set` bytes."""
    holding = (x for x in machine.levels if x.capacity is None or working_set <= x.capacity)
    return next(holding).gigabytes_per_second * 1e9


def footprint(steps: Sequence[tuple[object, Work]]) -> float:
    """The bytes that pass through the caches between two uses of a weight.

    Each step comes with its engine, as the names of constants are a program's own.
    """
    constants = {
        (id(engine), name): size for engine, work in steps for name, size in work.constants
    }
    return sum(constants.values()) + max((work.activation_bytes for _, work in steps), default=0)
