"""Put off the program's signal handlers while a process is started or reaped."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_libc = ctypes.CDLL(None)
_SIGACTION_BYTES = 256  # More than any system's struct takes.


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run the handlers of the signals that arrive in this block after it.

    An exception from a handler would lose a process that is half started. Python also drops one that falls in
    a fork hook, and multiprocessing takes a TimeoutError for a failed `waitpid`. Blocking the signals is not
    enough, because any other thread can receive them.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        each: handler for each in signal.valid_signals() if callable(handler := signal.getsignal(each))
    }
    received: dict[Any, Any] = {}
    deferring_pid: int | None = os.getpid()

    def defer(number: Any, frame: Any) -> None:
        if deferring_pid == os.getpid():
            received[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_handler(number, defer)
        yield
    finally:
        deferring_pid = None
        with contextlib.ExitStack() as stack:  # Every step runs, whichever of them raises.
            for number, frame in received.items():
                stack.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                stack.callback(_set_handler, number, handler)


def _set_handler(number: int, handler: Any) -> None:
    """Change only what Python calls, and keep any handler or flag that a C library has set since."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(number, None, action)
    signal.signal(number, handler)
    _libc.sigaction(number, action, None)


@contextlib.contextmanager
def sigint_blocked(start_method: str) -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore it."""
    if start_method == "forkserver":  # The server would keep the mask for all its later children.
        yield
        return
    if start_method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # Starting it resets the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
