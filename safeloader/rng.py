"""Give a stage the same global random generators in every stream."""

from __future__ import annotations

import hashlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from safeloader.isolation.generators import (
    ON_CPU,
    GlobalStates,
    global_states,
    moved_since,
    restore_global_states,
)

T = TypeVar("T")
_WATCHED_CALLS = 48  # In each pass. Swapping takes too long to go on with for a stage that has not drawn.
_END: Any = object()


class SharedGenerators:
    """The states that the generators of Python, NumPy and torch have while one stage's code runs.

    The stream's own states are put back after each call, so all other code draws what it would have drawn.
    """

    def __init__(self) -> None:
        self._pass_seed = self._seed = 0
        self._calls_left = 0
        self._drawn: set[str] = set()  # The generators that the stage has used in this pass.
        self._shared: GlobalStates = {}  # Empty until the first call after a seed.
        self._own: GlobalStates | None = None  # While the shared ones are in use.
        self._thread = 0  # The one that uses them.

    @property
    def is_needed(self) -> bool:
        return bool(self._calls_left or self._drawn)

    def begin_pass(self, seed: int) -> None:
        self._pass_seed, self._calls_left, self._drawn = seed, _WATCHED_CALLS, set()
        self.reseed(seed)

    def begin_item(self, number: int) -> None:
        """Make the draws for one input item depend only on its number, so that a resume can start there."""
        if self.is_needed:
            self.reseed(derived_seed(self._pass_seed, number))

    def reseed(self, seed: int) -> None:
        self._seed, self._shared = seed, {}

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._enter()
        try:
            return function(*arguments)
        finally:
            self._leave()

    def inside(self, items: Iterator[T]) -> Iterator[T]:
        """`items`, each of which is made under the shared generators."""
        while self.is_needed:
            if (item := self.call(next, items, _END)) is _END:
                return
            yield item
        yield from items

    def outside(self, items: Iterator[T]) -> Iterator[T]:
        """The stage's input, which is read under the stream's own generators."""
        while self.is_needed:
            if self._own is None or self._thread != threading.get_ident():
                item = next(items, _END)
            else:
                self._leave()
                try:
                    item = next(items, _END)
                finally:
                    self._enter()
            if item is _END:
                return
            yield item
        yield from items

    def state_dict(self) -> tuple[Any, ...]:
        drawn = sorted(self._drawn)
        states = {name: self._shared[name] for name in drawn if name in self._shared}
        return self._pass_seed, self._seed, self._calls_left, drawn, states

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        self._pass_seed, self._seed, self._calls_left, drawn, states = state
        self._drawn, self._shared = set(drawn), dict(states)

    def _enter(self) -> None:
        if not self.is_needed:
            return
        self._thread = threading.get_ident()
        self._own = global_states(ON_CPU if self._calls_left else self._drawn)
        restore_global_states({name: self._shared[name] for name in self._own if name in self._shared})
        if fresh := self._own.keys() - self._shared.keys():
            for name in fresh:
                _seed_global(name, self._seed)
            self._shared |= global_states(fresh)

    def _leave(self) -> None:
        own, self._own = self._own, None
        if own is None:
            return
        try:
            if self._calls_left:
                self._calls_left -= 1
                self._drawn |= moved_since({name: self._shared[name] for name in own.keys() - self._drawn})
            self._shared |= global_states(self._drawn)
        finally:
            restore_global_states(own)


def derived_seed(*parts: object) -> int:
    """A seed of 62 bits that depends on all the numbers or strings."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 2


def _seed_global(name: str, seed: int) -> None:
    if name == "random":
        random.seed(seed)
    elif name == "torch":
        torch.default_generator.manual_seed(seed)
    else:
        sys.modules["numpy.random"].seed(seed % 2**32)
