"""The main process's handle on one worker or dispatcher, across its restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import multiprocessing.resource_tracker
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

from safeloader.channel.connection import Connection, socket_pair
from safeloader.channel.receiver import Receiver
from safeloader.channel.sender import Window
from safeloader.errors import IsolationError
from safeloader.isolation.pickling import PipePickler, SourcesFirst, explain_unpicklable, unpicklable_part
from safeloader.workers import startup
from safeloader.workers.producer import Job

# A fork in another thread would inherit the pipes that tell us of this child's death.
_launching = threading.RLock()


class ChildProcess:
    """Unknown attributes, such as `pid`, are those of the current process."""

    connection: Connection
    receiver: Receiver

    def __init__(self, context: Any, role: type, name: str, job: Job, window: Window) -> None:
        self.process: Any = None
        self.name = name
        self.alive = False  # Started, and not yet reaped.
        self.booted = False
        self.peers: list[socket.socket] = []  # Its ends of the dispatcher's connections, for the next start.
        self._launch = (context, role, job, window)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.process, name)

    def start(self) -> None:
        context, role, job, window = self._launch
        method = context.get_start_method()
        pickled_job = None if method == "fork" else _PickledJob(job)
        with _launching:
            (self._stack, their_stack), (ours, theirs) = socket_pair(), socket_pair()
            sockets = [their_stack, theirs, *self.peers]
            process = context.Process(
                target=startup.run, args=(role, self.name, pickled_job or job, window, sockets), daemon=True
            )
            try:
                with _interrupts_held(method):
                    process.start()
                    self.connection = Connection(ours)
                    self.receiver = Receiver(self.connection, window, self.name)
                    self.process, self.alive, self.booted = process, True, False
            finally:
                for each in sockets if self.alive else [*sockets, ours, self._stack]:
                    each.close()
        if pickled_job:
            self.connection.send(pickled_job.contents)

    def signal(self, number: int) -> None:
        if self.alive and self.process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def stack(self) -> str:
        """Where each of its threads is now."""
        self.signal(startup.STACK_SIGNAL)
        self._stack.settimeout(0.3)
        text = b""
        with contextlib.suppress(OSError):
            while part := self._stack.recv(1 << 16):
                text += part
                # The dump has no end mark, but its last stack goes down to the producer's loop.
                self._stack.settimeout(0.03 if b" in serve\n" in text else 1)
        threads = text.decode(errors="replace").strip().split("\n\n")
        theirs = [
            each for each in threads if "_free_stranded_items" not in each and " in watch\n" not in each
        ]
        return "\n\n".join(theirs) or "(no answer: the process is stopped, or is waiting inside the kernel)"

    def release(self) -> None:
        """Close everything of a process that has ended."""
        self.alive = False
        self.receiver.close()
        self.connection.close()
        self._stack.close()
        # `Process.close` would also make `is_alive` and `exitcode` raise.
        self.process._popen.close()
        self.process.is_alive()  # Takes it off multiprocessing's list of children.


class _PickledJob:
    """A job for a spawned process.

    It is pickled during the launch, when locks and queues can be handed over, but travels on our connection:
    multiprocessing's own write never returns if the child dies before it has read it all.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self.contents = b""

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        pickler = PipePickler(file)
        try:
            pickler.dump(dataclasses.replace(self._job, pipe=SourcesFirst(self._job.pipe)))
            pickler.dump([(cls, id(cls)) for cls in pickler.classes])
        except Exception as error:
            raise IsolationError(
                f"Cannot send {self._culprit()} to a spawned worker ({error}). Create it in __iter__ or in "
                'worker_init_fn, or use multiprocessing_context="fork".'
            ) from error
        self.contents = file.getvalue()
        return type(None), ()

    def _culprit(self) -> str:
        for name, hook in ("worker_init_fn", self._job.init_fn), ("worker_reset_fn", self._job.reset_fn):
            if found := unpicklable_part(hook):
                return f"{name}{found[0]}, a {type(found[1]).__name__}"
        return explain_unpicklable(self._job.pipe) or "the pipeline"


@contextlib.contextmanager
def _interrupts_held(method: str) -> Iterator[None]:
    """The child inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore it."""
    if method == "forkserver":  # The server would keep the mask for all its later children.
        yield
        return
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # Starting it resets the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
