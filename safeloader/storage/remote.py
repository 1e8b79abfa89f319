"""Open HTTP and fsspec files so that a read that fails continues from the same byte of the same file."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import urllib3

from safeloader.errors import explain
from safeloader.storage.retries import attempt

_CHUNK = 1 << 20
# What names a file's version. A date is weak, because the file may change twice within its precision.
_STRONG_KEYS = ("ETag", "etag", "generation", "md5Hash")
_WEAK_KEYS = ("LastModified", "Last-Modified", "mtime")


@dataclass(frozen=True)
class RemoteConnection:
    """One opening of a remote file. `start` is the offset asked for, or 0 if the server cannot do that."""

    read: Callable[[int], bytes]
    close: Callable[[], object]
    start: int
    size: int | None
    details: Mapping[str, Any]  # The response's headers, or what fsspec knows of the file.
    seek: Callable[[int], object] | None = None

    @property
    def version(self) -> str | None:
        return _version(self.details)

    @property
    def strong_version(self) -> str | None:
        """A version that changes whenever a byte does."""
        version = _version(self.details, _STRONG_KEYS)
        return None if version is None or version.startswith("W/") else version


class ResumingReader(io.RawIOBase):
    """Reads the file at `name` through `connect(offset)`, with `retries` more attempts at each stall.

    A new connection continues in mid-file only if it has the same strong version as the first (RFC 9110,
    section 15.3.7.3). Otherwise the bytes that were already read are fetched again and compared.
    """

    def __init__(self, name: str, connect: Callable[[int], RemoteConnection], retries: int) -> None:
        self.name = name
        self.jumps = False  # Whether to count as seekable even if each seek takes a new connection.
        self._connect = connect
        self._retries = retries
        self._first: RemoteConnection | None = None
        self._connection: RemoteConnection | None = None
        self._offset = 0
        self._checked_from = 0  # Where the last jump went.
        self._checksum = 0  # Of the bytes read since then, if there may be retries.
        self._failure: Exception | None = None

    def opened(self) -> RemoteConnection:
        """The first connection, which is made now if there has been none."""
        if self._first is None:
            attempt(self._reconnect, self._retries, self.name)
        assert self._first is not None
        return self._first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.jumps or self.opened().seek is not None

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
            self._offset, self._checked_from, self._checksum = offset, offset, 0

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(self.read1, b""))
        parts = []
        while size and (part := self.read1(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)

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
            self._failure = error  # `read` has dropped some bytes by now, so reading on would leave a gap.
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
        if self._retries:
            self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _reconnect(self) -> RemoteConnection:
        version = self._first and self._first.strong_version
        try:
            if version:
                connection = self._open_at(self._offset)
                if connection.start == self._offset and connection.strong_version == version:
                    return connection
            if not version or connection.start > self._checked_from:
                connection = self._open_at(self._checked_from)
            self._checksum_of(connection, self._checked_from - connection.start)
            checksum = self._checksum_of(connection, self._offset - self._checked_from)
            if self._retries and checksum != self._checksum:
                raise self._changed()
        except BaseException:
            self._disconnect()
            raise
        return connection

    def _open_at(self, offset: int) -> RemoteConnection:
        self._disconnect()
        self._connection = connection = self._connect(offset)
        self._first = first = self._first or connection
        for before, now in (first.size, connection.size), (first.version, connection.version):
            if before is not None and now is not None and before != now:
                raise self._changed()
        return connection

    def _checksum_of(self, connection: RemoteConnection, count: int) -> int:
        """Read the next `count` bytes."""
        checksum = 0
        while count:
            if not (data := connection.read(min(count, _CHUNK))):
                raise ConnectionError(f"The server sent fewer than {self._offset} bytes this time")
            checksum, count = zlib.crc32(data, checksum), count - len(data)
        return checksum

    def _changed(self) -> OSError:
        return OSError(f"{self.name} changed while it was being read, so the read cannot continue")

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(Exception):
                connection.close()


class BufferedRemote(io.BufferedReader):
    """A `ResumingReader` with fast lines, and with the attributes of the `original` that it replaces."""

    def __init__(self, reader: ResumingReader, original: Any) -> None:
        super().__init__(reader, 1 << 16)
        self.reader = reader
        self.original = original

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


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
            enforce_content_length=False,  # The reader checks the length, which urllib3 1 would not.
            request_url=reader.name,
        )
        self.reader = reader

    @property
    def is_encoded(self) -> bool:
        """Whether the server compressed it. Iterating then gives decoded lines, and `read` the raw bytes."""
        return _is_encoded(self.headers)

    def tell(self) -> int:
        return self.reader.tell()

    def stream(self, amt: int | None = 1 << 16, decode_content: bool | None = None) -> Any:
        if self.is_encoded and decode_content:
            yield from super().stream(amt, decode_content)
        elif not self.closed:  # Deliver the bytes that have arrived before raising an error.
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
            # Offer only the encodings whose end `_EncodedBody` can check.
            settings = {
                **arguments,
                "headers": {"Accept-Encoding": "gzip, deflate", **own_headers, **headers},
            }
            return session.get(url, timeout=timeout, stream=True, **settings)

    def connect(offset: int) -> RemoteConnection:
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
        encoding = response.headers.get("Content-Encoding", "").lower()
        if encoding in ("gzip", "x-gzip", "deflate") and response.status_code == 200:
            read = _EncodedBody(read, encoding, size).read
        return RemoteConnection(read, response.close, start, size, response.headers)

    reader = ResumingReader(url, connect, retries)
    reader.opened()
    return HttpBody(reader, answers[0])


class _EncodedBody:
    """Passes a compressed body on unchanged, and raises if it is cut, which urllib3 does not notice."""

    def __init__(self, read: Callable[[int], bytes], encoding: str, size: int | None) -> None:
        self._read, self._encoding, self._size = read, encoding, size
        self._count = 0
        self._decoder: Any = None  # Set while a compressed stream is unfinished.
        self._is_mislabelled = False

    def read(self, size: int) -> bytes:
        data = self._read(size)
        if data and not self._count:
            self._is_mislabelled = self._encoding != "deflate" and data[0] != 0x1F
        self._count += len(data)
        if not self._is_mislabelled:
            self._decode(data)
        if (not data or self._count == self._size) and (self._decoder or not self._count):
            raise ConnectionError(f"The server's {self._encoding} stream was cut after {self._count} bytes")
        return data

    def _decode(self, data: bytes) -> None:
        while data:
            if not self._decoder:
                # Some servers send "deflate" without zlib's header. 47 accepts that header and gzip's.
                is_raw = self._encoding == "deflate" and data[0] & 0x0F != zlib.DEFLATED
                self._decoder = zlib.decompressobj(-15 if is_raw else 47)
            # The limit bounds memory. At the limit, output may be pending although no input is left.
            while len(self._decoder.decompress(data, _CHUNK)) == _CHUNK and not self._decoder.eof:
                data = self._decoder.unconsumed_tail
            data = b""
            if self._decoder.eof:
                data, self._decoder = self._decoder.unused_data, None


def open_fsspec(
    url: str, mode: str, for_connection: Mapping[str, Any], for_open: Mapping[str, Any], retries: int
) -> Any:
    """Open a file for reading. The two mappings are the arguments of `url_to_fs` and of `open`."""
    import fsspec

    settings = dict(for_open)
    names = () if "b" in mode else ("encoding", "errors", "newline")
    for_text = {name: settings.pop(name) for name in names if name in settings}
    files: list[Any] = []

    def connect(offset: int) -> RemoteConnection:
        filesystem, path = fsspec.core.url_to_fs(url, **for_connection)
        if files:
            filesystem.invalidate_cache(path)
        file = filesystem.open(path, "rb", **settings)
        files[:] = files or [file]
        if is_gzipped_response(file):  # aiohttp would not notice a cut, so we ask for the raw bytes.
            file.close()
            file = filesystem.open(path, "rb", **settings, auto_decompress=False)
            return RemoteConnection(_EncodedBody(file.read, "gzip", None).read, file.close, 0, None, {})
        size, details = (None, {}) if settings.get("compression") else (_size(file), _details(file))
        if size is not None and not _version(details) and "http" in filesystem.protocol:
            details = filesystem.info(path)  # The file keeps only the size.
        # fsspec's streaming HTTP file claims to be seekable, and has no size.
        if not file.seekable() or (size is None and hasattr(file, "details")):
            return RemoteConnection(file.read, file.close, 0, size, details)
        file.seek(offset)
        return RemoteConnection(file.read, file.close, offset, size, details, file.seek)

    reader = ResumingReader(url, connect, retries)
    reader.opened()
    binary: Any = BufferedRemote(reader, files[0])
    if is_gzipped_response(files[0]):
        binary = gzip.GzipFile(fileobj=binary)
    return binary if "b" in mode else io.TextIOWrapper(binary, **for_text)


def is_gzipped_response(file: Any) -> bool:
    """Whether fsspec streams this file over HTTP, and the server compresses it."""
    response = getattr(getattr(file, "buffer", file), "r", None)
    return bool(getattr(response, "headers", {}).get("Content-Encoding", "").lower() == "gzip")


def describe_fsspec(file: Any) -> tuple[int | None, str | None]:
    """The size and version of an open file, as far as its file system tells them."""
    return _size(file), _version(_details(file))


def _size(file: Any) -> int | None:
    size = getattr(file, "size", None)
    return size if isinstance(size, int) else None


def _details(file: Any) -> Mapping[str, Any]:
    details = getattr(file, "details", None)
    return details if isinstance(details, dict) else {}


def _version(details: Mapping[str, Any], keys: tuple[str, ...] = _STRONG_KEYS + _WEAK_KEYS) -> str | None:
    return next((str(details[key]) for key in keys if details.get(key)), None)


def _is_encoded(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "identity").lower() != "identity"
