"""Messages over a socket that never blocks, so that a peer that dies in mid-write cannot hang us."""

from __future__ import annotations

import errno
import os
import pickle
import select
import socket
import struct
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import IO, Any

from safeloader.channel.segments import Mapping, SegmentReader, SegmentWriter

MEMORY_BYTES = 16 * 1024 * 1024
_MEMORY_MESSAGES = 4  # However large they are.
_FILE_READ_BYTES = 1024 * 1024


class Outbox:
    """The bytes that a socket has not taken yet. A long queue of them waits on disk.

    Only the dispatcher fills one, if a worker takes fewer items than the others.
    """

    def __init__(self) -> None:
        self.size = 0
        self._memory: deque[memoryview] = deque()
        # One is read while the other is written, so that a queue of steady length takes steady space.
        self._files: deque[IO[bytes]] = deque()

    def __bool__(self) -> bool:
        return self.size > 0

    def append(self, data: bytes) -> None:
        if self._files or (self.size > MEMORY_BYTES and len(self._memory) >= _MEMORY_MESSAGES):
            self._write(data)
        else:
            self._memory.append(memoryview(data))
        self.size += len(data)

    def first(self) -> memoryview:
        while not self._memory:
            if data := self._files[0].read(_FILE_READ_BYTES):
                self._memory.append(memoryview(data))
            else:
                self._files.popleft().close()
        return self._memory[0]

    def drop(self, count: int) -> None:
        """Remove this many bytes of `first()`."""
        self.size -= count
        if count < len(self._memory[0]):
            self._memory[0] = self._memory[0][count:]
        else:
            self._memory.popleft()
        if self._files and not self.size:
            self.clear()

    def clear(self) -> None:
        self.size = 0
        self._memory.clear()
        while self._files:
            self._files.pop().close()

    def _write(self, data: bytes) -> None:
        try:
            if not self._files or self._files[-1].tell():
                self._files.append(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            descriptor, rest = self._files[-1].fileno(), memoryview(data)
            while rest:
                rest = rest[os.pwrite(descriptor, rest, os.fstat(descriptor).st_size) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{self.size >> 20} MB of items wait for a worker that takes fewer than the others, and no "
                f"more can be written to the temporary folder ({error.strerror}). Filter before the items "
                "are dispatched, or point TMPDIR at a larger disk",
            ) from error


_LENGTH = struct.Struct("Q")
_READ_BYTES = 256 * 1024
_DESCRIPTOR = struct.Struct("i")
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(_DESCRIPTOR.size)
_DESCRIPTOR_LOST = int(socket.MSG_CTRUNC)
# Errors are told by their numbers, because a signal handler may raise an OSError, as TimeoutError is.
_PEER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN)
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    _sockets.update(pair)
    return pair


def close_inherited_sockets(keep: Iterable[socket.socket]) -> None:
    """After a fork: another process's end, held open here, would hide that process's death."""
    for inherited in set(_sockets) - set(keep):
        inherited.close()


class Connection:
    """One end of a socket. Any thread may send; one thread at a time may receive.

    An exception from a signal handler can leave a message half sent or half read. It leaks nothing, but the
    connection must then be closed.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self.closed = False  # By either end.
        # The files that have come, in order. None for one that this process had no descriptor left for.
        self.mappings: deque[Mapping | None] = deque()
        self.unsent = Outbox()
        self.segments_in, self.segments_out = SegmentReader(), SegmentWriter()
        self._unread = bytearray()
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._reads: list[Any] = []  # The result of `recvmsg_into`, until its descriptor is closed.
        self.sending = threading.RLock()

    def send(self, message: object) -> None:
        """Queue a message, and write as much as the socket takes now."""
        data = pickle.dumps(message, protocol=5)
        with self.sending:
            self.unsent.append(_LENGTH.pack(len(data)) + data)
            self.push()

    def send_file(self, descriptor: int) -> bool:
        """Pass a file of shared memory at once, for the other end to map. False if that cannot be done now.

        Linux refuses, with ETOOMANYREFS, while the user's processes together have more descriptors in transit
        than one of them may open.
        """
        attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor))]
        with self.sending:
            if self.unsent:
                return False
            try:
                self.socket.sendmsg([_LENGTH.pack(0)], attached, _NO_SIGPIPE)
            except OSError:
                return False
        return True

    def push(self) -> None:
        """Write as much as the socket takes now."""
        with self.sending:
            while self.unsent:
                data = self.unsent.first()
                try:
                    sent = self.socket.send(data, _NO_SIGPIPE)
                except OSError as error:
                    if error.errno == errno.EAGAIN:
                        return
                    if error.errno not in _PEER_GONE:
                        raise
                    sent = len(data)  # Receiving is what notices that the peer has gone.
                self.unsent.drop(sent)

    def receive(self) -> list[Any]:
        """The messages that one read completes."""
        size = self._read()
        self._unread += self._scratch[:size]
        messages, start = [], 0
        with memoryview(self._unread) as unread:
            while len(unread) - start >= _LENGTH.size:
                (length,) = _LENGTH.unpack_from(unread, start)
                end = start + _LENGTH.size + length
                if end > len(unread):
                    break
                if length:  # An empty message only carries a file.
                    messages.append(pickle.loads(unread[end - length : end]))
                start = end
        del self._unread[:start]
        return messages

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        self.mappings.clear()
        self.segments_in.close()
        self.segments_out.close()
        self.unsent.clear()
        self._close_descriptors()

    def _read(self) -> int:
        """Read into the scratch buffer, and map the file that came with the bytes. A read has at most one."""
        try:
            # No signal handler runs between these two calls in C, so a descriptor is never lost.
            self._reads.extend(map(self.socket.recvmsg_into, [[self._scratch]], [_DESCRIPTOR_SPACE]))
        except OSError as error:
            if error.errno != errno.EAGAIN and error.errno not in _PEER_GONE:
                raise
            self.closed |= error.errno in _PEER_GONE
            return 0
        size, attached, flags, _ = self._reads[-1]
        if not size:
            self.closed = True
        if flags & _DESCRIPTOR_LOST:
            self.mappings.append(None)
        elif attached:
            self.mappings.append(Mapping(*_DESCRIPTOR.unpack(attached[0][2])))
        self._close_descriptors()
        return int(size)

    def _close_descriptors(self) -> None:
        for _, attached, _, _ in self._reads:
            if attached and attached[0][2]:
                os.close(*_DESCRIPTOR.unpack(attached.pop()[2]))
        self._reads.clear()


class Line:
    """One stream's part of a connection that several may share."""

    def __init__(self, connection: Connection, index: int) -> None:
        self.connection = connection
        self.index = index

    def send(self, message: object) -> None:
        self.connection.send((self.index, message))


def connection_of(end: Connection | Line) -> Connection:
    return end.connection if isinstance(end, Line) else end


def wait(connections: Iterable[Connection], timeout: float | None, sentinels: Iterable[int] = ()) -> set[int]:
    """Sleep until one of them can be read, and return those descriptors. Unsent data goes out meanwhile."""
    poller = select.poll()
    sending = []
    for connection in connections:
        if not connection.closed:
            poller.register(connection.socket, select.POLLIN | (select.POLLOUT if connection.unsent else 0))
            if connection.unsent:
                sending.append(connection)
    for sentinel in sentinels:
        poller.register(sentinel, select.POLLIN)
    events = poller.poll(None if timeout is None else max(timeout, 0) * 1000)
    for connection in sending:
        connection.push()
    return {descriptor for descriptor, event in events if event != select.POLLOUT}
