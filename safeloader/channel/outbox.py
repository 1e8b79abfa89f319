"""The bytes that a socket has not taken yet. A long queue of them waits on disk."""

from __future__ import annotations

import os
import tempfile
from collections import deque
from typing import IO

MEMORY_BYTES = 16 * 1024 * 1024
_MEMORY_MESSAGES = 4  # However large they are.
_READ_BYTES = 1024 * 1024


class Outbox:
    """First in, first out. Only the dispatcher, with a worker that takes less than the others, fills one."""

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
            if data := self._files[0].read(_READ_BYTES):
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
