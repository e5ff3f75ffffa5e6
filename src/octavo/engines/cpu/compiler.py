"""From LLVM IR to the address of a function, through a cache of object code on disk."""

import functools
import hashlib
import os
import threading

import llvmlite.binding as llvm

from octavo.engines.cpu import code_cache
from octavo.engines.cpu.isa import Isa, host_features

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

# Code stays for the life of the process, so it is never freed under a running thread. Equal
# kernels are shared, so loading a model again adds nothing.
_libraries: dict[str, llvm.ResourceTracker] = {}


def function_address(ir: str, name: str, isa: Isa) -> int:
    """Compile `ir`, which defines the function `name`, unless that has been done before."""
    target = _target(isa)
    recipe = f"{llvm.llvm_version_info} {llvm.get_process_triple()} {target} {ir}"
    key = hashlib.sha256(recipe.encode()).hexdigest()
    with _lock:
        if key not in _libraries:
            code = code_cache.fetch(key)
            if code is None:
                code = _machine(*target).emit_object(_optimize(ir, isa))
                code_cache.keep(key, code)
            _initialize()
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            _libraries[key] = library.export_symbol(name).link(_linker(), key)
            _libraries[key]._owned = True  # Not even at exit, when a worker may still spin.
        return int(_libraries[key][name])


def assembly(ir: str, isa: Isa) -> str:
    """What `ir` compiles to. The host need not be able to run it."""
    with _lock:
        return str(_machine(*_target(isa)).emit_assembly(_optimize(ir, isa)))


def _optimize(ir: str, isa: Isa) -> llvm.ModuleRef:
    """Kernels are written as they should run, so a few cheap passes are enough."""
    machine = _machine(*_target(isa))
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@functools.cache
def _target(isa: Isa) -> tuple[str, str]:
    if isa.cpu:
        # Without this tuning, LLVM splits each `vpdpwssd` into a multiply and an add.
        tuning = ["fast-dpwssd"] if isa.cpu.startswith("x86") else []
        return isa.cpu, ",".join(f"+{name}" for name in (*isa.features, *tuning))
    flags = ("-+"[present] + name for name, present in sorted(host_features().items()))
    return llvm.get_host_cpu_name(), ",".join(flags)


@functools.cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


@functools.cache
def _machine(cpu: str, features: str) -> llvm.TargetMachine:
    _initialize()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> llvm.LLJIT:
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    linker._owned = True
    return linker
