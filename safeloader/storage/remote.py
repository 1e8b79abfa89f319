"""Open HTTP and fsspec files as torchdata's readers do, on a `ResumingReader`."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

import urllib3

from safeloader.storage.resuming import Buffered, Connection, ResumingReader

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
