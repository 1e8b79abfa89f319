"""A remote file that outlives its connections: a read that fails continues from the same byte."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import urllib3

from safeloader.storage.notes import explain
from safeloader.storage.retries import attempt

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Connection:
    """One opening of a remote file. `start` is the offset asked for, or 0 if the server cannot do that."""

    read: Callable[[int], bytes]
    close: Callable[[], object]
    start: int
    size: int | None
    version: str | None
    seek: Callable[[int], object] | None = None


class ResumingReader(io.BufferedIOBase):
    """Reads the file at `name` through `connect(offset)`, with `retries` more attempts at each stall.

    It refuses to join two versions of a file, and never takes a cut connection for the file's end.
    """

    def __init__(self, name: str, connect: Callable[[int], Connection], retries: int) -> None:
        self.name = name
        self._connect = connect
        self._retries = retries
        self._first: Connection | None = None
        self._connection: Connection | None = None
        self._offset = 0
        # Of all the bytes so far, to recognise a file without a version when it is sent again.
        self._checksum: int | None = 0 if retries else None
        self._failure: Exception | None = None

    def opened(self) -> Connection:
        """The first connection, which is made now if there has been none."""
        if self._first is None:
            attempt(self._reconnect, self._retries, self.name)
        assert self._first is not None
        return self._first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.opened().seek is not None

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self.seekable():
            raise io.UnsupportedOperation(f"{self.name} is not seekable")
        if whence == io.SEEK_END and self.opened().size is None:
            while self.read1():
                pass
        end = self.opened().size or self._offset
        self.jump(offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: end}[whence])
        return self._offset

    def jump(self, offset: int) -> None:
        """Go to `offset`, by a new connection if this one cannot."""
        if offset != self._offset:
            if self._connection and self._connection.seek:
                self._connection.seek(offset)
            else:
                self._disconnect()
            self._offset, self._checksum = offset, None

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(self.read1, b""))
        parts = []
        while size and (part := self.read1(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def read1(self, size: int | None = -1) -> bytes:
        if self.closed:
            raise ValueError(f"{self.name} is closed")
        if self._failure:
            raise self._failure
        size = _CHUNK if size is None or size < 0 else size
        try:
            return attempt(functools.partial(self._read, size), self._retries, self.name) if size else b""
        except Exception as error:
            explain(error, f"at byte {self._offset} of {self.name}")
            self._failure = error  # An attempt of the caller's own would miss the bytes it had been given.
            raise

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, size: int) -> bytes:
        if self._first and self._first.size is not None and self._offset >= self._first.size:
            return b""
        try:
            connection = self._connection or self._reconnect()
            data = connection.read(size)
            if not data and connection.size is not None and self._offset < connection.size:
                raise ConnectionError(f"The server sent {self._offset} of {connection.size} bytes")
        except BaseException:
            self._disconnect()
            raise
        self._offset += len(data)
        if self._checksum is not None:
            self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _reconnect(self) -> Connection:
        self._connection = connection = self._connect(self._offset)
        self._first = first = self._first or connection
        try:
            for before, now in (first.size, connection.size), (first.version, connection.version):
                if before is not None and now is not None and before != now:
                    raise self._changed()
            if connection.start != self._offset:
                self._read_again(connection)
        except BaseException:
            self._disconnect()
            raise
        return connection

    def _read_again(self, connection: Connection) -> None:
        checksum, left = 0, self._offset
        while left:
            if not (data := connection.read(min(left, _CHUNK))):
                raise ConnectionError(f"The server sent only {self._offset - left} bytes this time")
            checksum, left = zlib.crc32(data, checksum), left - len(data)
        if self._checksum not in (None, checksum):
            raise self._changed()

    def _changed(self) -> OSError:
        return OSError(f"{self.name} changed while it was being read, so the read cannot continue")

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(Exception):
                connection.close()


class Buffered(io.BufferedReader):
    """A `ResumingReader` with fast lines, and the attributes of the file that it stands for.

    With `jumps` it is seekable even where each seek takes a new connection.
    """

    def __init__(self, reader: ResumingReader, original: Any, *, jumps: bool = False) -> None:
        super().__init__(_Raw(reader, jumps), 1 << 16)
        self.reader = reader
        self.original = original

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


class _Raw(io.RawIOBase):
    def __init__(self, reader: ResumingReader, jumps: bool) -> None:
        self._reader = reader
        self._jumps = jumps
        self.name = reader.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._jumps or self._reader.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if self._jumps and whence == io.SEEK_SET:
            self._reader.jump(offset)
            return offset
        return self._reader.seek(offset, whence)

    def tell(self) -> int:
        return self._reader.tell()

    def readall(self) -> bytes:
        return self._reader.read()

    def readinto(self, buffer: Any) -> int:
        data = self._reader.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._reader.close()
        super().close()


_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "LastModified", "Last-Modified", "mtime")


class HttpBody(urllib3.HTTPResponse):
    """What `requests` gives as `response.raw`, but over as many connections as it takes."""

    def __init__(self, reader: ResumingReader, first: Any) -> None:
        super().__init__(
            body=reader,
            headers=first.headers,
            status=first.status,
            version=first.version,
            reason=first.reason,
            preload_content=False,
            decode_content=False,
            enforce_content_length=False,  # The reader does, with urllib3 1 as well.
            request_url=reader.name,
        )
        self.reader = reader

    @property
    def is_encoded(self) -> bool:
        """Then iterating gives the decoded lines, while `read` gives the bytes as they were sent."""
        return _is_encoded(self.headers)

    def tell(self) -> int:
        return self.reader.tell()

    def stream(self, amt: int | None = 1 << 16, decode_content: bool | None = None) -> Any:
        if self.is_encoded and decode_content:
            yield from super().stream(amt, decode_content)
        elif not self.closed:  # Whatever has arrived is given before a failure is raised.
            yield from iter(functools.partial(self.reader.read1, amt), b"")
            self.close()


def open_http(url: str, timeout: float | None, arguments: Mapping[str, Any], retries: int) -> HttpBody:
    """`arguments` are those of `requests.get`."""
    import requests

    answers: list[Any] = []
    own_headers = dict(arguments.get("headers") or {})
    has_own_range = any(name.lower() == "range" for name in own_headers)

    def get(headers: Mapping[str, str]) -> Any:
        with requests.Session() as session:
            settings = {**arguments, "headers": {**own_headers, **headers}}
            return session.get(url, timeout=timeout, stream=True, **settings)

    def connect(offset: int) -> Connection:
        # A body that is compressed on its way has no stable offsets.
        ranged = offset and not has_own_range and not _is_encoded(answers[0].headers)
        response = get({"Range": f"bytes={offset}-"} if ranged else {})
        start, size = 0, None
        if ranged and response.status_code in (206, 416):
            match = re.match(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
            if match and int(match[1]) == offset and int(match[2]) + 1 == int(match[3]):
                start, size = offset, int(match[3])
            else:
                response.close()
                response = get({})
        if not response.ok:
            response.close()
            response.raise_for_status()
        raw, length = response.raw, response.headers.get("Content-Length", "")
        if size is None and length.isdigit() and not raw.chunked:
            size = int(length)
        if not answers:
            answers.append(raw)
        read = getattr(raw, "read1", raw.read)  # `read` loses what came before a reset.
        return Connection(read, response.close, start, size, _version(response.headers))

    reader = ResumingReader(url, connect, retries)
    reader.opened()
    return HttpBody(reader, answers[0])


def open_fsspec(
    url: str, mode: str, for_connection: Mapping[str, Any], for_open: Mapping[str, Any], retries: int
) -> Any:
    """Without `retries` this is fsspec's own file."""
    import fsspec

    def locate() -> Any:
        return fsspec.core.url_to_fs(url, **for_connection)

    if not retries or mode not in ("r", "rt", "rb"):
        filesystem, path = locate()
        return filesystem.open(path, mode, **for_open)
    settings = dict(for_open)
    names = () if "b" in mode else ("encoding", "errors", "newline")
    for_text = {name: settings.pop(name) for name in names if name in settings}
    files: list[Any] = []

    def connect(offset: int) -> Connection:
        filesystem, path = locate()
        if files:
            filesystem.invalidate_cache(path)
        file = filesystem.open(path, "rb", **settings)
        files[:] = files or [file]
        size, version = describe_fsspec(file) if not settings.get("compression") else (None, None)
        if size is not None and version is None and "http" in filesystem.protocol:
            version = _version(filesystem.info(path))  # The file keeps only the size.
        # fsspec's streaming HTTP file claims to be seekable, and has no size.
        if not file.seekable() or (size is None and hasattr(file, "details")):
            return Connection(file.read, file.close, 0, size, version)
        file.seek(offset)
        return Connection(file.read, file.close, offset, size, version, file.seek)

    reader = ResumingReader(url, connect, retries)
    reader.opened()
    binary = Buffered(reader, files[0])
    return binary if "b" in mode else io.TextIOWrapper(binary, **for_text)


def describe_fsspec(file: Any) -> tuple[int | None, str | None]:
    """The size and version of an open file, as far as its file system tells them."""
    details = getattr(file, "details", None)
    size = getattr(file, "size", None)
    return size if isinstance(size, int) else None, _version(details) if isinstance(details, dict) else None


def _version(details: Mapping[str, Any]) -> str | None:
    values: Iterator[Any] = (details.get(key) for key in _VERSION_KEYS)
    return next((str(value) for value in values if value), None)


def _is_encoded(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "identity").lower() != "identity"
