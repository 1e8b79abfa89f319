"""Read a block of a stream's items, so that the ranks need not agree on each of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from time import monotonic, sleep
from typing import Any

from safeloader.errors import ConfigError
from safeloader.plan.model import build_graph
from safeloader.ranks.snapshots import NotCheap, cheap_copy, pack, unpack
from safeloader.rng import drawn_since, global_states
from safeloader.upstream.api import DataPipe
from safeloader.workers.merge import Merge

_BLOCK_ITEMS = 1024
_BLOCK_SECONDS = 0.01


class ReadAhead:
    """The items of `pipe` that have been read and not yet delivered."""

    def __init__(
        self,
        pipe: DataPipe,
        reading: Callable[[], AbstractContextManager[object]],
        source: Iterable[Any] | None = None,
    ) -> None:
        """`reading` is entered while the pipe runs. `source` gives its items, if it is not to be iterated."""
        self.items: deque[Any] = deque()
        self.ended = False
        self.error: Exception | None = None  # What comes after the items.
        self._iterable = pipe if source is None else source
        self._reading = reading
        self._source: Iterator[Any] | None = None
        self._pool = pipe.pool if isinstance(pipe, Merge) else None
        self._level = _BLOCK_ITEMS
        self._last_is_kept = True  # The pipe cannot change the last of `items`.
        # A `fullsync` in the pipeline has a collective for each item, which must keep in step with ours.
        self._only_on_demand = any(stage.spec.syncs_ranks for stage in build_graph(pipe).stages)

    def take_error(self) -> Exception:
        error, self.error = self.error, None
        assert error is not None
        return error

    def fill(self, least: int) -> None:
        """Read until there are `least` items, and on from there while that is cheap and harmless."""
        if self.ended or self.error:
            return
        # Topping up only to the last level keeps a fast rank from hoarding while a slow one sets the pace.
        was_empty = not self.items
        try:
            with self._reading():
                self._source = self._source or iter(self._iterable)
                self._read(self._source, least, _BLOCK_ITEMS if was_empty else self._level)
        except StopIteration:
            self.ended = True
        except Exception as error:
            self.error = error
        if was_empty:
            self._level = len(self.items)

    def count_rest(self, seconds: float) -> int:
        """Drop and count the items that come within `seconds`. `ended` then says whether that was all."""
        deadline, dropped = monotonic() + seconds, 0
        while True:
            found = len(self.items)
            dropped += found
            self.items.clear()
            if self.ended or self.error or self._only_on_demand or monotonic() > deadline:
                return dropped
            if not found:
                sleep(0.002)
            self.fill(0 if self._pool else 1)

    def _read(self, source: Iterator[Any], least: int, level: int) -> None:
        items, pool = self.items, self._pool
        if pool:  # What comes from workers is a copy already.
            while len(items) < least:
                items.append(next(source))
            pool.collect()
            deadline = monotonic() + _BLOCK_SECONDS
            while len(items) < level and monotonic() < deadline and pool.has_next():
                items.append(next(source))
            return
        generators = None if self._only_on_demand else global_states()
        while len(items) < least:
            if not self._keep_last():
                # It may only be left over. If it has to pass to another rank, it will fail again then.
                with suppress(ConfigError):
                    items[-1], self._last_is_kept = unpack(pack(items[-1])), True
            self._append(next(source))
        # Reading ahead by the clock would make the draws of the stages and of the training loop race.
        if generators is None or drawn_since(generators):
            self._only_on_demand = True
            return
        deadline = monotonic() + _BLOCK_SECONDS
        while len(items) < level and monotonic() < deadline and self._keep_last():
            self._append(next(source))
        self._only_on_demand = drawn_since(generators)

    def _append(self, item: Any) -> None:
        self.items.append(item)
        self._last_is_kept = False

    def _keep_last(self) -> bool:
        """Make it safe to run the pipe again. False if that would cost more than it saves."""
        if self.items and not self._last_is_kept:
            try:
                self.items[-1] = cheap_copy(self.items[-1])
            except (NotCheap, RecursionError):
                return False
        self._last_is_kept = True
        return True
