"""Let a stage start processes inside a worker, such as a `multiprocessing.Pool`, and end them with it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.process import BaseProcess

# Waits for the end of its input, which comes when the worker dies. SIGTERM goes first because it spares
# multiprocessing's resource tracker, which then removes the semaphores that the others have left.
_CLEANER = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGTERM)
time.sleep(0.3)
os.killpg(0, signal.SIGKILL)
"""


def allow_child_processes() -> None:
    """Call this once in a new worker. It changes `multiprocessing` in that process alone.

    A daemonic process may have no children, because they would be orphans when it is killed. Here, the first
    child makes the worker the leader of a process group, with one more process that ends the group after it.
    A worker without children stays in the terminal's group, where a debugger and Ctrl-Z work.
    """
    multiprocessing.current_process().daemon = False
    plain_start, lock = BaseProcess.start, threading.Lock()

    def start(self: BaseProcess) -> None:
        with lock:
            if BaseProcess.start is start:
                _lead_process_group()
                BaseProcess.start = plain_start  # type: ignore[method-assign]
        plain_start(self)

    BaseProcess.start = start  # type: ignore[method-assign]


def _lead_process_group() -> None:
    os.setpgid(0, 0)
    if threading.current_thread() is threading.main_thread():
        # A group that is not the terminal's would be stopped when a program such as ffmpeg touches it.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    reading, writing = os.pipe()
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", "-c", _CLEANER],
        os.environ,
        file_actions=[
            (os.POSIX_SPAWN_DUP2, reading, 0),
            (os.POSIX_SPAWN_CLOSE, 1),
            (os.POSIX_SPAWN_CLOSE, 2),
        ],
    )
    os.close(reading)
    held = [writing]

    def close_in_child() -> None:
        while held:
            os.close(held.pop())

    os.register_at_fork(after_in_child=close_in_child)
