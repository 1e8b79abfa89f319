"""The main process's handles on its worker processes, and on the streams that they run."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import io
import multiprocessing.resource_tracker
import os
import signal
import socket
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.chunks import Receiver, Window
from safeloader.channel.connection import Connection, Line, socket_pair
from safeloader.channel.failures import describe_exit
from safeloader.errors import IsolationError
from safeloader.isolation.pickling import PipePickler, SourcesFirst, explain_unpicklable, unpicklable_part
from safeloader.workers import startup
from safeloader.workers.host import Host, Hosted
from safeloader.workers.producer import Job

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


# A fork in another thread would inherit the pipes that tell us of this child's death.
_launching = threading.RLock()
_OUR_THREADS = ("_free_stranded_items", "_watch_parent")
_START_HINT = (
    ". Its error is on stderr. Under spawn and forkserver, the script must keep its work under "
    '`if __name__ == "__main__":`'
)


class Child:
    """A stream or the dispatcher, across restarts. Unknown attributes, such as `pid`, are its process's."""

    line: Line
    receiver: Receiver

    def __init__(self, role: type, name: str, job: Job, window: Window, host: ChildProcess) -> None:
        self.role, self.name, self.job, self.window, self.host = role, name, job, window, host
        self.peers: list[socket.socket] = []  # Its ends of the dispatcher's connections, for the next start.
        self.inbox: deque[Any] = deque()  # Messages other than items.
        self.is_new = False  # Its process has been replaced, and it has yet to catch up.

    def start(self) -> None:
        """Upstream's service calls this. The supervisor starts the processes once all streams are placed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.host.process, name)


class ChildProcess:
    """Starts, signals and releases a process."""

    connection: Connection

    def __init__(self, context: Any, name: str) -> None:
        self.process: Any = None
        self.name = name
        self.children: list[Child] = []
        self.alive = False  # Started, and not yet reaped.
        self.booted = False
        self._context = context

    @property
    def pid(self) -> int:
        return int(self.process.pid) if self.process else os.getpid()

    @property
    def sentinels(self) -> list[int]:
        return [self.process.sentinel]

    def start(self) -> None:
        method, streams = self._context.get_start_method(), self._streams()
        pickled = None if method == "fork" else _Pickled(streams)
        with _launching, handlers_deferred():
            (self._reports, their_reports), (ours, theirs) = socket_pair(), socket_pair()
            sockets = [their_reports, theirs, *(peer for child in self.children for peer in child.peers)]
            process = self._context.Process(
                target=startup.run, args=(self.name, pickled or streams, sockets), daemon=True
            )
            try:
                self._connect(ours)
                with sigint_blocked(method):
                    process.start()
                    self.process, self.alive, self.booted = process, True, False
            finally:
                for each in sockets if self.alive else [*sockets, ours, self._reports]:
                    each.close()
            if pickled:
                self.connection.send(pickled.contents)

    def work(self) -> bool:
        """Called before each wait for it. True if it works in this process, so that waiting is of no use."""
        return False

    def _streams(self) -> list[Hosted]:
        return [
            Hosted(each.role, each.name, each.job, each.window, len(each.peers)) for each in self.children
        ]

    def _connect(self, end: socket.socket) -> None:
        self.connection = Connection(end)
        for index, child in enumerate(self.children):
            child.is_new, child.line = "line" in vars(child), Line(self.connection, index)
            child.receiver = Receiver(child.line, child.window, child.name, child.job.options.probe)
            child.inbox.clear()

    def has_exited(self) -> bool:
        """Not `is_alive`, which would swallow an OSError from a signal handler."""
        if self._context.get_start_method() == "forkserver" or not hasattr(os, "waitid"):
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
        self._disconnect()
        self._reports.close()
        # The call also reaps it. `Process.close` would make `is_alive` and `exitcode` raise.
        has_exited, self.alive = not self.process.is_alive(), False
        if has_exited:
            self.process._popen.close()

    def _disconnect(self) -> None:
        for child in self.children:
            child.receiver.close()
        self.connection.close()

    def _read_report(self, seconds: float) -> bytes:
        """From the socket on which the child writes its stacks, or the exception that ends it."""
        return self._reports.recv(1 << 16) if connections.wait((), seconds, [self._reports.fileno()]) else b""


class InThisProcess(ChildProcess):
    """Runs streams without a worker, through the same messages, whenever one of them is waited for."""

    @property
    def sentinels(self) -> list[int]:
        return []

    def start(self) -> None:
        ours, theirs = socket_pair()
        self._connect(ours)
        self._ends = list(map(Connection, [theirs, *(peer for each in self.children for peer in each.peers)]))
        self._host = Host(self._streams(), self._ends[0], self._ends[1:])
        self.alive = self.booted = True

    def work(self) -> bool:
        self._host.step()
        return True

    def has_exited(self) -> bool:
        return True

    def signal(self, number: int) -> None:
        pass

    def stack(self) -> str:
        return "(it runs in the main process)"

    def release(self) -> None:
        self.alive = False
        self._disconnect()
        for end in self._ends:
            end.close()
        self._host.close()


class _Pickled:
    """The streams of a spawned process.

    They are pickled during the launch, when locks and queues can be handed over, but travel on our
    connection: multiprocessing's own write never returns if the child dies before it has read it all.
    """

    def __init__(self, streams: list[Hosted]) -> None:
        self._streams = streams
        self.contents = b""

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        pickler = PipePickler(file)
        jobs = (dataclasses.replace(each.job, pipe=SourcesFirst(each.job.pipe)) for each in self._streams)
        try:
            pickler.dump([each._replace(job=job) for each, job in zip(self._streams, jobs, strict=True)])
            pickler.dump([(cls, id(cls)) for cls in pickler.classes])
        except Exception as error:
            raise IsolationError(
                f"Cannot send {_culprit(self._streams[0].job)} to a spawned worker ({error}). Create it in "
                '__iter__ or in worker_init_fn, or use multiprocessing_context="fork".'
            ) from error
        self.contents = file.getvalue()
        return type(None), ()


def _culprit(job: Job) -> str:
    for name, hook in ("worker_init_fn", job.init_fn), ("worker_reset_fn", job.reset_fn):
        if found := unpicklable_part(hook):
            return f"{name}{found[0]}, a {type(found[1]).__name__}"
    return explain_unpicklable(job.pipe) or "the pipeline"
