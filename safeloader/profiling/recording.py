"""Time the stages of each process, as CPU time or as waiting, and read the results back.

Each process keeps a table in a mapped file, so it is always up to date and a worker has nothing to send.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import mmap
import os
import resource
import threading
from array import array
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from safeloader.engine.executor import Executor
from safeloader.engine.node import Node
from safeloader.engine.nodes.threads import Prefetch
from safeloader.graph.callables import callables_of, location_of, name_of_callable
from safeloader.graph.model import Stage
from safeloader.upstream.api import IterDataPipe

# A table is a flat array of doubles. A row is the offset of its first column.
CPU, WAITING, ITEMS, IN_OTHER_THREAD, POOL_SECONDS, POOL_CPU = range(6)
COLUMNS = 6
NOWHERE = 0  # The row for time that belongs to no stage.

_SHORT_SECONDS = 20e-6  # Too short for a sleep, so it counts as CPU time without asking the kernel.
_COMPUTING_SECONDS = 0.0005  # More CPU time than going to sleep takes.
_CHECK_SECONDS = 0.01
CHANNEL_ROWS = ("serialising", "channel", "deserialising")
_SCRIPT_ROW = COLUMNS * (1 + len(CHANNEL_ROWS))  # The loop that reads the loader.
_FIRST_STAGE_ROW = _SCRIPT_ROW + COLUMNS
_TABLE_BYTES = 8 * COLUMNS * 1_000_000  # The file is sparse.
_LOADERS_OWN = ("safeloader.workers.", "safeloader.ranks.", "safeloader.runtime.", "safeloader.engine.")
_recorders: WeakValueDictionary[str, Recorder] = WeakValueDictionary()  # By their folders.
_set_class = vars(object)["__class__"].__set__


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
        # The other intervals since `_wall_at` were too short for a sleep, so any waiting was in this one.
        off_cpu = min(seconds, now - self._wall_at - (thread_time() - self._cpu_at))
        if off_cpu > _SHORT_SECONDS / 2:
            seconds -= off_cpu
            before, after = self._scheduling, _scheduling()
            self._scheduling = after
            # Waiting for a free core is not the stage's fault. A thread that never slept did only that.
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


def _measure_overhead() -> float:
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


@dataclass(frozen=True)
class StageRow:
    """A stage that a process ran."""

    row: int
    label: str
    location: str | None
    inputs: list[int]  # Their rows.
    is_loaders: bool  # The loader added it, such as the stage that merges the workers' items.


@dataclass(frozen=True)
class Recording:
    """What one process measured."""

    process: str  # "main", "worker" or "dispatcher"
    overhead: float
    stages: list[StageRow]
    table: Any = field(repr=False)


def label_of(stage: Stage) -> str:
    function = next(map(name_of_callable, callables_of(stage.pipe)), None)
    return f"{stage.name}({function})" if function and not stage.spec.opaque else stage.name


def channel_row(name: str) -> int:
    return COLUMNS * (1 + CHANNEL_ROWS.index(name))


class Recorder:
    """The `Probe` of a profiled loader. Each process that it is copied to starts a table of its own."""

    def __init__(self, folder: str, seconds: float, main_pid: int) -> None:
        self._folder, self._seconds, self._main_pid = folder, seconds, main_pid
        self._pid: int | None = None
        _recorders[folder] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _recorder_for, (self._folder, self._seconds, self._main_pid)

    def attach(self, executor: Executor, process: str) -> None:
        """Time every stage that `executor` runs. The streams of one process add to the same rows."""
        self._prepare()
        for stage in executor.graph.stages:
            inputs = [self._rows[id(each.pipe)] for each in stage.inputs]
            is_loaders = type(stage.pipe).__module__.startswith(_LOADERS_OWN)
            row = _FIRST_STAGE_ROW + COLUMNS * len(self._stages)
            new = StageRow(row, label_of(stage), location_of(stage.pipe), inputs, is_loaders)
            row = self._stages.setdefault((process, stage.index, new.label), new).row
            self._rows[id(stage.pipe)] = row
            if isinstance(stage.pipe, IterDataPipe):
                vars(executor.nodes[stage])["open"] = partial(self._open, _opener(executor, stage), row)
            else:
                executor.on_release(self._time_lookups(stage.pipe, row))
        vars(executor.output)["open"] = partial(self._open_output, executor.output.open)
        self._describe("main" if self._pid == self._main_pid else process)

    def read(self, items: Iterator[Any]) -> int:
        """In the main process, read the loader until it ends or the time is up. Returns the count."""
        self._prepare()
        row = channel_row("channel")
        with contextlib.suppress(TimeIsUp):
            self._start_clock(_SCRIPT_ROW)
            for _ in TimedIterator(items, row, self._clocks):
                pass
        self._clocks.clock.deadline = math.inf
        return int(self._table[row + ITEMS])

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, charged to one of `CHANNEL_ROWS`."""
        self._prepare()
        return partial(self._call, function, channel_row(name))

    def timed_in_pool(self, node: Node, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, which the stage calls in a pool of threads."""
        row, table, lock = self._rows[id(node.pipe)], self._table, threading.Lock()
        threads = min(node.pipe.max_workers or min(32, (os.cpu_count() or 1) + 4), node.pipe.scheduled_tasks)

        def call(item: Any) -> Any:
            cpu, started = thread_time(), perf_counter()
            try:
                return function(item)
            finally:
                seconds, cpu = perf_counter() - started, thread_time() - cpu
                with lock:
                    table[row + POOL_SECONDS] += seconds / threads
                    table[row + POOL_CPU] += cpu

        return call

    def _prepare(self) -> None:
        if self._pid == os.getpid():
            return
        self._pid = os.getpid()
        self._rows: dict[int, int] = {}  # By the id of the pipe.
        self._stages: dict[tuple[str, int, str], StageRow] = {}
        with open(Path(self._folder, f"{self._pid}.table"), "w+b") as file:
            file.truncate(_TABLE_BYTES)
            self._table: Any = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._overhead = _measure_overhead()
        self._clocks = Clocks(self._table, self._overhead)
        if self._pid == self._main_pid:
            self._describe("main")  # It may run no stage.

    def _describe(self, process: str) -> None:
        stages = self._stages.values()
        contents = {"process": process, "overhead": self._overhead, "stages": list(map(asdict, stages))}
        path = Path(self._folder, f"{self._pid}.new")
        path.write_text(json.dumps(contents))
        path.replace(path.with_suffix(".json"))

    def _start_clock(self, row: int) -> None:
        """`row` gets this thread's time outside any other row."""
        clock = self._clocks.clock
        if clock.row == NOWHERE:
            clock.switch(row)
            clock.deadline = perf_counter() + self._seconds

    def _open_output(self, open_items: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self._start_clock(channel_row("channel"))
        return open_items()

    def _open(self, open_items: Callable[[], Iterator[Any]], row: int) -> Iterator[Any]:
        clock = self._clocks.clock
        outer = clock.switch(row)  # An `__iter__` that is no generator does its work now.
        try:
            return TimedIterator(open_items(), row, self._clocks)
        finally:
            clock.switch(outer)

    def _call(self, function: Callable[..., Any], row: int, /, *arguments: Any) -> Any:
        clock = self._clocks.clock
        # TimeIsUp must not be raised in here, where it would look like a failure of the channel.
        deadline, clock.deadline = clock.deadline, math.inf
        outer = clock.switch(row)
        try:
            return function(*arguments)
        finally:
            self._table[row + ITEMS] += 1
            clock.switch(outer)
            clock.deadline = deadline

    def _time_lookups(self, pipe: Any, row: int) -> Callable[[], object]:
        """Give a map-style pipe a subclass that times `pipe[index]`. Returns what undoes that."""
        cls = type(pipe)
        names = {
            "__module__": cls.__module__,
            "__slots__": (),
            "__class__": property(lambda _: cls),
            "__getitem__": lambda pipe, index: self._call(cls.__getitem__, row, pipe, index),
        }
        metaclass: Any = type(cls)
        _set_class(pipe, metaclass(cls.__name__, (cls,), names))
        return partial(_set_class, pipe, cls)


def _recorder_for(folder: str, seconds: float, main_pid: int) -> Recorder:
    """Each stream gets a copy of the options, and all those of a process must share one table."""
    return _recorders.get(folder) or Recorder(folder, seconds, main_pid)


def _opener(executor: Executor, stage: Stage) -> Callable[[], Iterator[Any]]:
    node = executor.nodes[stage]
    if isinstance(node, Prefetch):
        # With its thread, the stages on both sides would each be charged for the other's hold on the GIL.
        return lambda: node.inputs[0].open()
    return node.open


def read_recordings(folder: str) -> list[Recording]:
    recordings = []
    for path in sorted(Path(folder).glob("*.json")):
        contents = json.loads(path.read_text())
        stages = [StageRow(**each) for each in contents["stages"]]
        with open(path.with_suffix(".table"), "rb") as file:
            table = array(
                "d", file.read(8 * (max((each.row for each in stages), default=_SCRIPT_ROW) + COLUMNS))
            )
        recordings.append(Recording(contents["process"], contents["overhead"], stages, table))
    return recordings
