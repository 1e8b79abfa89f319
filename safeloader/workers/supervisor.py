"""A rank's child processes together: place streams on them, wait for them, replace them and stop them."""

from __future__ import annotations

import math
import multiprocessing.util
import signal
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.chunks import Window
from safeloader.channel.connection import socket_pair
from safeloader.channel.messages import Booted, Chunk, Done, End, Stop
from safeloader.errors import LoaderTimeoutError, WorkerError, warn_user
from safeloader.options import Options
from safeloader.workers.process import Child, ChildProcess, InThisProcess, handlers_deferred
from safeloader.workers.producer import Job
from safeloader.workers.worker import Dispatcher, SavedMainStream

_POLL_SECONDS = 0.1  # The longest sleep, so that a waiting thread sees a new epoch or a new deadline.
_BOOT_SECONDS = 120  # What a new interpreter may take over its imports, on top of `timeout`.
_STALL_SECONDS = 30 * 60  # How long workers may be silent if no `timeout` is given.
_LONGEST_POLL = 300  # One that took longer was suspended with the whole job, as by a scheduler.
_STOP_SECONDS, _TERMINATE_SECONDS, _KILL_SECONDS = 0.6, 1.0, 3.0


class ProcessDied(Exception):
    """A child has ended unasked. The message says how."""

    def __init__(self, process: ChildProcess, how: str) -> None:
        super().__init__(how)
        self.process = process


@dataclass(frozen=True)
class Hosting:
    """A fixed number of worker processes, which run however many streams there are."""

    workers: int  # With 0 they run in the main process.
    context: Any
    streams: int
    shared: tuple[object, ...]  # What streams in one process do not copy for themselves.
    saved_services: int = 0  # If the streams are those of saved ranks without workers: as in `Job`.


class Supervisor:
    """Waits for messages from all children at once, and counts the waiting against `timeout`.

    A given timeout is restarted at each `next()`. The default costs nothing per item: it counts the time
    spent waiting since an awaited child last sent items or made progress.
    """

    def __init__(self, options: Options, hosting: Hosting | None = None) -> None:
        """Without `hosting`, each stream gets a process of its own."""
        timeout, self._max_restarts = options.timeout, options.max_restarts
        self.processes: list[ChildProcess] = []
        self.lock = threading.RLock()  # A prefetching stage merges in a thread of its own.
        self.unfinished_steps = 0  # An exception that interrupts one may have torn a message.
        self.deaths: list[str] = []  # In this epoch.
        self.lost: list[ChildProcess] = []  # To be replaced before the next step.
        self._hosting, self._placed = hosting, 0
        self._dispatched: dict[Child, list[Child]] = {}  # The streams that each dispatcher feeds.
        if hosting:
            names = (f"worker process {index}" for index in range(hosting.workers))
            self.processes += [ChildProcess(hosting.context, name) for name in names]
            self.processes += [] if hosting.workers else [InThisProcess(None, "the main process")]
        self.timeout = None if timeout is ... else timeout
        self._longest_silence = _STALL_SECONDS if timeout is ... else math.inf
        self._silence = 0.0
        self.time_left = math.inf  # What is left of `timeout`, while the user waits.
        self._booting_seconds = 0.0
        self._dead: list[ChildProcess] = []
        # At exit this runs before multiprocessing joins its children, which it does without a limit.
        self.close = multiprocessing.util.Finalize(self, stop, (self.processes,), exitpriority=10)

    @property
    def is_sound(self) -> bool:
        return not self.unfinished_steps and all(process.alive for process in self.processes)

    def add(self, role: type, context: Any, job: Job, window: Window, fed_by: Child | None = None) -> Child:
        """Place a stream or a dispatcher. Under `hosting`, it runs once `launch` has been called."""
        hosting, number = self._hosting, job.info.worker_id
        if role is Dispatcher or hosting is None:
            name = "dispatching process 0" if role is Dispatcher else f"worker process {number}"
            self.processes.append(host := ChildProcess(context, name))
        else:
            host, self._placed = self.processes[self._placed % max(hosting.workers, 1)], self._placed + 1
            name = f"stream {number} in {host.name}"
            if hosting.saved_services:
                role, job = SavedMainStream, replace(job, saved_services=hosting.saved_services)
            if (most := math.ceil(hosting.streams / max(hosting.workers, 1))) > 1 or not hosting.workers:
                job = replace(job, options=replace(job.options, shares_process=True), shared=hosting.shared)
                window = window._replace(chunks=min(window.chunks, max(window.chunks // most, 2)))
        child = Child(role, name, job, window, host)
        host.children.append(child)
        if role is Dispatcher:
            self._dispatched[child] = []
        elif fed_by:
            self._dispatched[fed_by].append(child)
        return child

    def launch(self, processes: Sequence[ChildProcess] | None = None) -> None:
        """Start these processes, or all, in place of any that they had."""
        # What a dispatcher had dealt to a lost stream can only be dealt again to all.
        group = list(self.processes if processes is None or self._dispatched else processes)
        kill(group)
        for dispatcher, fed in self._dispatched.items():
            pairs = [socket_pair() for _ in fed]
            dispatcher.peers = [ours for ours, _ in pairs]
            for child, (_, theirs) in zip(fed, pairs, strict=True):
                child.peers = [theirs]
        for process in group:
            process.start()
        self.lost = []
        self.note_progress()

    def charge_restart(self, death: ProcessDied) -> None:
        """Have the process replaced, or raise if `max_restarts` is used up."""
        most, deaths = self._max_restarts, self.deaths
        deaths.append(str(death))
        self.lost = list({*self.lost, death.process})
        if len(deaths) <= most:
            warn_user(
                f"{death}. Replacing it and fast-forwarding: restart {len(deaths)} of {most} in this epoch."
            )
            return
        if not most:
            raise self.give_up(f"{death}. To replace a dead worker and carry on, pass max_restarts=1.")
        history = "".join(f"\n  {index}. {each}" for index, each in enumerate(deaths, 1))
        raise self.give_up(f"max_restarts={most} is used up. In this epoch:{history}")

    def give_up(self, message: str) -> WorkerError:
        self.lost = []
        kill(self.processes)
        return WorkerError(message)

    def times_each_item(self, *, has_threads: bool) -> bool:
        """Whether each `next()` has to restart the timeout. A thread also waits while the user trains."""
        if has_threads and self._longest_silence < math.inf:
            self.timeout, self._longest_silence = self._longest_silence, math.inf
        return self.timeout is not None

    def restart_timeout(self) -> None:
        self.time_left, self._silence = self.timeout or math.inf, 0.0

    def note_progress(self) -> None:
        self._silence = 0.0
        if self.time_left != math.inf:
            self.restart_timeout()

    def poll(self, awaited: Sequence[Child] = ()) -> None:
        """Give each child what has come for it. Sleeps if any is awaited."""
        alive = [process for process in self.processes if process.alive]
        works_here = any(host.work() for host in {child.host for child in awaited} if host.alive)
        started = monotonic()
        ready = connections.wait(
            (process.connection for process in alive),
            min(_POLL_SECONDS, self.time_left) if awaited and not works_here else 0,
            (sentinel for process in alive for sentinel in process.sentinels),
        )
        if awaited:
            self._spend(monotonic() - started, booting=not all(process.booted for process in alive))
        for process in alive if awaited and not (ready or works_here) else ():
            for child in process.children:
                child.receiver.widen()
        for process in alive:
            for message in (
                process.connection.receive() if process.connection.socket.fileno() in ready else ()
            ):
                self._deliver(process, message, awaited)
        self._dead = [
            process
            for process in alive
            for sentinel in process.sentinels
            # A process that the child forked can hold its pipes open, so a quiet child is asked outright.
            if process.connection.closed or sentinel in ready or (not ready and process.has_exited())
        ]

    def _deliver(self, process: ChildProcess, message: Any, awaited: Sequence[Child]) -> None:
        if isinstance(message, Booted):
            process.booted = True
        elif isinstance(message, Done):  # It could not start.
            for child in process.children:
                child.inbox.append(message)
        else:
            child, message = process.children[message[0]], message[1]
            if not isinstance(message, Chunk | End):
                child.inbox.append(message)
                return
            child.receiver.accept(message)
            if child in awaited:
                self._silence = 0.0

    def raise_if_dead(self) -> None:
        for process in self._dead:
            _await_exits([process], 0.5)
            raise ProcessDied(process, process.describe_end())

    def raise_if_late(self, awaited: Iterable[Child]) -> None:
        if self.time_left > 0 and self._silence < self._longest_silence:
            return
        late = list(dict.fromkeys(child.host for child in awaited))
        stacks = "".join(f"\n\nStack of {each.name} (pid {each.pid}):\n{each.stack()}" for each in late)
        kill(self.processes)
        self._silence = 0.0
        limit = f"timeout={self.timeout} seconds"
        if self.timeout is None:
            limit = (
                "the default timeout of 30 minutes. To wait longer, pass timeout=seconds, or None for ever"
            )
        raise LoaderTimeoutError(
            f"Nothing came from {late[0].name} within {limit}. The workers have been stopped; the next "
            f"iter() starts new ones.{stacks}"
        )

    def _spend(self, seconds: float, booting: bool) -> None:
        self._booting_seconds = self._booting_seconds + seconds if booting else 0.0
        if not booting or self._booting_seconds > _BOOT_SECONDS:
            self.time_left -= seconds
            self._silence += min(seconds, _LONGEST_POLL)


def stop(children: Iterable[ChildProcess]) -> None:
    """Ask, then terminate, then kill."""
    running = [child for child in children if child.alive]
    try:
        for child in running:
            if not child.connection.closed:
                child.connection.send(Stop())
        _await_exits(running, _STOP_SECONDS)
        for child in running:
            child.signal(signal.SIGTERM)
        _await_exits(running, _TERMINATE_SECONDS)
    finally:
        kill(running)


def kill(children: Iterable[ChildProcess]) -> None:
    running = [child for child in children if child.alive]
    if not running:
        return
    with handlers_deferred():
        for child in running:
            child.signal(signal.SIGKILL)
        _await_exits(running, _KILL_SECONDS)
        for child in running:
            child.release()


def _await_exits(children: list[ChildProcess], seconds: float) -> None:
    deadline = monotonic() + seconds
    while (running := [child for child in children if not child.has_exited()]) and monotonic() < deadline:
        connections.wait((), min(_POLL_SECONDS, deadline - monotonic()), running[0].sentinels)
