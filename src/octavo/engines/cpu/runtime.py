"""The native code that runs a whole plan in one call, on one thread or several.

Each step's tasks are dealt into one range a thread. A thread takes its own range first, which
keeps data in its cache from step to step, and then helps with the others. A step is over when
its tasks are done, not when all threads have arrived. So a thread that is late or descheduled
between tasks holds nobody up, and any number of threads gives the same result.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from octavo.engines.cpu.builder import IS_X86, Builder, Index, Value, Variable
from octavo.engines.cpu.compiler import Function, permanent_address
from octavo.engines.cpu.isa import ISAS
from octavo.engines.cpu.kernel import LINE, Phase


class Job(IntEnum):
    """The int64 fields of one call. The table starts with a row of `Entry` for each step.

    The steps from `FIRST` up to `STOP` are run. `CLOCKS` is 0, or else has a line of `Phase`
    counters for each thread and step.
    """

    TABLE, STEPS, PLACES, THREADS, COUNTERS, SCRATCH, SCRATCH_STRIDE, CLOCKS, FAULT = range(9)
    FIRST, STOP = 9, 10


class Entry(IntEnum):
    """`ARGUMENTS` is an offset in bytes into the table. `SHARED` is 0 for a step of little work."""

    KERNEL, TASKS, SHARED, ARGUMENTS = range(4)


class Board(IntEnum):
    """The int64 fields that a pool's threads share. `EPOCH` is odd while a job is open."""

    EPOCH, JOB, INSIDE, SIZE = 0, 1, 16, 32


_SPINS, _YIELDS = 1000, 3000
_DATA_FIELD, _int64_at = object.__basicsize__, ctypes.c_int64.from_address


def address(array: np.ndarray) -> int:
    """What `PyArray_DATA` reads, the field after the object's head. `.ctypes` is slow."""
    return _int64_at(id(array) + _DATA_FIELD).value


def native(build: Callable[[], Builder]) -> Callable[[], Callable[..., None]]:
    """Gives the function that `build` makes, which has its name and takes two integers.

    It is linked on first use. ctypes releases the GIL for the length of each call.
    """

    @functools.cache
    def linked() -> Callable[..., None]:
        function = Function(build.__name__, ISAS["portable"], lambda: build().ir(), recipe=build)
        return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(permanent_address(function))

    return linked


@native
def lead() -> Builder:
    """`lead(job, board)` runs a job, with the pool's help unless `board` is 0."""
    k = Builder("lead", "ptr", "ptr")
    job, board = k.parameters
    counters = _field(job, Job.COUNTERS, "ptr")
    with k.loop(0, _field(job, Job.STEPS) * (_field(job, Job.THREADS) + 1)) as line:
        k.store(counters + line * LINE, k.value(0))
    k.store(job + 8 * Job.FAULT, k.value(-1))
    pooled = _is_set(board)
    with k.when(pooled):
        k.store(board + 8 * Board.JOB, job)
        _add(board + 8 * Board.EPOCH, 1)
    _work(k, job, k.value(0))
    with k.when(pooled):
        _add(board + 8 * Board.EPOCH, 1)
        _wait_for(k, board + 8 * Board.INSIDE, 0)
    return k


@native
def follow() -> Builder:
    """`follow(board, thread)` joins each job that opens, and returns after a while without one."""
    k = Builder("follow", "ptr", "int64")
    board, thread = k.parameters
    idle, served = k.variable(0), k.variable(0)
    with k.repeat_while(lambda: idle.get() < _SPINS + _YIELDS):
        _rest(k, idle)
        epoch = _read(board + 8 * Board.EPOCH)
        with k.when((epoch & 1).equals(1) & epoch.differs(served.get())):
            served.set(epoch)
            _add(board + 8 * Board.INSIDE, 1)
            # The leader closes the job and then waits for INSIDE, so one of the two sees the other.
            with k.when(_read(board + 8 * Board.EPOCH).equals(epoch)):
                job = _field(board, Board.JOB, "ptr")
                with k.when(thread < _field(job, Job.THREADS)):
                    _work(k, job, thread)
                    idle.set(0)
            _add(board + 8 * Board.INSIDE, -1)
    return k


def _work(k: Builder, job: Value, thread: Value) -> None:
    table, places = _field(job, Job.TABLE, "ptr"), _field(job, Job.PLACES, "ptr")
    threads = _field(job, Job.THREADS)
    scratch = _field(job, Job.SCRATCH, "ptr") + thread * _field(job, Job.SCRATCH_STRIDE)
    with _default_float_mode(k), k.loop(_field(job, Job.FIRST), _field(job, Job.STOP)) as step:
        entry = table + step * (8 * len(Entry))
        kernel, tasks = _field(entry, Entry.KERNEL, "ptr"), _field(entry, Entry.TASKS)
        arguments, shared = table + _field(entry, Entry.ARGUMENTS), _field(entry, Entry.SHARED)
        done = _field(job, Job.COUNTERS, "ptr") + step * (threads + 1) * LINE
        ranges = k.select(shared.equals(0), 1, k.minimum(threads, tasks))
        clocks = _field(job, Job.CLOCKS, "ptr")
        clock, timed = clocks + (thread * _field(job, Job.STEPS) + step) * LINE, _is_set(clocks)
        with k.when(timed):
            k.store(clock + 8 * Phase.STEP, k.ticks())
        previous, finished = k.variable(-1), k.variable(0)
        with k.loop(0, k.select(thread < ranges, ranges, 0)) as turn:
            owner = (thread + turn) % ranges
            first, stop = ((tasks * (owner + end) + ranges - 1) // ranges for end in (0, 1))
            task = k.variable(0)

            def claim() -> Value:
                task.set(first + _add(done + (owner + 1) * LINE, 1))
                return task.get() < stop

            with k.repeat_while(claim):
                k.call(kernel, [arguments, places, task.get(), previous.get(), scratch, clock])
                previous.set(task.get())
                finished.set(finished.get() + 1)
        with k.when(finished.get() > 0):
            _add(done, finished.get())
        _wait_for(k, done, tasks)
        with k.when(timed):
            k.store(clock + 8 * Phase.STEP, k.ticks() - _field(clock, Phase.STEP))


@contextmanager
def _default_float_mode(k: Builder) -> Iterator[None]:
    """Round to nearest and keep denormals, whatever mode the caller has set."""
    if not IS_X86:
        saved = k.call("llvm.get.fpmode.i64", [], "int64")
        k.call("llvm.reset.fpmode", [])
        yield
        k.call("llvm.set.fpmode.i64", [saved])
        return
    with k.at_entry():
        saved, default = (k.emit("alloca i32", "ptr") for _ in range(2))
    k.call("llvm.x86.sse.stmxcsr", [saved])
    k.store(default, k.value(0x1F80, "int32"))
    k.call("llvm.x86.sse.ldmxcsr", [default])
    yield
    k.call("llvm.x86.sse.ldmxcsr", [saved])


def _wait_for(k: Builder, address: Value, wanted: Index) -> None:
    waited = k.variable(0)
    with k.repeat_while(lambda: _read(address).differs(wanted)):
        _rest(k, waited)


def _rest(k: Builder, waited: Variable) -> None:
    """Spin, then yield, then sleep: spinning alone starves a thread that shares the core."""
    count = waited.get()
    if IS_X86:
        k.call("llvm.x86.sse2.pause", [])
    with k.when(count >= _SPINS):
        k.call("sched_yield", [], "int32")
    with k.when(count >= _SPINS + _YIELDS):
        k.call("usleep", [k.value(50, "int32")], "int32")
    waited.set(count + 1)


def _field(record: Value, field: int, dtype: str = "int64") -> Value:
    return record.k.load(record + 8 * field, dtype)


def _is_set(address: Value) -> Value:
    return address.k.emit(f"icmp ne {address}, null", "bool")


def _read(address: Value) -> Value:
    return address.k.emit(f"load atomic i64, {address} seq_cst, align 8", "int64")


def _add(address: Value, amount: Index) -> Value:
    return address.k.emit(f"atomicrmw add {address}, {address.k.value(amount)} seq_cst", "int64")
