"""Find files, and read ranges of their bytes: locally, through fsspec, or from the host's disk cache."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import io
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import braceexpand
import fsspec
import fsspec.asyn
import platformdirs

from safeloader.errors import ConfigError, warn_user
from safeloader.storage.retries import attempt

MOST_FILES = 10_000_000
_SILENT_SECONDS = 60
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime", "created")
# By process id too. A forked worker must neither use nor close the connections of its parent.
_filesystems: dict[tuple[int, str], Any] = {}


class File(NamedTuple):
    """What a listing says about a file."""

    url: str  # For a local file, its absolute path.
    size: int
    version: str  # An ETag or a time of change. It is empty if the server gives neither.
    has_ranges: bool = True


def is_remote(url: str) -> bool:
    return "://" in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def public(url: str) -> str:
    """The URL without its password and query, which may be a signature."""
    return re.sub(r"(?<=://)[^/]*@", "", url.partition("?")[0], count=1) if is_http(url) else url


def split(url: str) -> tuple[str, str]:
    """The folder, with its last slash, and the name."""
    folder, slash, name = (url.partition("?")[0] if is_http(url) else url).rpartition("/")
    return folder + slash, name


def cache_folder(given: str | os.PathLike[str] | None) -> str:
    folder = platformdirs.user_cache_dir("safeloader") if given is None else os.fspath(given)
    if is_remote(folder):
        raise ConfigError(f"cache_dir must be the path of a local folder, not {folder!r}.")
    return os.path.abspath(os.path.expanduser(folder))


def locate(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path in it."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"fsspec cannot open {public(url)}: {error}") from error
    return _filesystems.setdefault((os.getpid(), filesystem._fs_token), filesystem), path


def expand(pattern: str, retries: int) -> list[str]:
    """The URLs that a pattern stands for. A plain name is kept even if there is no such file."""
    pattern = pattern.removeprefix("file://")
    if not is_remote(pattern):
        pattern = os.path.expanduser(pattern)
        if os.path.isfile(pattern):  # Its name may have brackets or braces.
            return [os.path.abspath(pattern)]
    ranges = re.findall(r"\{(\d+)\.\.(\d+)", pattern)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MOST_FILES:
        raise ConfigError(f"{public(pattern)} names more than {MOST_FILES:,} files, which is the limit.")
    try:
        names = list(braceexpand.braceexpand(pattern, escape=False))
    except ValueError:
        raise ConfigError(f"The braces in {public(pattern)} do not match.") from None
    return [url for name in names for url in _matches(name, retries)]


def _matches(pattern: str, retries: int) -> list[str]:
    if not ("*" in public(pattern) if is_http(pattern) else glob.has_magic(pattern)):
        return [pattern if is_remote(pattern) else os.path.abspath(pattern)]
    if is_remote(pattern):
        filesystem, path = locate(pattern)
        filesystem.invalidate_cache()
        listed = attempt(lambda: filesystem.glob(path, detail=True), retries, public(pattern))
        # The URL's own start is kept, since it may name a host that the paths leave out.
        start = pattern.removesuffix(path) if pattern.endswith(path) else None
        found = [
            filesystem.unstrip_protocol(name) if start is None else start + name
            for name, details in listed.items()
            if details["type"] != "directory"
        ]
    else:
        found = [os.path.abspath(name) for name in glob.glob(pattern, recursive=True)]
        found = [name for name in found if not os.path.isdir(name)]
    # macOS leaves `._` files beside the data, and Spark `_SUCCESS`.
    found = [url for url in found if not re.fullmatch(r"\..*|_[^.]*|_safeloader.*", split(url)[1])]
    if not found:
        raise ConfigError(f"No file matches {public(pattern)}. Check the bucket or folder, and the pattern.")
    return sorted(set(found))


def describe(url: str) -> File:
    if not is_remote(url):
        return _local_file(url, os.stat(url))
    if is_http(url):
        return _describe_http(url)
    filesystem, path = locate(url)
    filesystem.invalidate_cache(path)
    return _listed_file(url, filesystem.info(path))


def describe_folder(folder: str) -> dict[str, File]:
    """For an object store, where one request lists a thousand files."""
    filesystem, path = locate(folder)
    filesystem.invalidate_cache(path)
    listed = {folder + split(details["name"])[1]: details for details in filesystem.ls(path, detail=True)}
    return {url: _listed_file(url, details) for url, details in listed.items() if details["type"] == "file"}


def _local_file(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, str(status.st_mtime_ns))


def _listed_file(url: str, details: Mapping[str, Any]) -> File:
    return File(url, details["size"], _version(details))


def _version(details: Mapping[str, Any]) -> str:
    return next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), "")


def _describe_http(url: str) -> File:
    with contextlib.closing(_Response(url, "HEAD")) as answer:
        if answer.status == 200 and answer.headers.get("Accept-Ranges") == "bytes" and answer.size:
            return File(url, answer.size, _version(answer.headers))
    # A signed URL refuses HEAD, and a server need not announce that it has ranges.
    with contextlib.closing(_Response(url, "GET", "bytes=0-0")) as answer:
        if answer.status == 416:
            return File(url, 0, "")
        answer.check()
        size = sum(map(len, answer.chunks(1 << 62))) if answer.size is None else answer.size
        return File(url, size, _version(answer.headers), answer.status == 206)


class _Response:
    """A request in fsspec's HTTP session. fsspec's own reads do not show whether a range was honoured."""

    def __init__(self, url: str, method: str, byte_range: str | None = None) -> None:
        import aiohttp

        filesystem, _ = locate(url)
        settings = {
            "timeout": aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS),
            **filesystem.kwargs,
            "auto_decompress": False,
        }
        settings["headers"] = {**settings.get("headers", {}), "Accept-Encoding": "identity"}
        settings["headers"] |= {"Range": byte_range} if byte_range else {}

        async def send() -> Any:
            session = await filesystem.set_session()
            return await session.request(method, filesystem.encode_url(url), **settings)

        self._url, self._loop = url, filesystem.loop
        self._answer = fsspec.asyn.sync(self._loop, send)
        self.status, self.headers = self._answer.status, self._answer.headers
        self.position, self.size = 0, self._answer.content_length  # In the whole file.
        if self.status == 206:
            match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", self.headers.get("Content-Range", ""))
            self.position, self.size = map(int, match.groups()) if match else (0, None)

    def check(self) -> None:
        if self.status >= 400:
            kind = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}.get(self.status)
            error = (kind or OSError)(f"{public(self._url)} gave HTTP {self.status} {self._answer.reason}")
            vars(error).update(status=self.status, headers=dict(self.headers))  # They decide on a retry.
            raise error

    def chunks(self, stop: int) -> Iterator[bytes]:
        """The body up to this offset in the file."""
        while self.position < stop and (data := fsspec.asyn.sync(self._loop, self._read, stop)):
            self.position += len(data)
            yield data

    async def _read(self, stop: int) -> bytes:
        parts, left = [], min(stop - self.position, 1 << 22)
        while left and (data := await self._answer.content.read(left)):
            parts.append(data)
            left -= len(data)
        return b"".join(parts)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._answer.release)


def changed(url: str) -> OSError:
    return OSError(
        f"{public(url)} has changed since it was indexed. Replace files only between two epochs. If it has "
        "an index beside it, run `safeloader index` again."
    )


class ByteSource(io.RawIOBase):
    """The bytes of one version of a file. It keeps no local file open, since a stream has many sources."""

    def __init__(self, file: File, retries: int, cache: RangeCache | None = None) -> None:
        self.file, self._retries, self._cache = file, retries, cache
        self.on_read: Callable[[bytes], object] = len
        self.has_failed = False  # The last read did, so an error is not the fault of the file's contents.
        self._position = 0
        self._loaded: list[tuple[int, bytes]] = []
        self._connection: _Response | None = None

    def fetch(self, start: int, stop: int) -> bytes:
        file, stop = self.file, min(stop, self.file.size)
        if start >= stop:
            return b""
        for offset, loaded in self._loaded:
            if offset <= start and stop <= offset + len(loaded):
                return loaded[start - offset : stop - offset]
        cache = self._cache if is_remote(file.url) else None
        key = f"{file.url} {file.size} {file.version} {start} {stop}"
        data = cache.get(key, stop - start) if cache else None
        if data is None:
            data = attempt(lambda: self._fetch(start, stop), self._retries, public(file.url))
            if cache:
                cache.put(key, data)
        return data

    def preload(self, start: int, stop: int) -> None:
        """Fetch in one request what will be read in many small pieces."""
        self._loaded.append((start, self.fetch(start, stop)))

    def _fetch(self, start: int, stop: int) -> bytes:
        url = self.file.url
        read = self._from_http if is_http(url) else self._from_fsspec if is_remote(url) else self._from_disk
        self.has_failed = True
        try:
            data = read(start, stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{public(url)} gave {len(data):,} of {stop - start:,} bytes")
        except BaseException:
            self._disconnect()
            raise
        self.has_failed = False
        return data

    def _from_disk(self, start: int, stop: int) -> bytes:
        descriptor = os.open(self.file.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, stop - start, start)
            self._check(_local_file(self.file.url, os.fstat(descriptor)))
        finally:
            os.close(descriptor)
        return data

    def _from_fsspec(self, start: int, stop: int) -> bytes:
        filesystem, path = locate(self.file.url)
        options = {} if filesystem.async_impl else {"cache_type": "none"}  # The others would read ahead.
        data: bytes = filesystem.cat_file(path, start=start, end=stop, **options)
        self._check(describe(self.file.url))  # Afterwards, so that the bytes cannot be of a later version.
        return data

    def _from_http(self, start: int, stop: int) -> bytes:
        """A server without ranges sends the whole file. That answer then serves the later reads too."""
        if self._connection is None or self._connection.position > start:
            self._disconnect()
            answer = self._connection = _Response(self.file.url, "GET", f"bytes={start}-{stop - 1}")
            if answer.status == 416:
                raise changed(self.file.url)
            answer.check()
            size = self.file.size if answer.size is None else answer.size
            self._check(File(self.file.url, size, _version(answer.headers)))
        answer = self._connection
        for _ in answer.chunks(start):
            pass
        data = b"".join(answer.chunks(stop))
        if answer.status == 206:
            self._disconnect()
        return data

    def _check(self, now: File) -> None:
        if now.size != self.file.size or (now.version != self.file.version and now.version):
            raise changed(now.url)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def read(self, size: int = -1) -> bytes:
        data = self.fetch(self._position, self.file.size if size < 0 else self._position + size)
        self._position += len(data)
        self.on_read(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._disconnect()
        super().close()


@dataclass(frozen=True)
class RangeCache:
    """Ranges of remote files, one file each, for all the processes of a host.

    The file `size` holds the total, and is the lock. A writer adds to the total before it writes, so after a
    `kill -9` the total can only be too high. Each eviction counts again.
    """

    folder: str
    limit: int

    def get(self, key: str, size: int) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                data = file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            _mark_used(self._path(key))
        return data if len(data) == size else None

    def put(self, key: str, data: bytes) -> None:
        if len(data) > self.limit:
            return
        partial = os.path.join(self.folder, "partial")
        try:
            with self._locked() as ledger:
                total = int.from_bytes(os.pread(ledger, 8, 0), "little")
                if not total or total + len(data) > self.limit:
                    # A tenth more is freed, so that the folder is seldom listed.
                    total = self._evict(min(self.limit - len(data), self.limit * 9 // 10))
                os.pwrite(ledger, (total + len(data)).to_bytes(8, "little"), 0)
                with open(partial, "wb") as file:
                    file.write(data)
                _mark_used(partial)
                os.replace(partial, self._path(key))
        except OSError as error:
            warn_user(f"Cannot write to {self.folder} ({error.strerror}), so data will be fetched again.")

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(os.fsencode(key)).hexdigest()[:32])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        os.makedirs(self.folder, exist_ok=True)
        ledger = os.open(os.path.join(self.folder, "size"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
            os.close(ledger)

    def _evict(self, room: int) -> int:
        """Delete what was used longest ago, until the rest fits in `room`. Returns the size of the rest."""
        with os.scandir(self.folder) as entries:
            ours = [entry for entry in entries if re.fullmatch(r"[0-9a-f]{32}|partial", entry.name)]
        ours.sort(key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
        total = sum(entry.stat().st_size for entry in ours)
        while total > room:
            oldest = ours.pop()
            total -= oldest.stat().st_size
            os.unlink(oldest.path)
        return total


def _mark_used(path: str) -> None:
    now = time.time_ns()  # The file system's own clock ticks too slowly to order two uses.
    os.utime(path, ns=(now, now))
