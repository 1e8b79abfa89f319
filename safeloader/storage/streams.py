"""Read any stream at an offset (`ByteWindow`), or save a position in it and return there (`Cursor`)."""

from __future__ import annotations

import io
import os
import tarfile
import threading
from collections.abc import Iterator
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.storage.remote import BufferedRemote, HttpBody

CHUNK = 1 << 17
_DECOMPRESSORS = ("gzip", "bz2", "lzma", "compression")
_EXACT_TELL = (io.BufferedReader, io.BytesIO, io.StringIO, io.TextIOWrapper, BufferedRemote)


def unwrapped(stream: Any) -> Any:
    while isinstance(stream, StreamWrapper):
        stream = stream.file_obj
    return stream


def _is_decompressor(file: Any) -> bool:
    return type(file).__module__.partition(".")[0] in _DECOMPRESSORS


def _is_local(file: Any) -> bool:
    """Whether `file` is a plain binary file that the system can read at any offset."""
    return type(file) is io.BufferedReader and type(file.raw) is io.FileIO and file.seekable()


class ByteWindow:
    """The bytes of `stream` from where it stands now, which is offset 0. Threads may share it."""

    def __init__(self, stream: Any, may_seek: bool = True) -> None:
        file = unwrapped(stream)
        self._file = file = file.reader if isinstance(file, HttpBody) else file
        # fsspec's streaming file has no size, and only claims to be seekable.
        may_seek &= getattr(file, "size", 0) is not None
        self.is_seekable = may_seek and hasattr(file, "seekable") and file.seekable()
        self._is_local = _is_local(file)
        # Whether bytes that were passed can be read later at no extra cost.
        self.is_random_access = self._is_local or isinstance(file, io.BytesIO)
        self._jump = getattr(file, "jump", None)
        self._origin = file.tell() if self.is_seekable or self._jump else 0
        # `read` would lose the bytes that arrived before an error, and `read1` does not.
        partial = self._jump or isinstance(file, BufferedRemote) or _is_decompressor(file)
        self._read = file.read1 if partial else file.read
        self._buffer = b""
        self._start = 0
        self._lock = threading.Lock()

    def enter(self, offset: int) -> None:
        """Start at `offset`, so that a remote file need not send the bytes before it."""
        if self._jump and offset > self._start + len(self._buffer):
            self._jump(self._origin + offset)
            self._buffer, self._start = b"", offset

    def at_least(self, offset: int, count: int, ahead: int = CHUNK) -> bytes:
        """`count` bytes or more from `offset`, and fewer only where the stream ends."""
        if self._is_local:
            return self.read(offset, max(count, ahead))
        with self._lock:
            self._fill(offset, count, ahead)
            return self._buffer[offset - self._start :]

    def read(self, offset: int, count: int) -> bytes:
        if self._is_local:
            data = os.pread(self._file.fileno(), count, self._origin + offset)
            if data and len(data) < count:  # One call gives at most 2 GiB.
                data += self.read(offset + len(data), count - len(data))
            return data
        with self._lock:
            self._fill(offset, count, 0)
            return self._buffer[offset - self._start : offset - self._start + count]

    def _fill(self, offset: int, count: int, ahead: int) -> None:
        end = self._start + len(self._buffer)
        if self._start <= offset and offset + count <= end:
            return
        parts = [self._buffer[offset - self._start :]] if self._start <= offset <= end else []
        if not parts:
            end = self._move(end, offset)
        try:
            while offset <= end < offset + count and (part := self._read(max(offset + count - end, ahead))):
                parts.append(part)
                end += len(part)
        finally:
            self._buffer = b"".join(parts)
            self._start = end - len(self._buffer)

    def _move(self, now: int, offset: int) -> int:
        if self.is_seekable:
            self._file.seek(self._origin + offset)
            return offset
        if offset < now:
            raise tarfile.StreamError(
                "seeking backwards is not allowed: the archive is a stream, so read each large member "
                "before the next one is taken"
            )
        while now < offset and (part := self._read(min(offset - now, CHUNK))):
            now += len(part)
        return now


class View(io.RawIOBase):
    """A file with a position of its own, over a `ByteWindow`."""

    def __init__(self, window: ByteWindow, offset: int = 0) -> None:
        self._window = window
        self._offset = offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._window.is_seekable

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("the end of the stream is not known")
        self._offset = offset + (self._offset if whence == io.SEEK_CUR else 0)
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._window.read(self._offset, size)
        self._offset += len(data)
        return data


class Cursor:
    """A position in `stream`. Read from `file` or `lines()`, and close `stream` afterwards."""

    def __init__(self, stream: Any) -> None:
        file = unwrapped(stream)
        if isinstance(file, HttpBody) and not file.is_encoded:
            file.reader.jumps = True
            file = BufferedRemote(file.reader, file)
        self.file = file
        # Another class may keep lines in a buffer that its `tell` does not count.
        self._is_known = type(file) in _EXACT_TELL or _is_decompressor(file) or _is_sized_fsspec_file(file)

    def lines(self) -> Iterator[Any]:
        if type(self.file) is io.TextIOWrapper:
            return iter(self.file.readline, "")  # Iterating over it would turn `tell` off.
        lines: Iterator[Any] = iter(self.file)
        return lines

    def tell(self) -> str | None:
        """The position, or None if unknown. It is text because a text file's can exceed 64 bits."""
        try:
            return str(self.file.tell()) if self._is_known and self.file.seekable() else None
        except (OSError, ValueError):
            return None

    def seek(self, place: str | None) -> bool:
        """Go to a position from `tell`. Returns False if the stream cannot."""
        if place is None or self.tell() is None:
            return False
        self.file.seek(int(place))
        return True


def _is_sized_fsspec_file(file: Any) -> bool:
    is_fsspec = any(cls.__module__.startswith("fsspec.") for cls in type(file).__mro__)
    return is_fsspec and getattr(file, "size", None) is not None
