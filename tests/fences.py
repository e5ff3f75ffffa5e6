"""Runs the CPU engine's kernels so that a step outside any buffer kills the process.

Each input, constant, packed weight, temporary and output lies against an unmapped page, and so does
each step's scratch memory. What has not been written yet holds noise, so that reading it shows.
"""

import ctypes
import mmap

import numpy as np

from octavo.engines.cpu.kernel import LINE, NODES_PER_STEP
from octavo.engines.cpu.pool import run_job
from octavo.engines.cpu.runtime import Entry, Job
from octavo.engines.faults import failed_check
from octavo.program.dims import evaluate
from octavo.program.program import input_buffer

PAGE = mmap.PAGESIZE
_NOISE = np.frombuffer(np.random.default_rng(0).bytes(1021) + b"\xff" * 8, np.uint8)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced_rows(count, size, side):
    """`count` rows of `size` bytes of noise, each with a page on that side of it that faults."""
    stride = -(-size // PAGE) * PAGE + PAGE
    block = np.frombuffer(mmap.mmap(-1, count * stride + PAGE), np.uint8)
    start = PAGE if side == "before" else stride - size
    rows = np.ndarray((count, size), np.uint8, block, start, (stride, 1))
    rows[:] = np.resize(_NOISE, size)
    for fence in range(0, len(block), stride):
        assert _protect(block.ctypes.data + fence, PAGE, 0) == 0
    return rows


def fenced(array, side="after"):
    copy = fenced_rows(1, array.nbytes, side)[0].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_fenced(engine, inputs, side):
    """The Program's `results`, a step at a time."""
    executable, program = engine._executable, engine._executable.program
    plan = engine.plan(tuple(x.shape for x in inputs))
    sizes = plan.sizes
    given = {input_buffer(index): x for index, x in enumerate(inputs)} | executable.arrays
    memory = {name: fenced(array, side) for name, array in given.items()}
    for name, buffer in program.temporaries.items():
        size = evaluate(buffer.size, sizes) * np.dtype(buffer.dtype).itemsize
        memory[name] = fenced_rows(1, size, side)[0].view(buffer.dtype)
    if program.tallies:
        memory[program.tallies.buffer][:] = 0

    job, table = np.zeros(len(Job), np.int64), plan.table.copy()
    memory[next(iter(executable.places))] = job[Job.FAULT :]
    places = np.array([memory[name].ctypes.data for name in executable.places], np.int64)
    counters = np.zeros((plan.threads + 1) * LINE, np.uint8)
    job[[Job.TABLE, Job.PLACES, Job.COUNTERS]] = [x.ctypes.data for x in (table, places, counters)]
    job[[Job.STEPS, Job.STOP, Job.THREADS]] = 1, 1, plan.threads
    for index, step in enumerate(executable.steps):
        table[: len(Entry)] = plan.table[index * len(Entry) :][: len(Entry)]
        if table[Entry.TASKS]:
            scratch = fenced_rows(plan.threads, evaluate(step.scratch_size, sizes), side)
            job[[Job.SCRATCH, Job.SCRATCH_STRIDE]] = scratch.ctypes.data, scratch.strides[0]
            run_job(job.ctypes.data, plan.threads)
            if job[Job.FAULT] >= 0:
                raise failed_check(program, *divmod(job[Job.FAULT], NODES_PER_STEP), inputs, sizes)
    outputs = zip(program.results, plan.outputs, strict=True)
    return [memory[output.buffer].reshape(shape) for output, (_, shape, _) in outputs]
