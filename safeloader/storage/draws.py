"""Take back what a failed attempt drew from the global random generators."""

from __future__ import annotations

import random
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

States = dict[str, Any]

_WATCHED_CALLS = 32
_SLOW_SECONDS = 0.0005  # Saving every generator costs a few percent of this.


def save(names: Iterable[str] = ("random", "numpy", "torch")) -> States:
    states: States = {}
    for name in names:
        if name == "random":
            states[name] = random.getstate()
        elif name == "torch":
            states[name] = torch.default_generator.get_state()
        elif numpy_random := sys.modules.get("numpy.random"):
            states[name] = numpy_random.get_state(legacy=False)
    return states


def restore(states: States) -> None:
    for name, state in states.items():
        if name == "random":
            random.setstate(state)
        elif name == "torch":
            torch.default_generator.set_state(state)
        else:
            sys.modules["numpy.random"].set_state(state)


def moved_since(states: States) -> set[str]:
    return {name for name, now in save(states).items() if not _same(now, states[name])}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    equal = one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)


class Draws:
    """Learns from a function's first calls which generators to save before each later one.

    A quick function that has never drawn is not worth the cost, and `names` is then empty.
    """

    def __init__(self) -> None:
        self.names = set(save())
        self._drawn: set[str] = set()
        self._calls = 0
        self._seconds = 0.0

    @property
    def is_learning(self) -> bool:
        return self._calls < _WATCHED_CALLS

    def watch(self, call: Callable[[], Any], before: States) -> Any:
        start = time.perf_counter()
        result = call()
        self._seconds += time.perf_counter() - start
        self._drawn |= moved_since(before)
        self._calls += 1
        if threading.current_thread() is not threading.main_thread():
            # From the second item on, the thread that takes the items may be the one that draws.
            self._calls, self.names = _WATCHED_CALLS, self._drawn
        elif not self.is_learning and self._seconds < _SLOW_SECONDS * self._calls:
            self.names = self._drawn
        return result
