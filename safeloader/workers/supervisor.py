"""The child processes together: wait for them, notice a death or a stall, and stop them."""

from __future__ import annotations

import math
import multiprocessing.util
import signal
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.messages import Booted, Chunk, End, Stop
from safeloader.errors import LoaderTimeoutError
from safeloader.options import Timeout
from safeloader.workers.process import ChildProcess
from safeloader.workers.signals import handlers_deferred

_POLL_SECONDS = 0.1  # The longest sleep, so that a waiting thread sees a new epoch or a new deadline.
_BOOT_SECONDS = 120  # What a new interpreter may take over its imports, on top of `timeout`.
_STALL_SECONDS = 30 * 60  # How long workers may be silent if no `timeout` is given.
_LONGEST_POLL = 300  # One that took longer was suspended with the whole job, as by a scheduler.
_STOP_SECONDS, _TERMINATE_SECONDS, _KILL_SECONDS = 0.6, 1.0, 3.0


class ProcessDied(Exception):
    """A child has ended unasked. The message says how."""

    def __init__(self, child: ChildProcess, how: str) -> None:
        super().__init__(how)
        self.child = child


class Supervisor:
    """Waits for messages from all children at once, and counts the waiting against `timeout`.

    A given timeout is restarted at each `next()`. The default costs nothing per item: it counts the time
    spent waiting since an awaited child last sent items or made progress.
    """

    def __init__(self, timeout: Timeout) -> None:
        self.children: list[ChildProcess] = []
        self.timeout = None if timeout is ... else timeout
        self._longest_silence = _STALL_SECONDS if timeout is ... else math.inf
        self._silence = 0.0
        self.time_left = math.inf  # What is left of `timeout`, while the user waits.
        self._booting_seconds = 0.0
        self._dead: list[ChildProcess] = []
        # At exit this runs before multiprocessing joins its children, which it does without a limit.
        self.close = multiprocessing.util.Finalize(self, stop, (self.children,), exitpriority=10)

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

    def poll(self, awaited: Sequence[ChildProcess] = ()) -> list[tuple[ChildProcess, Any]]:
        """Queue the items that have come, and return the other messages. Sleeps if any child is awaited."""
        alive = [child for child in self.children if child.alive]
        started = monotonic()
        ready = connections.wait(
            (child.connection for child in alive),
            min(_POLL_SECONDS, self.time_left) if awaited else 0,
            (child.process.sentinel for child in alive),
        )
        messages, was_heard = [], False
        for child in alive:
            if child.connection.socket.fileno() in ready:
                for message in child.connection.receive():
                    if isinstance(message, Chunk | End):
                        child.receiver.accept(message)
                        was_heard |= child in awaited
                    else:
                        child.booted |= isinstance(message, Booted)
                        messages.append((child, message))
        if awaited:
            self._spend(monotonic() - started, booting=not all(child.booted for child in alive))
        if was_heard:
            self._silence = 0.0
        self._dead = [
            child
            for child in alive
            # A process that the child forked can hold its pipes open, so a quiet child is asked outright.
            if child.connection.closed
            or child.process.sentinel in ready
            or (not ready and child.has_exited())
        ]
        return messages

    def raise_if_dead(self) -> None:
        for child in self._dead:
            _await_exits([child], 0.5)
            raise ProcessDied(child, child.describe_end())

    def raise_if_late(self, awaited: Iterable[ChildProcess]) -> None:
        if self.time_left > 0 and self._silence < self._longest_silence:
            return
        late = list(awaited)
        stacks = "".join(f"\n\nStack of {child.name} (pid {child.pid}):\n{child.stack()}" for child in late)
        kill(self.children)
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
        connections.wait((), min(_POLL_SECONDS, deadline - monotonic()), [running[0].process.sentinel])
