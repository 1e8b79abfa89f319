"""The child processes together: wait for them, notice a death or a stall, and stop them."""

from __future__ import annotations

import math
import multiprocessing.util
import signal
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.failures import describe_exit
from safeloader.channel.messages import Booted, Chunk, End, Stop
from safeloader.errors import LoaderTimeoutError
from safeloader.workers.process import ChildProcess

_LOOK_UP_SECONDS = 0.1  # The longest sleep, so that a waiting thread sees a new epoch or a new deadline.
_BOOT_SECONDS = 120  # What a new interpreter may take over its imports, on top of `timeout`.
_ESCALATION = ((None, 0.6), (signal.SIGTERM, 1.0), (signal.SIGKILL, 3.0))


class ProcessDied(Exception):
    def __init__(self, child: ChildProcess, how: str) -> None:
        super().__init__(how)
        self.child = child


class Supervisor:
    def __init__(self, timeout: float | None) -> None:
        self.children: list[ChildProcess] = []
        self.timeout = timeout
        self.time_left = math.inf  # What is left of `timeout`, while the user waits.
        self._booting_seconds = 0.0
        self._dead: list[ChildProcess] = []
        # At exit this runs before multiprocessing joins its children, which it does without a limit.
        self.close = multiprocessing.util.Finalize(self, stop, (self.children,), exitpriority=10)

    def restart_timeout(self) -> None:
        self.time_left = self.timeout or math.inf

    def note_progress(self) -> None:
        if self.time_left != math.inf:
            self.restart_timeout()

    def poll(self, awaited: Sequence[ChildProcess] = ()) -> list[tuple[ChildProcess, Any]]:
        """File the items that have come, and return the other messages. Sleeps if any child is awaited."""
        alive = [child for child in self.children if child.alive]
        started = monotonic()
        ready = connections.wait(
            (child.connection for child in alive),
            min(_LOOK_UP_SECONDS, self.time_left) if awaited else 0,
            (child.process.sentinel for child in alive),
        )
        messages = []
        for child in alive:
            if child.connection.socket.fileno() in ready:
                for message in child.connection.receive():
                    if isinstance(message, Chunk | End):
                        child.receiver.accept(message)
                    else:
                        child.booted |= isinstance(message, Booted)
                        messages.append((child, message))
        if awaited:
            self._spend(monotonic() - started, booting=not all(child.booted for child in alive))
        self._dead = [
            child
            for child in alive
            # A process that the child forked can hold its pipes open, so a quiet child is asked outright.
            if child.connection.closed
            or child.process.sentinel in ready
            or (not ready and not child.is_alive())
        ]
        return messages

    def raise_if_dead(self) -> None:
        for child in self._dead:
            _await_exits([child], 0.5)
            how = describe_exit(child.name, child.pid, child.exitcode)
            raise ProcessDied(child, how if child.booted else f"{how}, while starting{_START_HINT}")

    def raise_if_late(self, awaited: Iterable[ChildProcess]) -> None:
        if self.time_left > 0:
            return
        late = list(awaited)
        stacks = "".join(f"\n\nStack of {child.name} (pid {child.pid}):\n{child.stack()}" for child in late)
        kill(self.children)
        raise LoaderTimeoutError(
            f"Nothing came from {late[0].name} within timeout={self.timeout} seconds. The workers have been "
            f"stopped; the next iter() starts new ones.{stacks}"
        )

    def _spend(self, seconds: float, booting: bool) -> None:
        self._booting_seconds = self._booting_seconds + seconds if booting else 0.0
        if not booting or self._booting_seconds > _BOOT_SECONDS:
            self.time_left -= seconds


_START_HINT = (
    ". Its error is on stderr. Under spawn and forkserver, the script must keep its work under "
    '`if __name__ == "__main__":`'
)


def stop(children: Iterable[ChildProcess]) -> None:
    """Ask, then terminate, then kill."""
    _end([child for child in children if child.alive], _ESCALATION)


def kill(children: Iterable[ChildProcess]) -> None:
    _end([child for child in children if child.alive], _ESCALATION[-1:])


def _end(children: list[ChildProcess], steps: Iterable[tuple[int | None, float]]) -> None:
    try:
        for number, seconds in steps:
            for child in children:
                if number is None:
                    child.connection.send(Stop())
                else:
                    child.signal(number)
            _await_exits(children, seconds)
    finally:
        for child in children:
            child.signal(signal.SIGKILL)  # Still alive only if Ctrl-C cut the waiting short.
            child.release()


def _await_exits(children: list[ChildProcess], seconds: float) -> None:
    deadline = monotonic() + seconds
    while (running := [child for child in children if child.is_alive()]) and monotonic() < deadline:
        connections.wait((), min(_LOOK_UP_SECONDS, deadline - monotonic()), [running[0].process.sentinel])
