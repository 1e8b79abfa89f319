"""What a child process does before it serves: detach from the parent's state, and tie its life to it."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import torch

from safeloader.channel import codec
from safeloader.channel import connection as connections
from safeloader.channel.connection import Connection
from safeloader.channel.failures import capture
from safeloader.channel.messages import Booted, Done, Stop
from safeloader.graph.model import OPERATIONS
from safeloader.upstream.stages import forget_traversal
from safeloader.workers.host import Host, Hosted

# Let a stage start processes inside a worker, such as a `multiprocessing.Pool`, and end them with it.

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


STACK_SIGNAL = signal.SIGURG  # Ignored by default, and schedulers do not send it, as they do SIGUSR1.
CRASH_MARK = b"\0"  # Stack dumps share the socket, and never contain it.
_F_SETSIG = 10  # Linux's; Python names it only from 3.11.


def run(name: str, streams: list[Hosted] | None, sockets: list[socket.socket]) -> None:
    """The entry point of a worker or dispatcher."""
    gc.freeze()  # Collecting what was inherited would copy its pages, and run the parent's finalisers.
    reports, *ends = sockets
    threading.excepthook = partial(_on_thread_error, reports, threading.excepthook)
    try:
        connections.close_inherited_sockets(keep=sockets)
        _set_signals(reports)
        exit_with_parent()
        _give_way_to_training()
        allow_child_processes()
        forget_traversal()
        OPERATIONS.take_over_process()
        torch.set_num_threads(1)
        _serve(name, streams, ends)
    except Exception as error:
        _crash(reports, error)


def _serve(name: str, streams: list[Hosted] | None, ends: list[socket.socket]) -> None:
    main, *peers = map(Connection, ends)
    try:
        host = Host(_receive_streams(main) if streams is None else streams, main, peers)
    except Exception as error:
        main.send(Done(-1, capture(error, name)))
        while not main.closed and not any(isinstance(each, Stop) for each in main.receive()):
            connections.wait([main], None)
        return
    main.send(Booted())
    host.serve()


def _on_thread_error(reports: socket.socket, usual_hook: Any, arguments: Any) -> None:
    if arguments.thread and arguments.thread.name in ("safeloader-flush", "safeloader-parent"):
        _crash(reports, arguments.exc_value)  # It may have lost items that it was sending.
    usual_hook(arguments)


def _crash(reports: socket.socket, error: BaseException) -> NoReturn:
    """End the process after a failure of the loader's own code, and tell the main process what it was."""
    try:
        # Not on the main connection, which may be what failed.
        reports.send(CRASH_MARK + f"{type(error).__name__}: {error}"[:4096].encode(errors="replace"))
        traceback.print_exception(error)
        sys.stderr.flush()
    finally:
        os._exit(1)


def _receive_streams(main: Connection) -> list[Hosted]:
    messages: list[Any] = []
    while not messages:
        connections.wait([main], None)
        messages = main.receive()
        if main.closed or any(isinstance(each, Stop) for each in messages):
            sys.exit()
    unpickler = pickle.Unpickler(io.BytesIO(messages[0]))
    streams: list[Hosted] = unpickler.load()
    codec.adopt(dict(unpickler.load()))
    return streams


def _set_signals(reports: socket.socket) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the main process's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked process has the trainer's handler.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    faulthandler.register(STACK_SIGNAL, reports, all_threads=True)


def _give_way_to_training() -> None:
    """Linux would otherwise let a worker take the core of the training thread whose message woke it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        # The kernel kills us when the parent's end of this pipe closes, even if our code holds the GIL.
        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(
                parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC
            )

    def _watch_parent(first_parent: int) -> None:
        # Anything that the parent forked later holds that pipe open too.
        while os.getppid() == first_parent and not multiprocessing.connection.wait([parent.sentinel], 1):
            pass
        os._exit(1)

    threading.Thread(
        target=_watch_parent, args=(os.getppid(),), name="safeloader-parent", daemon=True
    ).start()
