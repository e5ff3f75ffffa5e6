"""LLVM itself: its target, its passes and its code generator. Several threads may be in here."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager

from octavo.engines.cpu.isa import Isa, host_features

_idle_machines: defaultdict[Isa, list[llvm.TargetMachine]] = defaultdict(list)


@functools.cache
def describe(isa: Isa) -> str:
    """All that object code depends on, besides its IR and this package."""
    return f"{llvm.llvm_version_info} {llvm.get_process_triple()} {_target(isa)}"


@functools.cache
def initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


def _unlocked(name: str) -> Callable[..., Any]:
    """A slow call into LLVM without llvmlite's global lock, which LLVM does not need while each
    thread has a context and a machine of its own."""
    locked = getattr(ffi.lib, f"LLVMPY_{name}")
    return getattr(locked, "_cfn", locked)


def object_code(ir: str, isa: Isa) -> bytes:
    with _optimized(ir, isa) as (machine, module), ffi.OutputString() as error:
        if not (buffer := _unlocked("TargetMachineEmitToMemory")(machine, module, 1, error)):
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def assembly(ir: str, isa: Isa) -> str:
    with _optimized(ir, isa) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _optimized(ir: str, isa: Isa) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    try:
        machine = _idle_machines[isa].pop()
    except IndexError:
        initialize()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(*_target(isa), opt=2, reloc="pic", codemodel="small")
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _run_passes(module, machine)
        yield machine, module
    _idle_machines[isa].append(machine)


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Kernels are written as they should run, so a few cheap passes are enough."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    _unlocked("RunNewModulePassManager")(passes, module, builder)
    NewPassManager._dispose(passes)  # In llvmlite 0.50 another base class hides it from `close`.
    passes.detach()


def _target(isa: Isa) -> tuple[str, str]:
    if isa.cpu:
        # Without this tuning, LLVM splits each `vpdpwssd` into a multiply and an add.
        tuning = ["fast-dpwssd"] if isa.cpu.startswith("x86") else []
        return isa.cpu, ",".join(f"+{name}" for name in (*isa.features, *tuning))
    flags = ("-+"[present] + name for name, present in sorted(host_features().items()))
    return llvm.get_host_cpu_name(), ",".join(flags)
