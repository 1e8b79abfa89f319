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
from typing import Any

import torch

from safeloader.channel import classes
from safeloader.channel import connection as connections
from safeloader.channel.connection import Connection
from safeloader.channel.failures import capture
from safeloader.channel.messages import Booted, Done, Stop
from safeloader.channel.sender import Window
from safeloader.plan.operations import OPERATIONS
from safeloader.upstream.stages import forget_traversal
from safeloader.workers.producer import Job

STACK_SIGNAL = signal.SIGURG  # Ignored by default, and schedulers do not send it, as they do SIGUSR1.
_F_SETSIG = 10  # Linux's; Python names it only from 3.11.


def run(role: Any, name: str, job: Job | None, window: Window, sockets: list[socket.socket]) -> None:
    gc.freeze()  # Collecting what was inherited would copy its pages, and run the parent's finalisers.
    connections.close_inherited_sockets(keep=sockets)
    stack, *ends = sockets
    _set_signals(stack)
    exit_with_parent()
    forget_traversal()
    OPERATIONS.take_over_process()
    torch.set_num_threads(1)

    main, *peers = map(Connection, ends)
    try:
        job = job or _receive_job(main)
    except Exception as error:
        main.send(Done(-1, capture(error, name)))
        while not main.closed and not any(isinstance(each, Stop) for each in main.receive()):
            connections.wait([main], None)
        return
    main.send(Booted())
    role(name, job, main, peers, window).serve()


def _receive_job(main: Connection) -> Job:
    messages: list[Any] = []
    while not messages:
        connections.wait([main], None)
        messages = main.receive()
        if main.closed or any(isinstance(each, Stop) for each in messages):
            sys.exit()
    unpickler = pickle.Unpickler(io.BytesIO(messages[0]))
    job: Job = unpickler.load()
    classes.adopt(dict(unpickler.load()))
    return job


def _set_signals(stack: socket.socket) -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the main process's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked process has the trainer's handler.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    faulthandler.register(STACK_SIGNAL, stack, all_threads=True)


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

    def watch(first_parent: int) -> None:
        # Anything that the parent forked later holds that pipe open too.
        while os.getppid() == first_parent and not multiprocessing.connection.wait([parent.sentinel], 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), name="safeloader-parent", daemon=True).start()
