"""Save what stages remember as a count goes up, so that they can be put back to a count that they passed.

Stages that read ahead stop at a varying point. Their state at a chosen count does not vary. The count is the
stream's, or for the stages before a `prefetch`, that of its thread.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Collection
from time import thread_time
from typing import Any, NamedTuple, Protocol

from safeloader.execution.state import rollback
from safeloader.execution.state.declared import declared_by
from safeloader.execution.state.rollback import SavedValue, is_generator_fact
from safeloader.execution.state.snapshots import Fact
from safeloader.execution.state.watch import Watch, is_cache

_MOST_AHEAD = 1 << 18  # Items. States from further back are dropped.
_STEP = 64  # Items between two savepoints of a small state, so that a source that goes on loses few.
_COPIED_PER_ITEM = 64  # A larger state is saved so seldom that it costs no more than copying this many items.
_FREE_LOOKING, _LOOKING_SHARE = 0.01, 0.005  # Seconds, and a share of the epoch, to spend on looking.
_LEAST_LOOKS = 3
Key = tuple[Watch, str]
Place = tuple[int, float]  # The number of a pass, and a count of items in it.
# Reads on to a count, unless it is past it. Gives the count that it is at, and whether it has ended.
ReadUpTo = Callable[[float], tuple[int, bool]]


class Thread(Protocol):
    """A node whose thread runs the stages before it."""

    given: int  # In its current pass.

    def settle(self, place: Place) -> None: ...


class _Savepoint(NamedTuple):
    place: Place
    total: int  # Items in all passes so far.
    values: dict[Key, SavedValue]
    given: dict[Thread, Place]  # How far these stages had read from each thread.


class Savepoints:
    """Of the stages that one thread runs."""

    def __init__(self, watches: list[Watch], *, in_main_process: bool) -> None:
        self.watches = watches
        # Those that these stages read from, if they may remember.
        self.threads: dict[Thread, Savepoints] = {}
        self.in_doubt: list[str] = []  # What may have been put back to another count than was asked for.
        self.unsaved: list[str] = []  # What could not be put back, since too much would have been copied.
        self.passes = 0
        # The stages will not be taken back to this place, nor to an earlier one.
        self.delivered: Callable[[], Place] = lambda: (0, 0)
        self._in_main_process = in_main_process
        self._earlier = 0  # The items of earlier passes.
        self._moved = {(watch, path): fact for watch in watches for path, fact in _likely_to_move(watch)}
        self._always_moves = bool(self._moved)
        self._start: dict[Key, SavedValue] = {}
        self._saved: deque[_Savepoint] = deque()
        self._dropped: Place = (0, 0)  # The last place whose savepoint is gone.
        self._passed_over: deque[Place] = deque()  # Where the state was too large to save.
        self._ends: deque[Place] = deque()  # Of readings after which the count went on.
        self._began, self._looks, self._quickest_look = math.inf, 0, math.inf
        # A value first changed after the one place, and has been saved since the other.
        self._looked_at: Place = (0, 0)
        self._changed_after: dict[Key, Place] = {}
        self._saved_since: dict[Key, Place] = {}
        self._lock = threading.RLock()

    @property
    def may_remember(self) -> bool:
        return bool(self.watches or self.threads)

    def remembers(self) -> bool:
        # A value that has moved may be as it began just now, and not at the stopping point.
        return bool(self.look() or self._moved or any(each.remembers() for each in self.threads.values()))

    def note_start(self) -> None:
        self._start = {
            (watch, path): rollback.save_value(fact)
            for watch in self.watches
            for path, fact in watch.start.items()
            if not rollback.is_large(fact.value)
        }

    def look(self) -> list[Watch]:
        """The watches of the stages that have left something so far."""
        found = []
        with self._lock:
            for watch in self.watches:
                watch.look()
                if paths := watch.carried():
                    found.append(watch)
                for path in paths:
                    fact = watch.latest.get(path) or watch.start.get(path)
                    if fact and not (fact.scripts and self._in_main_process) and not watch.is_passing(path):
                        self._moved[watch, path] = fact
                        self._changed_after.setdefault((watch, path), self._looked_at)
        return found

    def stopping_point(self, wanted: Place, read_up_to: ReadUpTo, taken: float) -> Place:
        """The first place from `wanted` on that has a savepoint in every run. It may read on to there."""
        passes, goal = wanted[0], _next_step(int(wanted[1]))
        while True:
            count, _ = read_up_to(goal if passes == self.passes else 0)
            is_here = (self.passes, count) == (passes, goal)
            if not ((passes, goal) in self._passed_over or (is_here and self._is_too_large(goal))):
                # Another run may not have begun the next reading.
                return min([(passes, goal), *(end for end in self._ends if end > (passes, taken))])
            goal = _next_step(goal + 1)

    def first_needed(self, thread: Thread) -> Place:
        """The least that `thread` may turn out to have given. It is called in that thread."""
        now = self._given().get(thread, (0, 0))
        point = self._first_needed()
        return point.given.get(thread, (0, 0)) if point else now

    def least_count(self, pipe: Any) -> int:
        """The least that the attribute `count` of `pipe` may be taken back to."""
        point = self._first_needed()
        saved = (
            (value for (watch, _), value in point.values.items() if watch.stage.pipe is pipe) if point else ()
        )
        return int(next((each.value for each in saved), pipe.count))

    def next_saving(self, count: int) -> float:
        if not self.may_remember:
            return math.inf
        return _next_step(count + 1) if self._moved or self.threads else _look_at(count + 1)

    def save_at(self, count: int) -> None:
        started = thread_time()
        self._began = min(self._began, started)
        # The first looks after a fork are slow, and say nothing about later ones.
        allowed = _FREE_LOOKING + (started - self._began) * _LOOKING_SHARE
        is_cheap = self._looks < _LEAST_LOOKS or self._looks * self._quickest_look < allowed
        # A first change can come at any item, and from then on the value has to be saved.
        looks = is_cheap and bool(self.watches) and _look_at(count) == count
        with self._lock:
            if looks:
                self.look()
                self._looks, self._looked_at = self._looks + 1, (self.passes, count)
                self._quickest_look = min(self._quickest_look, thread_time() - started)
            if (self._moved or looks or self.threads) and _next_step(count) == count:
                self._save(count, count)

    def end_reading(self, count: int) -> None:
        """The stages have ended, and will be read again while the count goes on."""
        if self.may_remember:
            with self._lock:
                self.look()
                self._ends.append((self.passes, count + 0.5))
                self._save(count, count + 0.5)

    def end_pass(self, count: int) -> None:
        """The count starts again from 0."""
        with self._lock:
            self.look()
            self._save(count, math.inf)
        self.passes, self._earlier = self.passes + 1, self._earlier + count
        self._looked_at = (self.passes, 0)

    def go_to(self, goal: Place, read_up_to: ReadUpTo, taken: float) -> int:
        """Read on or go back, so that the stages are as they are at `goal`. Returns the count reached.

        Every run has read at least to the count `taken`.
        """
        count, ended = read_up_to(goal[1] if goal[0] == self.passes else 0)
        self.look()
        given, doubt_from = self._given(), None
        if (self.passes, count + ended) > goal:
            point = next((each for each in self._saved if each.place >= goal), None)
            self.put_back(self._moved, point.values if point else {})
            if goal <= self._dropped:
                self.unsaved += [watch.name(path) for watch, path in self._moved]
            given, doubt_from = point.given if point else given, goal
            while self._saved and self._saved[-1] is not point and self._saved[-1].place > goal:
                self._saved.pop()
        if (least := (goal[0], max(taken, 1))) < goal and not self._had_moved_by(least):
            doubt_from = least  # A run that was less far ahead saw no change, and has not read on.
        self.in_doubt += [
            watch.name(path)
            for (watch, path), after in self._changed_after.items()
            if doubt_from and after < goal and doubt_from < self._first_saved((watch, path))
            if not is_cache(watch.stage)  # It is filled only as its pass ends.
        ]
        for thread, place in given.items():
            thread.settle(place)
        return count

    def settle_threads(self) -> None:
        """For stages that have not read ahead themselves."""
        for thread, place in self._given().items():
            thread.settle(place)

    def back_to_start(self) -> None:
        for watch in self.watches:
            watch.look()
            self.put_back([(watch, path) for path in watch.differences()], {})
            watch.change = None
        for places in self._saved, self._passed_over, self._ends:
            places.clear()
        self._dropped = (0, 0)

    def put_back(self, keys: Collection[Key], values: dict[Key, SavedValue]) -> None:
        """What `values` lacks goes back to the epoch's start."""
        for key in keys:
            watch, path = key
            if saved := values.get(key) or self._start.get(key):
                self.unsaved += [] if saved.put_back() else [watch.name(path)]
            elif path not in watch.start and path in watch.latest:
                rollback.remove(watch.latest[path])

    def _first_saved(self, key: Key) -> Place:
        return self._saved_since.get(key, (self.passes, math.inf))

    def _had_moved_by(self, place: Place) -> bool:
        if self._always_moves or any(each.remembers() for each in self.threads.values()):
            return True
        return any(self._first_saved(key) <= place for key in self._moved)

    def _given(self) -> dict[Thread, Place]:
        return {thread: (its_own.passes, thread.given) for thread, its_own in self.threads.items()}

    def _first_needed(self) -> _Savepoint | None:
        delivered = self.delivered()
        return next((each for each in tuple(self._saved) if each.place > delivered), None)

    def _save(self, count: int, at: float) -> None:
        place, total, delivered = (self.passes, at), self._earlier + count, self.delivered()
        self._saved_since = dict.fromkeys(self._moved, (self.passes, count)) | self._saved_since
        saved = self._saved
        while saved and (saved[0].place <= delivered or saved[0].total < total - _MOST_AHEAD):
            self._dropped = saved.popleft().place
        for places in self._passed_over, self._ends:
            while places and places[0] <= delivered:
                places.popleft()
        if place <= delivered:
            self._dropped = place
        elif at == count and self._is_too_large(count):
            self._passed_over.append(place)
        else:
            values = {
                key: rollback.save_value(fact, key[0].ignored if key in self._changed_after else None)
                for key, fact in self._moved.items()
            }
            saved.append(_Savepoint(place, total, values, self._given()))

    def _is_too_large(self, count: int) -> bool:
        """It goes by the state at that very count, which every run finds alike."""
        most = _COPIED_PER_ITEM * (count & -count)
        with self._lock:
            return _look_at(count) != count and any(
                rollback.size_of(rollback.current_value(fact)) > most for fact in self._moved.values()
            )


def _look_at(count: int) -> int:
    """The first of a series of counts, from `count` on. Each is at most 7% past the one before."""
    step = 1 << max(count.bit_length() - 5, 0)
    return -(-count // step) * step


def _next_step(count: int) -> int:
    return min(_look_at(count), -(-count // _STEP) * _STEP)


def _likely_to_move(watch: Watch) -> list[tuple[str, Fact]]:
    """What is saved from the first item on: generators, counters, and whatever declares a state."""
    target = declared_by(watch.stage)
    return watch.counters() + [
        (path, fact)
        for path, fact in watch.start.items()
        if not fact.scripts and path not in watch.seeded and not rollback.is_large(fact.value)
        if is_generator_fact(fact) or (target is not None and fact.holder is target)
    ]
