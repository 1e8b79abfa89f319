"""The node that reads its input ahead, in a thread."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Generator, Iterator
from time import monotonic
from typing import Any

from safeloader.execution.node import Busy, CannotSeek
from safeloader.execution.nodes.threads import ReadingAhead
from safeloader.execution.prefetchers import cannot_leave_thread
from safeloader.execution.resuming.counters import Counted, counted_by, counting_nodes
from safeloader.execution.skips import Skip
from safeloader.execution.state.savepoints import Place, Savepoints
from safeloader.upstream.api import iter_pipes

_PAUSE_SECONDS = 0.25
# Counting a node costs about a microsecond. It is done once in this many quick items, or after a slow one.
_ITEMS_PER_COUNT, _SECONDS_PER_COUNT = 32, 1e-4
_END = object()
_Entry = tuple[Any, Any, list[tuple[Skip, Exception]], Counted]  # The first two are an item and its origin.


class Prefetch(ReadingAhead):
    """`prefetch`. Its thread sleeps when idle, and stands still between two items while a mark is made."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.savepoints: Savepoints | None = None  # If the stages in its thread may remember something.
        self._reader: _Reader | None = None
        # Its thread's counts as of items that it has yielded: the last regular one, and the last of all.
        self._counted: tuple[Counted, Counted] = (), ()

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [source(range(5)).prefetch(2), source([1, KeyError("an item"), 2]).prefetch(2)]

    def counted(self) -> Counted:
        regular, last = self._counted
        return regular if last is regular else regular + last

    def fill(self) -> None:
        """Read as far ahead as its thread would have in time, if that may draw a seed."""
        if self._reader and self.executor.thread_seeds.may_be_drawn(self.stage):
            self._reader.fill(self.label)

    def queue_skip(self, skip: Skip, error: Exception) -> None:
        assert self._reader is not None
        self._reader.skips.append((skip, error))

    def read_up_to(self, taken: int) -> None:
        """While seeking there is no thread, so that the node can be left as far ahead as it was."""
        while self._reader and self.is_suspended and self.taken < taken and self._reader.read_one():
            pass

    def settle(self, place: Place) -> None:
        """Leave its thread's stages at a point that depends only on `place`, up to which it was read."""
        reader, savepoints = self._reader, self.savepoints
        if reader is None or savepoints is None:
            return

        def read_up_to(count: float) -> tuple[int, bool]:
            reader.stop()
            reader.wait(None)
            while self.taken < count and reader.read_one():
                pass
            return self.taken, False  # Its end counts as an item.

        self.fill()
        reader.is_settled = True
        if savepoints.remembers():
            goal = savepoints.stopping_point((place[0], place[1] + 1), read_up_to, place[1])
            savepoints.go_to(goal, read_up_to, place[1])
            reader.close()

    def _settle_if_dropped(self) -> None:
        """A reader such as `header` may leave a pass while the thread is ahead."""
        reader = self._reader
        if reader and reader.is_stopped and not reader.is_settled:
            self.fill()
            if self.savepoints:
                self.settle((self.savepoints.passes, self.given))
            reader.is_settled = True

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
        if self.savepoints:
            self.savepoints.end_pass(self.taken)
        self._reader, self._counted = None, ((), ())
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
        item, self.origin, skips, counted = reader.take(in_thread=not self.executor.is_seeking)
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


class _Reader:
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
        self._pauses, self._next_saving = 0, 0.0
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
        if node.savepoints and node.taken >= self._next_saving:
            node.savepoints.save_at(node.taken)
            self._next_saving = node.savepoints.next_saving(node.taken)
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
