"""Nodes that work in threads."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

from safeloader.execution.buffered import Buffered
from safeloader.execution.node import Busy, CannotSeek
from safeloader.execution.prefetchers import cannot_leave_thread
from safeloader.execution.skips import SKIPPED, Gap, Skip, tell_readers
from safeloader.storage.retries import retrying
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.iteration import function_of

_PAUSE_SECONDS = 0.25
_END = object()


class ReadingAhead(Buffered):
    """It holds the last items that it read, and yields them in order."""

    given = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source = self.inputs[0].origin_source
        self.sets_origin = self._source is not None  # type: ignore[misc]
        self._gaps: deque[tuple[int, Gap]] = deque()

    def input_skipped(self, gap: Gap) -> bool:
        """Later stages hear of it in its place among the items."""
        self._gaps.append((self.taken, gap))
        return True

    def _pass_gaps_on(self) -> None:
        while self._gaps and self._gaps[0][0] <= self.given:
            tell_readers(self, self._gaps.popleft()[1])

    def oldest(self) -> int:
        return self.given

    def progress(self) -> Any:
        return self.given, self.taken

    def _origin_of_input(self) -> Any:
        return self._source and self._source.origin


class ThreadPoolMap(ReadingAhead):
    """`threadpool_map`."""

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [
            source(range(count)).threadpool_map(str, scheduled_tasks=2, max_workers=1) for count in (1, 5)
        ]

    def all_kept(self) -> Any:
        """A call's number is that of its item, so a checkpoint counts the calls that are under way."""
        calls = self.calls + self.taken - self.given if self.is_suspended else self.calls
        return (None, None, None, calls) if self.executor.skips.are_possible else None

    def items(self) -> Generator[Any, Any, None]:
        resumption, pipe, executor = self.start(), self.pipe, self.executor
        self.given = self.taken
        if resumption is None:
            self.checkpoint()
        function = retrying(function_of(pipe, "fn"), executor.options.retries, rewind=False)
        if probe := executor.options.probe:
            function = probe.timed_in_pool(self, function)
        tasks: deque[tuple[Any, Any, Future[Any]]] = deque()

        def collect(item: Any) -> Any:
            return task.result()

        result_of = executor.skips.calling(self, collect) if executor.skips.are_possible else collect
        with ThreadPoolExecutor(max_workers=pipe.max_workers, **pipe.threadpool_kwargs) as pool:
            source = self.inputs[0].open()

            def submit(count: int) -> None:
                for self.taken, item in enumerate(islice(source, count), self.taken + 1):
                    tasks.append((item, self._origin_of_input(), pool.submit(function, item)))

            if resumption:
                self.given, taken = resumption.progress
                self.calls += sum(1 for _ in islice(source, self.given - self.taken))
                self.taken = self.given
                submit(taken - self.given)
                yield None
            else:
                submit(pipe.scheduled_tasks)
            while tasks:
                submit(1)
                self._pass_gaps_on()
                item, self.origin, task = tasks.popleft()
                self.given += 1
                try:
                    result = result_of(item)
                except Exception as error:
                    self.blame(error, item)
                    raise
                if result is not SKIPPED:
                    yield result
            self._pass_gaps_on()


class Prefetch(ReadingAhead):
    """`prefetch`. Its thread sleeps when idle, and stands still between two items while a mark is made."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reader: _Reader | None = None

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [source(range(5)).prefetch(2), source([1, KeyError("an item"), 2]).prefetch(2)]

    def queue_skip(self, skip: Skip, error: Exception) -> None:
        assert self._reader is not None
        self._reader.skips.append((skip, error))

    def read_up_to(self, taken: int) -> None:
        """While seeking there is no thread, so that the node can be left as far ahead as it was."""
        while self._reader and self.is_suspended and self.taken < taken and self._reader.read_one():
            pass

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._reader.paused(self.label) if self._reader else contextlib.nullcontext():
            yield

    def stop(self, seconds: float | None) -> None:
        if self._reader:
            self._reader.stop()
            self._reader.join(seconds)

    def items(self) -> Generator[Any, Any, None]:
        self.stop(None)
        self._reader = None
        resumption = self.start()
        self.given = self.taken
        if resumption is None:
            self.checkpoint()
        reader = self._reader = _Reader(self, self.inputs[0].open(), self.pipe.buffer_size)
        try:
            if resumption:
                while self.given < resumption.progress[0]:
                    self._take(reader)
                self.read_up_to(resumption.progress[1])
                yield None
            while (item := self._take(reader)) is not _END:
                yield item
        finally:
            reader.stop()

    def _take(self, reader: _Reader) -> Any:
        item, self.origin, skips = reader.take(in_thread=not self.executor.is_seeking)
        self._pass_gaps_on()
        self.given += 1
        for skip, error in skips:
            self.executor.skips.pass_on(self, skip, error)
        if isinstance(item, StopIteration):
            return _END
        if isinstance(item, Exception):  # As torchdata's, it cannot tell an error from such an item.
            self.blame(item, _END, "")
            raise item
        return item


class _Reader:
    """One pass of a prefetching thread. The end and an error are entries of its queue too."""

    def __init__(self, node: Prefetch, source: Iterator[Any], size: int) -> None:
        self.skips: list[tuple[Skip, Exception]] = []
        self._node, self._size = node, size
        self._source: Iterator[Any] | None = source
        self._queue: deque[tuple[Any, Any, Any]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._pauses = 0
        self._busy = self._stopped = False

    def read_one(self) -> bool:
        """False if there was nothing left to read."""
        if self._source is None:
            return False
        try:
            item = next(self._source)
        except Exception as error:
            item, self._source = error, None
        except BaseException as error:
            if threading.current_thread() is not self._thread:
                raise
            item, self._source = cannot_leave_thread(error), None
        skips, self.skips = self.skips, []
        self._node.taken += 1
        self._queue.append((item, self._node._origin_of_input(), skips))
        return True

    def take(self, in_thread: bool) -> tuple[Any, Any, Any]:
        if not in_thread:
            if not self._queue and not self.read_one():
                raise CannotSeek(f"{self._node.label} has fewer items to read than it had")
            return self._queue.popleft()
        if self._thread is None:
            self._thread = threading.Thread(target=self._read, name="safeloader-prefetch", daemon=True)
            self._thread.start()
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped)
            if self._stopped:
                raise RuntimeError("This epoch has been abandoned: the loader began another, or shut down.")
            self._changed.notify_all()
            return self._queue.popleft()

    @contextlib.contextmanager
    def paused(self, label: str) -> Iterator[None]:
        try:
            with self._changed:
                self._pauses += 1
                if not self._changed.wait_for(lambda: not self._busy, _PAUSE_SECONDS):
                    raise Busy(f"the thread of {label} is busy")
            yield
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def join(self, seconds: float | None) -> None:
        if self._thread and self._thread.ident:
            self._thread.join(seconds)
        if not self._busy:
            self._source = None
        self._queue.clear()

    def _read(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(self._may_go_on)
                if self._stopped or self._source is None:
                    return
                self._busy = True
            self.read_one()

    def _may_go_on(self) -> bool:
        return self._stopped or self._source is None or not (self._pauses or len(self._queue) >= self._size)
