"""Messages over a socket that never blocks, so that a peer that dies in mid-write cannot hang us."""

from __future__ import annotations

import array
import os
import pickle
import select
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

_LENGTH = struct.Struct("Q")
_READ_BYTES = 256 * 1024
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(64 * array.array("i").itemsize)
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
    """One end. Any thread may send; one thread at a time may receive."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self.closed = False  # By either end.
        self.descriptors: deque[int] = deque()  # Received, in the order of their messages.
        self.unsent: deque[tuple[memoryview, int | None]] = deque()
        self._unread = bytearray()
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._sending = threading.RLock()

    def send(self, message: object, descriptor: int | None = None) -> None:
        """Queue a message, with a descriptor that is closed once it has been passed."""
        data = pickle.dumps(message, protocol=5)
        with self._sending:
            self.unsent.append((memoryview(_LENGTH.pack(len(data)) + data), descriptor))
            self.push()

    def push(self) -> None:
        """Write as much as the socket takes now."""
        with self._sending:
            while self.unsent:
                data, descriptor = self.unsent[0]
                attached = []
                if descriptor is not None:
                    attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))]
                try:
                    sent = self.socket.sendmsg([data], attached, _NO_SIGPIPE)
                except BlockingIOError:
                    return
                except ConnectionError:
                    sent = len(data)  # Receiving is what notices that the peer has gone.
                if sent == len(data):
                    self.unsent.popleft()
                else:
                    self.unsent[0] = (data[sent:], None)
                if descriptor is not None:
                    os.close(descriptor)

    def receive(self) -> list[Any]:
        """The messages that one read completes."""
        try:
            size, attached, _, _ = self.socket.recvmsg_into([self._scratch], _DESCRIPTOR_SPACE)
        except BlockingIOError:
            return []
        except ConnectionError:
            size, attached = 0, []
        if not size:
            self.closed = True
        for _, _, data in attached:
            self.descriptors.extend(array.array("i", data))
        self._unread += self._scratch[:size]

        messages, start = [], 0
        with memoryview(self._unread) as unread:
            while len(unread) - start >= _LENGTH.size:
                end = start + _LENGTH.size + _LENGTH.unpack_from(unread, start)[0]
                if end > len(unread):
                    break
                messages.append(pickle.loads(unread[start + _LENGTH.size : end]))
                start = end
        del self._unread[:start]
        return messages

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


def wait(connections: Iterable[Connection], timeout: float | None, sentinels: Iterable[int] = ()) -> set[int]:
    """Sleep until one of them has news, and return those descriptors. Unsent data goes out meanwhile."""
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
