"""The receiving end of the channel: chunks back into items."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from safeloader.channel.connection import Connection, Line, connection_of
from safeloader.channel.failures import plainly
from safeloader.channel.messages import Chunk, End, Taken, Want
from safeloader.channel.sender import SOCKET_BYTES, Window
from safeloader.errors import WorkerError
from safeloader.interruptions import raise_if_interruption
from safeloader.options import Probe

_WIDEST = 1024  # Chunks. The sender also stops at a number of bytes.


class Receiver:
    """Queues one sender's chunks, unpickles them, and tells the sender what has been taken."""

    def __init__(self, end: Connection | Line, window: Window, where: str, probe: Probe | None) -> None:
        self._probe, self._window = probe, window
        self.arrived: deque[Chunk | End] = deque()
        self._end, self._connection = end, connection_of(end)
        self._where = where
        self._segments = self._connection.segments_in
        self.number = -1
        self._unreported = self._accepted = 0
        self._wanted_after = -1
        self._report_every = max(1, min(window.chunks // 4, 8))

    def begin(self, number: int) -> None:
        self.number = number
        self._unreported, self._accepted, self._wanted_after = 0, 0, -1
        while self.arrived:
            self._discard(self.arrived.popleft())
        if released := self._segments.take_released():
            self._end.send(Taken(number, 0, released))

    def accept(self, message: Chunk | End) -> None:
        if isinstance(message, Chunk):
            self._segments.retire(message.retired_segments)
            if message.segment is not None and message.new_segment_size:
                mapping = self._connection.mappings.popleft()
                if mapping is None:
                    raise WorkerError(
                        f"Cannot receive shared memory from {self._where}: this process has too many open "
                        "files. Close some, or raise the limit with `ulimit -n`."
                    )
                self._segments.attach(message.segment, mapping)
        if message.number == self.number:
            self.arrived.append(message)
            self._accepted += 1
        else:
            self._discard(message)

    def want(self) -> None:
        """Ask once for the next chunk."""
        if self._wanted_after != self._accepted:
            self._wanted_after = self._accepted
            self._end.send(Want(self.number, self._accepted))

    def widen(self) -> None:
        """Let a sender that has filled its window go on, since another's slow item holds up all of them."""
        window = self._window
        if window.grows and window.chunks <= len(self.arrived) + self._unreported and window.chunks < _WIDEST:
            self._window = window._replace(chunks=min(2 * window.chunks, _WIDEST))
            self._end.send(Taken(self.number, 0, [], window=self._window.chunks))

    def open(self, chunk: Chunk, delivered: Callable[[], int]) -> list[Any]:
        """Its items. If one cannot be unpickled: those before it, with the failure next in line."""
        return (self._probe.timed("deserialising", self._open) if self._probe else self._open)(
            chunk, delivered
        )

    def close(self) -> None:
        self.arrived.clear()

    def _open(self, chunk: Chunk, delivered: Callable[[], int]) -> list[Any]:
        parts: list[Any] = chunk.parts
        if chunk.segment is not None:
            parts = self._segments.lend(chunk.segment, parts)
        pickles, buffers = parts[: chunk.items], parts[chunk.items :]
        large = chunk.segment is not None or sum(map(len, parts)) > SOCKET_BYTES
        if chunk.segment is not None and self._segments.has_lent_enough:
            buffers = list(map(bytearray, buffers))
        items: list[Any] = []
        try:
            items.extend(map(pickle.loads, pickles[:-1]))
            items.append(pickle.loads(pickles[-1], buffers=buffers))
        except Exception as error:
            failed = pickles[min(len(items), chunk.items - 1)]
            raise_if_interruption(error, partial(pickle.loads, failed, buffers=buffers))
            problem = f"An item from {self._where} cannot be unpickled: {type(error).__name__}: {error}"
            self.arrived.appendleft(End(self.number, plainly(WorkerError(problem))))
        del parts, pickles, buffers  # So that the segment, if no item uses it, is released in this report.
        self._unreported += 1
        if large or self._unreported >= self._report_every:
            self._end.send(Taken(self.number, self._unreported, self._segments.take_released(), delivered()))
            self._unreported = 0
        return items

    def _discard(self, message: Chunk | End) -> None:
        if isinstance(message, Chunk) and message.segment is not None:
            self._segments.lend(message.segment, [])
