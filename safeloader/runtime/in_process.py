"""Give effect to the prefetch count and reset function that upstream ignores without workers."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from safeloader.execution.hooks import OwnIteration, call_hook
from safeloader.upstream.api import DataPipe, IterDataPipe, WorkerInfo
from safeloader.upstream.threads import with_callers_settings

_ITEM, _END, _ERROR = range(3)
_STOP_SECONDS = 3


class InProcessEnd(OwnIteration, IterDataPipe[Any]):
    """The last stage of a pipeline that runs in the main process."""

    def __init__(self, datapipe: DataPipe, prefetch: int, hook_name: str, reset_fn: Any) -> None:
        self.datapipe = datapipe
        self.prefetch = prefetch
        self._hook_name = hook_name
        self._reset_fn = reset_fn
        self.epoch_pipe: Callable[[], Any] = lambda: datapipe
        self._reader: _Reader | None = None

    def begin_epoch(self, seeds: Any) -> None:
        pipe = call_hook(self._hook_name, self._reset_fn, self.datapipe, WorkerInfo(1, 0), seeds)
        self.epoch_pipe = lambda: pipe  # Not an attribute, where it would count as a second input.

    def items(self) -> Iterator[Any]:
        self.stop(None)
        items: Iterator[Any] = iter(self.epoch_pipe())
        if not self.prefetch:
            return items
        self._reader = _Reader(items, self.prefetch)
        return self._reader.items()

    def fill(self) -> None:
        """End the reading as far ahead as the thread would have got in time."""
        if self._reader:
            self._reader.fill()

    def stop(self, seconds: float | None = _STOP_SECONDS) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.stop(seconds)


class _Reader:
    """Unlike upstream's `prefetch`, it sleeps when idle, and delivers an item that is an exception."""

    def __init__(self, source: Iterator[Any], count: int) -> None:
        self._queue: queue.Queue[tuple[int, Any]] = queue.Queue(count)
        self._given = 0
        self._last: float = math.inf  # The thread ends once it has read this many items.
        self._read_source = partial(self._read, source)
        self._thread: threading.Thread | None = None

    def items(self) -> Iterator[Any]:
        self._start()
        while True:
            kind, value = self._queue.get()
            if kind == _END:
                return
            if kind == _ERROR:
                raise value
            self._given += 1
            yield value

    def fill(self) -> None:
        if self._thread is None:
            self._start()
        self.stop(None, last=self._given + self._queue.maxsize + 1)

    def stop(self, seconds: float | None, last: int = 0) -> None:
        self._last = last
        with contextlib.suppress(queue.Empty):
            self._queue.get_nowait()  # Makes room for the one `put` that may be waiting.
        if self._thread and self._thread.is_alive():
            self._thread.join(seconds)

    def _start(self) -> None:
        read = with_callers_settings(self._read_source)
        self._thread = threading.Thread(target=read, name="safeloader-prefetch", daemon=True)
        self._thread.start()

    def _read(self, source: Iterator[Any]) -> None:
        end: tuple[int, Any] = (_END, None)
        try:
            for count, item in enumerate(source, 1):
                if count >= self._last:
                    return
                self._queue.put((_ITEM, item))
                if count >= self._last:
                    return
        except BaseException as error:
            end = (_ERROR, error)
        if self._last == math.inf:
            self._queue.put(end)
