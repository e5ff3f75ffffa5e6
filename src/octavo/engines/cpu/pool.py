"""The process's worker threads. They are Python threads that spend their lives in native code.

After a job a worker spins for a millisecond or two, in case another follows. Then it sleeps on a
lock, so an idle pool uses no CPU.
"""

import ctypes
import os
import threading
from collections.abc import Callable

from octavo.engines.cpu.runtime import Board, follow, lead
from octavo.engines.resources import usable_cores
from octavo.errors import OctavoError

MOST_THREADS = 1024


class _Pool:
    def __init__(self) -> None:
        board = (ctypes.c_int64 * Board.SIZE)()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(board))  # Workers read it until the very end.
        self.board = ctypes.addressof(board)
        self.in_use = threading.Lock()
        self.alarms: list[threading.Lock] = []

    def wake(self, workers: int) -> None:
        while len(self.alarms) < workers:
            alarm, number = threading.Lock(), len(self.alarms) + 1
            arguments = (alarm, follow(), self.board, number)
            # First, or after Ctrl-C in `start` two workers would share a number and its scratch.
            self.alarms.append(alarm)
            try:
                threading.Thread(None, _serve, f"octavo-{number}", arguments, daemon=True).start()
            except RuntimeError:  # No more threads are allowed; the others share the work.
                self.alarms.pop()
                break
        for alarm in self.alarms[:workers]:
            if alarm.locked():
                alarm.release()


def _serve(alarm: threading.Lock, join_jobs: Callable[..., None], board: int, number: int) -> None:
    while alarm.acquire():
        join_jobs(board, number)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def run_job(job: int, threads: int) -> None:
    """While another call has the pool, this one runs on its own thread alone."""
    if threads == 1 or _pool.in_use.locked():
        lead()(job, 0)
        return
    with _pool.in_use:
        _pool.wake(threads - 1)
        lead()(job, _pool.board)


def choose_threads(threads: int | None) -> int:
    source, given = "threads", threads
    if threads is None:
        setting = os.environ.get("OCTAVO_THREADS", "").strip()
        if not setting:
            return min(usable_cores(), MOST_THREADS)
        source, given = "OCTAVO_THREADS", int(setting) if setting.isdecimal() else setting  # type: ignore[assignment]
    if type(given) is not int or not 1 <= given <= MOST_THREADS:
        raise OctavoError(f"{source} is {given!r}. Use a whole number from 1 to {MOST_THREADS}.")
    return given
