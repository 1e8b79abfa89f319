"""The main process's handle on one worker or dispatcher, across its restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import socket
import threading
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.connection import Connection, socket_pair
from safeloader.channel.failures import describe_exit
from safeloader.channel.receiver import Receiver
from safeloader.channel.sender import Window
from safeloader.errors import IsolationError
from safeloader.isolation.pickling import PipePickler, SourcesFirst, explain_unpicklable, unpicklable_part
from safeloader.workers.child import startup
from safeloader.workers.child.producer import Job
from safeloader.workers.signals import handlers_deferred, sigint_blocked

# A fork in another thread would inherit the pipes that tell us of this child's death.
_launching = threading.RLock()
_OUR_THREADS = ("_free_stranded_items", "_watch_parent")
_START_HINT = (
    ". Its error is on stderr. Under spawn and forkserver, the script must keep its work under "
    '`if __name__ == "__main__":`'
)


class ChildProcess:
    """Starts, signals and releases a process. Unknown attributes, such as `pid`, are that process's."""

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
        with _launching, handlers_deferred():
            (self._reports, their_reports), (ours, theirs) = socket_pair(), socket_pair()
            sockets = [their_reports, theirs, *self.peers]
            process = context.Process(
                target=startup.run, args=(role, self.name, pickled_job or job, window, sockets), daemon=True
            )
            try:
                self.connection = Connection(ours)
                self.receiver = Receiver(self.connection, window, self.name, job.options.probe)
                with sigint_blocked(method):
                    process.start()
                    self.process, self.alive, self.booted = process, True, False
            finally:
                for each in sockets if self.alive else [*sockets, ours, self._reports]:
                    each.close()
            if pickled_job:
                self.connection.send(pickled_job.contents)

    def has_exited(self) -> bool:
        """Not `is_alive`, which would swallow an OSError from a signal handler."""
        if self._launch[0].get_start_method() == "forkserver" or not hasattr(os, "waitid"):
            return bool(connections.wait((), 0, [self.process.sentinel]))
        try:
            return os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return True

    def signal(self, number: int) -> None:
        if self.alive and not self.has_exited():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def stack(self) -> str:
        """Where each of its threads is now."""
        self.signal(startup.STACK_SIGNAL)
        text, seconds = b"", 0.3
        while part := self._read_report(seconds):
            text += part
            # The dump has no end mark, but its last stack goes down to the producer's loop.
            seconds = 0.03 if b" in serve\n" in text else 1
        threads = text.decode(errors="replace").strip().split("\n\n")
        theirs = [each for each in threads if not any(f" in {name}\n" in each for name in _OUR_THREADS)]
        return "\n\n".join(theirs) or "(no answer: the process is stopped, or is waiting inside the kernel)"

    def describe_end(self) -> str:
        """How it died, with the exception if the loader's own code failed in it."""
        with handlers_deferred():
            how = describe_exit(self.name, self.process.pid, self.process.exitcode)
        if cause := self._read_report(0).partition(startup.CRASH_MARK)[2]:
            return f"{how} after {cause.decode(errors='replace')}"
        return how if self.booted else f"{how}, while starting{_START_HINT}"

    def release(self) -> None:
        """Close everything of a process that has been killed. Call it with signal handlers deferred."""
        self.receiver.close()
        self.connection.close()
        self._reports.close()
        # The call also reaps it. `Process.close` would make `is_alive` and `exitcode` raise.
        has_exited, self.alive = not self.process.is_alive(), False
        if has_exited:
            self.process._popen.close()

    def _read_report(self, seconds: float) -> bytes:
        """From the socket on which the child writes its stacks, or the exception that ends it."""
        return self._reports.recv(1 << 16) if connections.wait((), seconds, [self._reports.fileno()]) else b""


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
