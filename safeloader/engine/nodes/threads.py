"""Nodes that read their input ahead: `threadpool_map` and `prefetch`."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from time import monotonic
from typing import Any

from safeloader.engine.buffered import Buffered
from safeloader.engine.hooks import cannot_leave_thread
from safeloader.engine.marks import counted_by, counting_nodes
from safeloader.engine.node import Busy, CannotSeek, Counted, Gap, State
from safeloader.engine.skips import SKIPPED, Skip, tell_readers
from safeloader.storage.retries import retrying_in_pool
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.stages import function_of

_PAUSE_SECONDS = 0.25
# Counting a node costs about a microsecond. It is done once in this many quick items, or after a slow one.
_ITEMS_PER_COUNT, _SECONDS_PER_COUNT = 32, 1e-4
_END = object()
_Entry = tuple[Any, Any, list[tuple[Skip, Exception]], Counted]  # The first two are an item and its origin.


class ReadingAhead(Buffered):
    """A node that reads its input ahead, and yields the items in the same order."""

    given = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.origin_input = self.inputs[0].origin_source
        self.sets_origin = self.origin_input is not None  # type: ignore[misc]
        self._gaps: deque[tuple[int, Gap]] = deque()

    def input_skipped(self, gap: Gap) -> bool:
        """Queue the skip, so that later stages learn of it after the items that came before it."""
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
        return self.origin_input and self.origin_input.origin


class ThreadPoolMap(ReadingAhead):
    """`threadpool_map`."""

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [
            source(range(count)).threadpool_map(str, scheduled_tasks=2, max_workers=1) for count in (1, 5)
        ]

    def state(self) -> State:
        """Count the calls that are still running too, because skips are recorded by the call's number."""
        calls = self.calls + self.taken - self.given if self.is_suspended else self.calls
        return {"calls": calls} if self.executor.skips.are_possible else {}

    def items(self) -> Generator[Any, Any, None]:
        resumption, pipe, executor = self.start(), self.pipe, self.executor
        self.given = self.taken
        if resumption is None:
            self.checkpoint()
        function = retrying_in_pool(function_of(pipe, "fn"), executor.options.retries)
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

    has_thread = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reader: _PrefetchPass | None = None
        # Streams in one process take turns with the global generators, which a thread would not.
        self._may_use_thread = not self.executor.options.shares_process
        # Its thread's counts as of items that it has yielded: the last regular one, and the last of all.
        self._counted: tuple[Counted, Counted] = (), ()

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [source(range(5)).prefetch(2), source([1, KeyError("an item"), 2]).prefetch(2)]

    def counted(self) -> Counted:
        regular, last = self._counted
        return regular if last is regular else regular + last

    def fill(self, *, always: bool = False) -> None:
        """Read as far ahead as its thread would have in time, if that may draw a seed."""
        if self._reader and (always or self.executor.thread_seeds.may_be_drawn(self.stage)):
            self._reader.fill(self.label)

    def queue_skip(self, skip: Skip, error: Exception) -> None:
        assert self._reader is not None
        self._reader.skips.append((skip, error))

    def read_up_to(self, taken: int) -> None:
        """While seeking there is no thread, so that the node can be left as far ahead as it was."""
        while self._reader and self.is_suspended and self.taken < taken and self._reader.read_one():
            pass

    def settle(self) -> None:
        """Leave the stages in its thread at a point that depends only on how many items it has given."""
        if (reader := self._reader) is None or reader.is_settled:
            return
        self.fill()
        reader.is_settled = True
        if self.executor.may_carry(self.executor.graph.before(self.stage)):
            reader.fill(self.label)
            reader.stop()
            reader.wait(None)
            reader.close()

    def _settle_if_dropped(self) -> None:
        """A reader such as `header` may leave a pass while the thread is ahead."""
        if self._reader and self._reader.is_stopped:
            self.settle()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._settle_if_dropped()
        with self._reader.paused(self.label) if self._reader else contextlib.nullcontext():
            yield

    def stop(self, seconds: float | None) -> None:
        if self._reader:
            self._reader.is_settled = True
            self._reader.stop()
            self._reader.wait(seconds)
            self._reader.close()

    def items(self) -> Generator[Any, Any, None]:
        if self._reader:
            self._reader.stop()
        self._settle_if_dropped()
        self.stop(None)
        self._reader, self._counted = None, ((), ())
        resumption = self.start()
        self.given = self.taken
        if resumption is None:
            self.checkpoint()
        reader = self._reader = _PrefetchPass(self, self.inputs[0].open(), self.pipe.buffer_size)
        try:
            if resumption:
                while self.given < resumption.progress[0]:
                    self._take(reader)
                self.read_up_to(resumption.progress[1] if self.executor.reads_ahead else 0)
                yield None
            while (item := self._take(reader)) is not _END:
                yield item
        finally:
            reader.stop()

    def _take(self, reader: _PrefetchPass) -> Any:
        in_thread = self._may_use_thread and self.executor.reads_ahead and not self.executor.is_seeking
        item, self.origin, skips, counted = reader.take(in_thread=in_thread)
        self._pass_gaps_on()
        self.given += 1
        if counted:
            self._counted = self._counted[0] if self.given % reader.stride else counted, counted
        for skip, error in skips:
            self.executor.skips.pass_on(self, skip, error)
        if isinstance(item, StopIteration):
            return _END
        if isinstance(item, Exception):  # As torchdata's, it cannot tell an error from such an item.
            self.blame(item, _END, "")
            raise item
        return item


class _PrefetchPass:
    """One pass of a prefetching thread. The end and an error are entries of its queue too."""

    def __init__(self, node: Prefetch, source: Iterator[Any], size: int) -> None:
        self.skips: list[tuple[Skip, Exception]] = []
        self._node, self._size = node, size
        self._source: Iterator[Any] | None = source
        self._queue: deque[_Entry] = deque()
        self._counting = counting_nodes(node.inputs[0]) if node.seeks else []
        cost = max(len(self._counting), 1)
        self.stride, self._slow_seconds = _ITEMS_PER_COUNT * cost, _SECONDS_PER_COUNT * cost
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._pauses = 0
        self._busy = self.is_stopped = self.is_settled = False

    def read_one(self) -> bool:
        """False if there was nothing left to read."""
        if self._source is None:
            return False
        started = monotonic()
        try:
            item = next(self._source)
        except Exception as error:
            item, self._source = error, None
        except BaseException as error:
            if threading.current_thread() is not self._thread:
                raise
            item, self._source = cannot_leave_thread(error), None
        skips, self.skips = self.skips, []
        node = self._node
        node.taken += 1
        counted: Counted = ()
        if not node.taken % self.stride or monotonic() - started > self._slow_seconds:
            counted = tuple([((node.key, node.taken, key), each) for key, each in counted_by(self._counting)])
        self._queue.append((item, node._origin_of_input(), skips, counted))
        return True

    def fill(self, label: str) -> None:
        with self.paused(label, None):
            while len(self._queue) < self._size and self.read_one():
                pass

    def take(self, in_thread: bool) -> _Entry:
        if not in_thread:
            if not self._queue and not self.read_one():
                raise CannotSeek(f"{self._node.label} has fewer items to read than it had")
            return self._queue.popleft()
        if self._thread is None:
            self._thread = threading.Thread(target=self._read, name="safeloader-prefetch", daemon=True)
            self._thread.start()
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self.is_stopped)
            if self.is_stopped:
                raise RuntimeError("This epoch has been abandoned: the loader began another, or shut down.")
            self._changed.notify_all()
            return self._queue.popleft()

    @contextlib.contextmanager
    def paused(self, label: str, seconds: float | None = _PAUSE_SECONDS) -> Iterator[None]:
        try:
            with self._changed:
                self._pauses += 1
                if not self._changed.wait_for(lambda: not self._busy, seconds):
                    raise Busy(f"the thread of {label} is busy")
            yield
        finally:
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.is_stopped = True
            self._changed.notify_all()

    def wait(self, seconds: float | None) -> None:
        if self._thread and self._thread.ident:
            self._thread.join(seconds)

    def close(self) -> None:
        if not self._busy:
            self._source = None
        self._queue.clear()

    def _read(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(self._may_go_on)
                if self.is_stopped or self._source is None:
                    return
                self._busy = True
            self.read_one()

    def _may_go_on(self) -> bool:
        return self.is_stopped or self._source is None or not (self._pauses or len(self._queue) >= self._size)
