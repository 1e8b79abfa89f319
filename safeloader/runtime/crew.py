"""The child processes together: wait for them, notice a death or a stall, and stop them."""

from __future__ import annotations

import math
import multiprocessing.util
import signal
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from safeloader.errors import LoaderTimeoutError
from safeloader.runtime import wire as wires
from safeloader.runtime.child import Child
from safeloader.runtime.failures import describe_exit
from safeloader.runtime.messages import Booted, Chunk, End, Stop

_LOOK_UP_SECONDS = 0.1  # The longest sleep, so that a waiting thread sees a new epoch or a new deadline.
_BOOT_SECONDS = 120  # What a new interpreter may take over its imports, on top of `timeout`.
_ESCALATION = ((None, 0.6), (signal.SIGTERM, 1.0), (signal.SIGKILL, 3.0))


class Died(Exception):
    def __init__(self, child: Child, how: str) -> None:
        super().__init__(how)
        self.child = child


class Crew:
    def __init__(self, timeout: float | None) -> None:
        self.children: list[Child] = []
        self.timeout = timeout
        self.patience = math.inf  # What is left of `timeout`, while the user waits.
        self._booting_seconds = 0.0
        self._dead: list[Child] = []
        # At exit this runs before multiprocessing joins its children, which it does without a limit.
        self.close = multiprocessing.util.Finalize(self, stop, (self.children,), exitpriority=10)

    def renew_patience(self) -> None:
        self.patience = self.timeout or math.inf

    def note_progress(self) -> None:
        if self.patience != math.inf:
            self.renew_patience()

    def news(self, awaited: Sequence[Child] = ()) -> list[tuple[Child, Any]]:
        """File the items that have come, and return the other messages. Sleeps if any child is awaited."""
        alive = [child for child in self.children if child.alive]
        started = monotonic()
        ready = wires.wait(
            (child.wire for child in alive),
            min(_LOOK_UP_SECONDS, self.patience) if awaited else 0,
            (child.process.sentinel for child in alive),
        )
        messages = []
        for child in alive:
            if child.wire.socket.fileno() in ready:
                for message in child.wire.receive():
                    if isinstance(message, Chunk | End):
                        child.inlet.accept(message)
                    else:
                        child.booted |= isinstance(message, Booted)
                        messages.append((child, message))
        if awaited:
            self._spend(monotonic() - started, booting=not all(child.booted for child in alive))
        self._dead = [
            child
            for child in alive
            # A process that the child forked can hold its pipes open, so a quiet child is asked outright.
            if child.wire.closed or child.process.sentinel in ready or (not ready and not child.is_alive())
        ]
        return messages

    def raise_if_dead(self) -> None:
        for child in self._dead:
            _await_exits([child], 0.5)
            how = describe_exit(child.name, child.pid, child.exitcode)
            raise Died(child, how if child.booted else f"{how}, while starting{_START_HINT}")

    def raise_if_late(self, awaited: Iterable[Child]) -> None:
        if self.patience > 0:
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
            self.patience -= seconds


_START_HINT = (
    ". Its error is on stderr. Under spawn and forkserver, the script must keep its work under "
    '`if __name__ == "__main__":`'
)


def stop(children: Iterable[Child]) -> None:
    """Ask, then terminate, then kill."""
    _end([child for child in children if child.alive], _ESCALATION)


def kill(children: Iterable[Child]) -> None:
    _end([child for child in children if child.alive], _ESCALATION[-1:])


def _end(children: list[Child], steps: Iterable[tuple[int | None, float]]) -> None:
    try:
        for number, seconds in steps:
            for child in children:
                if number is None:
                    child.wire.send(Stop())
                else:
                    child.signal(number)
            _await_exits(children, seconds)
    finally:
        for child in children:
            child.signal(signal.SIGKILL)  # Still alive only if Ctrl-C cut the waiting short.
            child.release()


def _await_exits(children: list[Child], seconds: float) -> None:
    deadline = monotonic() + seconds
    while (running := [child for child in children if child.is_alive()]) and monotonic() < deadline:
        wires.wait((), min(_LOOK_UP_SECONDS, deadline - monotonic()), [running[0].process.sentinel])
