"""Make a stream's marks: often enough that a resume repeats little, and seldom enough to cost nothing."""

from __future__ import annotations

import contextlib
import math
import pickle
from time import monotonic
from typing import TYPE_CHECKING, Any

from safeloader.execution.digests import quick_digest
from safeloader.execution.node import ENDED, Busy, CannotSeek
from safeloader.execution.resuming.marks import Body, Mark
from safeloader.execution.state import plain_data

if TYPE_CHECKING:
    from safeloader.execution.stream import Stream

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 0.5
_INTERVAL_IN_COSTS, _LEAST_INTERVAL_IN_COSTS = 800, 40
_EARLY_MARKS = (16, 256)  # Whatever the time, so that a short epoch has some too.
_DIGESTS = 4
_CHECKPOINT_WAIT = 0.05
# While it is read this often, the clock is read after twice as many items each time.
_CHECK_SECONDS, _LONGEST_STRIDE = 0.02, 32


class Marker:
    """The stream calls `between_items` once its count has reached `next_count`."""

    def __init__(self, stream: Stream) -> None:
        self.start: dict[int, Any] = {}  # What the nodes kept as the epoch began.
        self.unsent: Mark | None = None  # It waits for the digests of the items after it.
        self.seek_failure: str | None = None  # Later marks pass it on, since theirs would fail alike.
        self._stream = stream
        self._due = self._waiting_since = self._counters_due = 0.0
        self._stride, self._checked_time = 1, 0.0
        self._next_stop: float = 0  # The next item at which a mark is made or a state is saved.

    def first_mark(self) -> Mark:
        self.start = {}
        for node in self._stream.executor.all_nodes:
            with contextlib.suppress(CannotSeek):
                if (kept := node.all_kept()) is not None:
                    self.start[node.key] = kept
        return self.mark(seeks=False)

    def last_mark(self) -> Mark:
        try:
            return self.mark(seeks=True)
        except Busy:  # A thread that nobody reads any more is in a slow item.
            return self.mark(seeks=False)

    def begin_reading(self) -> None:
        self._due, self._next_stop = monotonic() + _SHORTEST_INTERVAL, 0

    def between_items(self, count: int) -> float:
        """Returns the count at which to call it again."""
        now = monotonic()
        if now - self._checked_time > _CHECK_SECONDS:
            self._stride = 1
        elif self._stride < _LONGEST_STRIDE:
            self._stride *= 2
        self._checked_time = now
        if now > self._counters_due and self._stream.is_first_pass:
            self._counters_due = now + _CHECK_SECONDS
            self._stream.listener.counted()
        if count >= self._next_stop or now > self._due:
            self._mark_if_due(count, now)
            savepoints = self._stream.state.savepoints
            savepoints.save_at(count)
            early = next((each for each in _EARLY_MARKS if each > count), math.inf)
            self._next_stop = min(early, savepoints.next_saving(count))
        count += self._stride
        return count if count < self._next_stop else self._next_stop

    def add_digest(self, mark: Mark, item: Any) -> None:
        if self._stream.count == 1:
            self._warn_of_unsaved_states()
            # Should the process die, this may be all that is known of its stages.
            remembers, carried = self.carried()
            mark = mark._replace(remembers=mark.remembers or remembers, carried=carried)
        mark = mark._replace(digests=(*mark.digests, quick_digest(item)))
        self.unsent = None if len(mark.digests) == _DIGESTS else mark
        # The first goes at once, so that it arrives before its item.
        if self.unsent is None or len(mark.digests) == 1 or not mark.count:
            samples = self._stream.executor.samples()
            self._stream.listener.marked(mark._replace(samples=plain_data.dumps(samples) if samples else b""))

    def carried(self) -> tuple[bool, str | None]:
        """Whether the stages leave anything for the next epoch, and something of it that no mark holds."""
        watches = self._stream.state.look()
        return bool(watches), next(filter(None, map(self._stream.executor.carried_by, watches)), None)

    def mark(self, *, seeks: bool) -> Mark:
        stream = self._stream
        executor, position = stream.executor, None
        executor.slow_because = self.seek_failure
        with executor.threads_paused(executor.output) if seeks else contextlib.nullcontext():
            has_run = stream.count or stream.ended
            remembers, carried = self.carried() if has_run else (False, None)
            if seeks and stream.is_first_pass and (executor.output.seeks or (stream.ended and not carried)):
                try:
                    position = executor.output.save_idle(ENDED) if stream.ended else executor.output.save()
                except Busy:
                    raise
                except (CannotSeek, RecursionError) as problem:
                    executor.slow_because = str(problem)
            moved = executor.drawn() if has_run else {}
            evidence = executor.evidence()
        body = Body(self.start, evidence, executor.shape, position, moved)
        try:
            data = plain_data.dumps(tuple(body))
        except (RecursionError, pickle.PicklingError) as problem:
            data, executor.slow_because = plain_data.dumps(tuple(body._replace(position=None))), str(problem)
        remembers |= stream.state.may_change_late
        remembers |= any(node.declared or node.declares_all for node in executor.all_nodes)
        return Mark(stream.count, data, (), stream.ended, remembers, carried, executor.slow_because)

    def _mark_if_due(self, count: int, started: float) -> None:
        is_early = count in _EARLY_MARKS
        if not is_early and (started <= self._due or self._waits_for_checkpoints(started)):
            return
        with contextlib.suppress(Busy):
            self.unsent = self.mark(seeks=True)
        now = monotonic()
        interval = _INTERVAL_IN_COSTS * (now - (self._waiting_since or started))
        interval = min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self._due = now + max(interval, _LEAST_INTERVAL_IN_COSTS * (now - started))
        self._waiting_since, self._stream.executor.wants_checkpoints = 0.0, False

    def _waits_for_checkpoints(self, now: float) -> bool:
        """With draws before and after a stage like flatmap, its checkpoint has to be of its current item."""
        executor = self._stream.executor
        if not executor.has_drawn or all(node.follows_checkpoint for node in executor.expanding):
            return False
        self._waiting_since, executor.wants_checkpoints = self._waiting_since or now, True
        return now < self._waiting_since + _CHECKPOINT_WAIT

    def _warn_of_unsaved_states(self) -> None:
        executor = self._stream.executor
        for node in executor.all_nodes:
            try:
                if node.declared and node.seeks and not executor.threads_before(executor.output):
                    node.declared.dump()
            except CannotSeek as problem:
                self._stream.listener.warn(
                    f"{problem}. A resume will read the epoch again instead. Return plain data, and only "
                    "what the stage holds itself: the loader positions its inputs."
                )
