"""Time the stages of each process into files, and read those back.

A table is a mapped file, so it is up to date at any moment and a worker has nothing to send.
"""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import os
import threading
from array import array
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

from safeloader.execution.executor import Executor
from safeloader.execution.node import Node
from safeloader.execution.nodes.prefetch import Prefetch
from safeloader.plan.callables import callables_of, location_of, name_of_callable
from safeloader.plan.model import Stage
from safeloader.profiling.clock import (
    COLUMNS,
    ITEMS,
    NOWHERE,
    POOL_CPU,
    POOL_SECONDS,
    Clocks,
    TimedIterator,
    TimeIsUp,
    measure_overhead,
)
from safeloader.upstream.api import IterDataPipe

CHANNEL_ROWS = ("serialising", "channel", "deserialising")
_SCRIPT_ROW = COLUMNS * (1 + len(CHANNEL_ROWS))  # The loop that reads the loader.
_FIRST_STAGE_ROW = _SCRIPT_ROW + COLUMNS
_TABLE_BYTES = 8 * COLUMNS * 1_000_000  # The file is sparse.
_LOADERS_OWN = ("safeloader.workers.", "safeloader.ranks.", "safeloader.runtime.", "safeloader.execution.")
_set_class = vars(object)["__class__"].__set__


@dataclass(frozen=True)
class StageRow:
    """A stage that a process ran."""

    row: int
    label: str
    location: str | None
    inputs: list[int]  # Their rows.
    is_loaders: bool  # The loader put it in, as it does the one that stands for the workers.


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

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self._folder, self._seconds, self._main_pid)

    def attach(self, executor: Executor, process: str) -> None:
        """Time every stage that `executor` runs."""
        self._prepare()
        stages, described = executor.graph.stages, []
        for stage in stages:
            row = self._rows.setdefault(id(stage.pipe), _FIRST_STAGE_ROW + COLUMNS * len(self._rows))
            inputs = [self._rows[id(each.pipe)] for each in stage.inputs]
            is_loaders = type(stage.pipe).__module__.startswith(_LOADERS_OWN)
            described.append(StageRow(row, label_of(stage), location_of(stage.pipe), inputs, is_loaders))
            if isinstance(stage.pipe, IterDataPipe):
                vars(executor.nodes[stage])["open"] = partial(self._open, _opener(executor, stage), row)
            else:
                executor.on_release(self._time_lookups(stage.pipe, row))
        vars(executor.output)["open"] = partial(self._open_output, executor.output.open)
        self._describe(process, described)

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
        with open(Path(self._folder, f"{self._pid}.table"), "w+b") as file:
            file.truncate(_TABLE_BYTES)
            self._table: Any = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._overhead = measure_overhead()
        self._clocks = Clocks(self._table, self._overhead)
        if self._pid == self._main_pid:
            self._describe("main", [])  # It may run no stage.

    def _describe(self, process: str, stages: list[StageRow]) -> None:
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
        # Time does not run out here, where the exception would pass for a failure of the channel.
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
