"""Runs Programs in another Python, such as AArch64's under an emulator, on its fastest kernels.

`OCTAVO_TEST_PYTHON` is the command that starts it. It needs Octavo, but not torch.
"""

import functools
import os
import pickle
import shlex
import subprocess
import sys

from octavo.engines.loading import create_engine

COMMAND = shlex.split(os.environ.get("OCTAVO_TEST_PYTHON", ""))


@functools.cache
def _server():
    return subprocess.Popen([*COMMAND, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_there(program, calls):
    """The name of the instruction set, and the outputs for each call."""
    _server().stdin.write(pickle.dumps((program, calls)))
    _server().stdin.flush()
    return pickle.load(_server().stdout)


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        program, calls = pickle.load(sys.stdin.buffer)
        engine = create_engine(program, threads=2)
        sys.stdout.buffer.write(pickle.dumps((engine.isa.name, [engine.run(x) for x in calls])))
        sys.stdout.buffer.flush()
