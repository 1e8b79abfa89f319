"""Charge each moment of a thread to one row of a table, as CPU time or as waiting."""

from __future__ import annotations

import itertools
import math
import resource
import threading
from array import array
from collections.abc import Iterator
from time import perf_counter, thread_time
from typing import Any, NamedTuple

# A table is a flat array of doubles. A row is the offset of its first column.
CPU, WAITING, ITEMS, IN_OTHER_THREAD, POOL_SECONDS, POOL_CPU = range(6)
COLUMNS = 6
NOWHERE = 0  # The row for time that belongs to no stage.

_SHORT_SECONDS = 20e-6  # Too short for a sleep, so it counts as CPU time without asking the kernel.
_COMPUTING_SECONDS = 0.0005  # More CPU time than going to sleep takes.
_CHECK_SECONDS = 0.01


class TimeIsUp(BaseException):
    """Ends a profiled run from inside the pipeline, which may take far longer than that to give an item."""


class Clock:
    """One thread's clock. Reading it costs `overhead` seconds, which are not charged."""

    __slots__ = (
        "_cpu_at",
        "_next_check",
        "_scheduling",
        "_since",
        "_wall_at",
        "deadline",
        "overhead",
        "row",
        "table",
    )

    def __init__(self, table: Any, overhead: float) -> None:
        self.table, self.overhead = table, overhead
        self.row = NOWHERE
        self.deadline = math.inf
        self._scheduling = _scheduling()
        self._since = self._wall_at = self._cpu_at = self._next_check = 0.0
        self._restart()

    def switch(self, row: int) -> int:
        """Charge the time since the last switch, go on in `row`, and return the row that was left."""
        now, left = perf_counter(), self.row
        self.row = row
        if now - self._since < _SHORT_SECONDS and now < self._next_check:
            self.table[left] += now - self._since - self.overhead
            self._since = now
        else:
            self._charge_exactly(left, now)
        return left

    def _charge_exactly(self, row: int, now: float) -> None:
        seconds = now - self._since
        # Only this interval since `_wall_at` was long, so any time off the CPU was in it.
        off_cpu = min(seconds, now - self._wall_at - (thread_time() - self._cpu_at))
        if off_cpu > _SHORT_SECONDS / 2:
            seconds -= off_cpu
            before, after = self._scheduling, _scheduling()
            self._scheduling = after
            # Time in the queue for a core is no stage's doing, and a thread that never slept had no other.
            if after.sleeps != before.sleeps or after.sleeps is None:
                off_cpu -= after.queued - before.queued
                if seconds > _COMPUTING_SECONDS:
                    # The flushing thread may have asked for the GIL, which stops this one until it has run.
                    off_cpu -= after.flusher_queued - before.flusher_queued
                self.table[row + WAITING] += max(off_cpu, 0.0)
        self.table[row] += seconds - self.overhead
        self._restart()
        if now > self.deadline:
            self.deadline = math.inf
            raise TimeIsUp

    def _restart(self) -> None:
        self._cpu_at = thread_time()
        self._since = self._wall_at = perf_counter()
        self._next_check = self._since + _CHECK_SECONDS


class _Scheduling(NamedTuple):
    sleeps: int | None = None  # How often this thread has given up its core. Only Linux tells.
    queued: float = 0.0  # The seconds that it was ready to run, but had no core.
    flusher_queued: float = 0.0  # The same of a worker's flushing thread.


def _scheduling() -> _Scheduling:
    if not hasattr(resource, "RUSAGE_THREAD"):
        return _Scheduling()
    flushers = (each.native_id for each in threading.enumerate() if each.name == "safeloader-flush")
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return _Scheduling(sleeps, _queued(threading.get_native_id()), sum(map(_queued, flushers)))


def _queued(thread: int | None) -> float:
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except (FileNotFoundError, PermissionError):
        return 0.0


class Clocks(threading.local):
    """Gives each thread a clock of its own, over one table."""

    def __init__(self, table: Any, overhead: float) -> None:
        self.clock = Clock(table, overhead)


class TimedIterator:
    """Charges a row with the time inside `next()`, less what other timed code takes in there."""

    __slots__ = ("_clocks", "_items", "_row")

    def __init__(self, items: Iterator[Any], row: int, clocks: Clocks) -> None:
        self._items, self._row, self._clocks = items, row, clocks

    def __iter__(self) -> TimedIterator:
        return self

    def __next__(self) -> Any:
        clock, row = self._clocks.clock, self._row
        outer = clock.switch(row)
        if outer == NOWHERE:
            clock.table[row + IN_OTHER_THREAD] = 1
        try:
            item = next(self._items)
            clock.table[row + ITEMS] += 1
            return item
        finally:
            clock.switch(outer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)


def measure_overhead() -> float:
    """The seconds that a timed iterator adds to each interval, from a chain of them that does nothing."""
    count, depth, trials = 100, 4, []
    for _ in range(9):
        table = array("d", bytes(8 * COLUMNS * (depth + 2)))
        clocks = Clocks(table, 0.0)
        items: Iterator[None] = itertools.repeat(None, count)
        clocks.clock.switch(COLUMNS)
        for index in range(2, depth + 2):
            items = TimedIterator((item for item in items), index * COLUMNS, clocks)
        for _ in items:
            pass
        trials.append(sum(table[COLUMNS::COLUMNS]) / (2 * count * depth))
    return sorted(trials)[len(trials) // 2]
