"""Make a stream's marks: often enough that a resume repeats little, and seldom enough to cost nothing."""

from __future__ import annotations

import contextlib
import math
import pickle
from time import monotonic
from typing import Any, Protocol

from safeloader.engine.digests import quick_digest
from safeloader.engine.executor import Executor
from safeloader.engine.marks import MOST_MARKS, Body, Mark, MarkLog, Opened
from safeloader.engine.node import ENDED, Busy, CannotSeek, State
from safeloader.engine.origins import Mixed
from safeloader.engine.skips import Skip
from safeloader.engine.taps import Sampled

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 0.5
_INTERVAL_IN_COSTS, _LEAST_INTERVAL_IN_COSTS = 800, 40
_SHARED_FACTOR = 6
_EARLY_MARKS = (16, 256)  # Whatever the time, so that a short epoch has some too.
_COUNTERS_GROWTH = 1.125  # Counters are noted by count too, or a fast epoch would have hardly any.
_DIGESTS = 4
_CHECKPOINT_WAIT = 0.05
# While it is read this often, the clock is read after twice as many items each time.
_CHECK_SECONDS, _LONGEST_STRIDE = 0.02, 32


class Listener(Protocol):
    """Takes a stream's news to the loader."""

    def marked(self, mark: Mark) -> None: ...
    def opened(self, opened: Opened) -> None: ...
    def counted(self) -> None:
        """The stream is between two items, where its `counters` can be noted."""

    def skipped(self, skip: Skip, error: Exception) -> None: ...
    def sampled(self, sampled: Sampled) -> None: ...
    def mixed(self, news: Mixed) -> None: ...

    def progressed(self, count: int) -> None: ...
    def warn(self, message: str) -> None: ...
    def delivered(self) -> float:
        """However the epoch ends, this many items of the current pass will count as delivered."""


class Marker:
    """The stream calls `between_items` once its count has reached the one that the last call returned."""

    executor: Executor  # The stream sets it.

    def __init__(self, listener: Listener, resumed: Mark | None) -> None:
        self.start: dict[int, State] = {}  # Of the stages, as the epoch began.
        self.log = MarkLog(resumed)  # The marks to which the stream may yet have to go back.
        self.unsent: Mark | None = None  # It waits for the digests of the items after it.
        self.seek_failure: str | None = None  # Later marks pass it on, since theirs would fail alike.
        self.is_first_pass = True  # Only that one has positions.
        self._listener = listener
        self._due = self._waiting_since = self._counters_due = 0.0
        self._stride, self._checked_time = 1, 0.0
        self._counted = 0  # The count at which the counters were last noted.
        self._next_early: float = 0

    def first_mark(self) -> Mark:
        self.start = self.executor.first_states()
        return self.mark(0, seeks=False)

    def send_last_mark(self, count: int) -> None:
        try:
            mark = self.mark(count, seeks=True, ended=True)
        except Busy:  # A thread that nobody reads any more is in a slow item.
            mark = self.mark(count, seeks=False, ended=True)
        self._listener.marked(mark)

    def begin_reading(self) -> None:
        self._due, self._next_early = monotonic() + _SHORTEST_INTERVAL, 0

    def between_items(self, count: int) -> float:
        """Returns the count at which to call it again."""
        now = monotonic()
        if now - self._checked_time > _CHECK_SECONDS:
            self._stride = 1
        elif self._stride < _LONGEST_STRIDE:
            self._stride *= 2
        self._checked_time = now
        if (now > self._counters_due or count > self._counted * _COUNTERS_GROWTH) and self.is_first_pass:
            self._counters_due, self._counted = now + _CHECK_SECONDS, count
            self._listener.counted()
        if count >= self._next_early or now > self._due or self.executor.wants_mark:
            self._mark_if_due(count, now)
            self._next_early = next((each for each in _EARLY_MARKS if each > count), math.inf)
        count += self._stride
        return count if count < self._next_early else self._next_early

    def add_digest(self, mark: Mark, count: int, item: Any) -> None:
        if count == 1:
            self._warn_of_unsaved_states()
            with self.executor.memory.looked_at(count):  # Should the process die, this is all that is known.
                mark = mark._replace(remembers=self._remembers(), carried=self.carried())
        mark = mark._replace(digests=(*mark.digests, quick_digest(item)))
        self.unsent = None if len(mark.digests) == _DIGESTS else mark
        # The first goes at once, so that it arrives before its item.
        if self.unsent is None or len(mark.digests) == 1 or not mark.count:
            self._listener.marked(mark._replace(samples=self.executor.samples()))
            self.log.add(mark)
            if len(self.log) > MOST_MARKS:
                self.log.forget_before(min(self._listener.delivered(), count))

    def carried(self) -> str | None:
        """Something that the last look found for the next epoch, and that no mark holds."""
        executor = self.executor
        return next(filter(None, map(executor.needs_replay, executor.memory.watches.values())), None)

    def mark(self, count: int, *, seeks: bool, ended: bool = False) -> Mark:
        executor, position, has_run = self.executor, None, bool(count or ended)
        executor.slow_because = self.seek_failure
        with contextlib.ExitStack() as stack:
            if seeks:
                stack.enter_context(executor.threads_paused(executor.output))
            if has_run:
                stack.enter_context(executor.memory.looked_at(count + ended))
                self._warn_of_shared_changes()
            remembers, carried = self._remembers(), self.carried() if has_run else None
            if seeks and self.is_first_pass and (executor.output.seeks or (ended and not carried)):
                try:
                    position = executor.output.save_idle(ENDED) if ended else executor.output.save()
                except Busy:
                    raise
                except (CannotSeek, RecursionError) as problem:
                    executor.slow_because = str(problem)
            body = Body(self.start, executor.evidence(), position, executor.drawn() if has_run else {})
        try:
            data = body.to_bytes()
        except (RecursionError, pickle.PicklingError) as problem:
            data, executor.slow_because = body._replace(position=None).to_bytes(), str(problem)
        return Mark(count, data, (), ended, remembers, carried, executor.slow_because)

    def _remembers(self) -> bool:
        executor = self.executor
        return (
            bool(executor.declared)
            or any(watch.remembers for watch in executor.memory.watches.values())
            or any(node.declares_all for node in executor.all_nodes)
        )

    def _mark_if_due(self, count: int, started: float) -> None:
        is_asked, self.executor.wants_mark = self.executor.wants_mark or count in _EARLY_MARKS, False
        if not is_asked and (started <= self._due or self._waits_for_checkpoints(started)):
            return
        with contextlib.suppress(Busy):
            self.unsent = self.mark(count, seeks=True)
        now = monotonic()
        interval = _INTERVAL_IN_COSTS * (now - (self._waiting_since or started))
        interval = min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if self.executor.options.shares_process:  # Its process pays for the marks of all its streams.
            interval *= _SHARED_FACTOR
        self._due = now + max(interval, _LEAST_INTERVAL_IN_COSTS * (now - started))
        self._waiting_since, self.executor.wants_checkpoints = 0.0, False

    def _waits_for_checkpoints(self, now: float) -> bool:
        """With draws before and after a stage like flatmap, its checkpoint has to be of its current item."""
        executor = self.executor
        if not executor.has_drawn or all(node.follows_checkpoint for node in executor.expanding):
            return False
        self._waiting_since, executor.wants_checkpoints = self._waiting_since or now, True
        return now < self._waiting_since + _CHECKPOINT_WAIT

    def _warn_of_unsaved_states(self) -> None:
        executor = self.executor
        for stage, state in executor.declared.items():
            try:
                if executor.inner_node(stage).seeks and not executor.threads_before(executor.output):
                    state.dump()
            except CannotSeek as problem:
                self._listener.warn(
                    f"{problem}. A resume will read the epoch again instead. Return plain data, and only "
                    "what the stage holds itself: the loader positions its inputs."
                )

    def _warn_of_shared_changes(self) -> None:
        memory = self.executor.memory
        for watch in memory.watches.values() if self.executor.options.shares_process else ():
            if (name := watch.shared_change()) and memory.is_news(name):
                self._listener.warn(
                    f"A function changes {name}, which all the streams in one process share. If the items "
                    "depend on it, they depend on the numbers of workers and ranks, and a resume may differ. "
                    "Move a global into a callable object, and copy an array before you write to it."
                )
