"""Learn which global random generators a function draws from, so that a retry can rewind them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from safeloader.isolation.generators import ON_CPU, GlobalStates, global_states, moved_since

_WATCHED_CALLS = 32
_SLOW_SECONDS = 0.0005  # Saving every generator costs a few percent of this.


class Company(NamedTuple):
    """Other threads that share the generators with a function. Taking back their draws would repeat them."""

    hold: Callable[[ExitStack], bool]  # Keeps them still until the stack closes. False if it cannot.
    names_random: bool  # The function's code does, so a draw while they run may be its own.


class Draws:
    """Learns from a function's first calls which generators to save before each later one.

    A quick function that has never drawn is not worth the cost, and `names` is then empty.
    """

    def __init__(self) -> None:
        self.names = set(global_states(ON_CPU))
        self._drawn: set[str] = set()
        self._calls = 0
        self._seconds = 0.0

    @property
    def has_watched(self) -> bool:
        return self._calls > 0

    @property
    def is_learning(self) -> bool:
        return self._calls < _WATCHED_CALLS

    def stop_learning(self) -> None:
        self._calls, self.names = _WATCHED_CALLS, self._drawn

    def watch(self, call: Callable[[], Any], before: GlobalStates) -> Any:
        start = time.perf_counter()
        result = call()
        self._seconds += time.perf_counter() - start
        self._drawn |= moved_since(before)
        self._calls += 1
        if threading.current_thread() is not threading.main_thread():
            # From the second item on, the thread that takes the items may be the one that draws.
            self.stop_learning()
        elif not self.is_learning and self._seconds < _SLOW_SECONDS * self._calls:
            self.names = self._drawn
        return result
