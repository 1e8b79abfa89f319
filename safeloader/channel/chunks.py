"""The two ends of the channel: items into chunks, within a window of those not yet taken, and back."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from safeloader.channel.codec import Encoder, unsendable
from safeloader.channel.connection import Connection, Line, connection_of
from safeloader.channel.failures import Failure, plainly
from safeloader.channel.messages import Chunk, End, Taken, Want
from safeloader.errors import WorkerError, raise_if_interruption
from safeloader.options import Probe

CHUNK_ITEMS = 256
CHUNK_BYTES = 512 * 1024
CHUNK_SECONDS = 0.005
_LONGEST_TURN = 5  # Times `CHUNK_SECONDS`.
WINDOW_BYTES = 64 * 1024 * 1024
SOCKET_BYTES = 32 * 1024  # Larger chunks go through shared memory.


class Window(NamedTuple):
    """How many chunks a sender may be ahead of its receiver, and how many items a chunk may have."""

    chunks: int
    chunk_items: int = CHUNK_ITEMS
    grows: bool = False  # While the receiver waits long for other senders.


class Unsendable(Exception):
    """An item cannot be pickled."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Sender:
    """Pickles items and sends them in chunks. One thread puts; another may flush at any time."""

    def __init__(self, end: Connection | Line, window: Window, where: str, probe: Probe | None) -> None:
        self.connection = connection_of(end)
        self.chunks_sent = 0  # In this pass.
        self.open = False
        self.delivered = 0  # In this pass, as far as the receiver has said.
        self.before_chunk: Callable[[], object] = lambda: None
        self._window = window
        self._where = where
        self._chunk_items = window.chunk_items
        self._encoder = Encoder()
        self._encode = probe.timed("serialising", self._encoder.encode) if probe else self._encoder.encode
        self._end, self._segments = end, self.connection.segments_out
        # Shared with the connection's other senders, so that a chunk follows its segment's descriptor.
        self._lock = self.connection.sending
        self._number = -1
        self._pending: list[bytes] = []
        self._pending_bytes = 0
        self._due = 0.0
        self.in_flight: deque[int] = deque()  # The size of each chunk.
        self._bytes_in_flight = 0

    def begin(self, number: int) -> None:
        with self._lock:
            self.open, self.delivered, self.chunks_sent = True, 0, 0
            self._number = number
            self._pending.clear()
            self.in_flight.clear()
            self._pending_bytes = self._bytes_in_flight = 0
            self._due = 0.0

    @property
    def has_room(self) -> bool:
        return self.open and not self.connection.unsent and self._within_window()

    def put(self, items: Iterable[Any]) -> bool:
        """Take items until a chunk goes out, or else return False.

        Each is serialised before the next is asked for, since its source may reuse it.
        """
        encode, buffers, pending, most = self._encode, self._encoder.buffers, self._pending, self._chunk_items
        for item in items:
            try:
                data = encode(item)
            except Exception as error:
                raise Unsendable(plainly(unsendable(item, self._where, error))) from None
            if buffers:
                with self._lock:
                    pending.append(data)
                    self._send(buffers)
                buffers.clear()
                break
            pending.append(data)
            size = self._pending_bytes = self._pending_bytes + len(data)
            if len(pending) >= most or size >= CHUNK_BYTES or monotonic() >= self._due:
                self.flush()
                break
        else:
            return False
        self._due = monotonic() + CHUNK_SECONDS
        return True

    def restart_clock(self) -> None:
        """Begin a turn among several streams. Turns grow longer, since changing streams takes time."""
        if self.chunks_sent:
            self._due = monotonic() + CHUNK_SECONDS * min(self.chunks_sent, _LONGEST_TURN)

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                self._send([])

    def flush_stranded(self) -> bool:
        """Send finished items that wait behind a slow one. False if none can before the next chunk goes."""
        overdue = monotonic() > self._due
        if overdue:
            self.flush()
        self.connection.push()
        return not overdue or bool(self.connection.unsent)

    def end(self, failure: Failure | None = None) -> None:
        self.flush()
        self._end.send(End(self._number, failure))

    def taken(self, message: Taken) -> None:
        with self._lock:
            self._segments.release(message.released_segments)
            if message.window > self._window.chunks:
                self._window = self._window._replace(chunks=message.window)
            if message.number == self._number:
                self.delivered = max(self.delivered, message.delivered)
                for _ in range(message.chunks):
                    self._bytes_in_flight -= self.in_flight.popleft()

    def _within_window(self) -> bool:
        chunks = len(self.in_flight)
        return chunks < self._window.chunks and (chunks < 2 or self._bytes_in_flight < WINDOW_BYTES)

    def _send(self, buffers: list[memoryview]) -> None:
        items = self._pending[:]
        del self._pending[: len(items)]  # Not `clear`: the producer may have appended since.
        self._pending_bytes = 0
        self.before_chunk()
        parts = [*items, *buffers]
        sizes = list(map(len, parts))
        size = sum(sizes)
        # The dispatcher overfills a slow worker's window, and must not take a descriptor for each chunk.
        shared = size > SOCKET_BYTES and len(self.in_flight) <= self._window.chunks
        written = self._segments.write(parts, sizes, self.connection.send_file) if shared else None
        self.in_flight.append(size)
        self.chunks_sent += 1
        self._bytes_in_flight += size
        retired = self._segments.take_retired()
        if written:
            chunk = Chunk(self._number, len(items), sizes, written.segment, written.new_size, retired)
            self._end.send(chunk)
        else:
            self._end.send(
                Chunk(self._number, len(items), [*items, *map(bytearray, buffers)], None, 0, retired)
            )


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
