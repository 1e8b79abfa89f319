"""Tell whether a file has changed, since a state was saved or while it was open."""

from __future__ import annotations

import io
import os
import stat
import zlib
from pathlib import PurePath
from typing import Any, NamedTuple

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import raise_if_from_handler
from safeloader.storage.remote import BufferedRemote, HttpBody, describe_fsspec
from safeloader.storage.streams import unwrapped

_BLOCK = 1 << 14
_BLOCKS = 16


class Identity(NamedTuple):
    """What is known of a file. `content` is a checksum, so a copy elsewhere has the same.

    Versions are compared only at the same `place`. For a remote file, those are checksums of its ETag and
    URL. For a local file that is too large to read whole, they are its mtime and a checksum of its inode.
    """

    size: int | None = None
    content: int | None = None
    place: int | None = None
    version: int | None = None

    def differs_from(self, other: Identity) -> bool:
        pairs = [(self.size, other.size), (self.content, other.content)]
        if self.place == other.place and self.content is None:
            pairs.append((self.version, other.version))
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

    def was_written_since(self, other: Identity) -> bool:
        return self.place == other.place and self.version != other.version and self.content is not None


def identify_path(path: str | PurePath) -> Identity | None:
    """None unless it is a local file that can be read."""
    try:
        if stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for its writer.
            with io.FileIO(path) as file:
                return _of_descriptor(str(path), file.fileno(), content=True)
    except (OSError, ValueError) as error:
        raise_if_from_handler(error)
    return None


def identify(name: str, stream: Any, *, content: bool = True) -> Identity:
    """The stream does not move. Of a large local file, only samples of 256 KiB in all are read."""
    file = unwrapped(stream)
    if isinstance(file, io.TextIOWrapper):
        file = file.buffer
    if isinstance(file, HttpBody | BufferedRemote):
        first = file.reader.opened()
        size, version = first.size, first.version
    elif isinstance(file, io.BytesIO):
        return Identity(len(file.getvalue()), zlib.crc32(file.getvalue()[: _BLOCK * _BLOCKS]))
    elif (descriptor := _descriptor(file)) is not None:
        return _of_descriptor(name, descriptor, content)
    else:
        size, version = describe_fsspec(file)
    return Identity(size, None, _checksum(name), None if version is None else _checksum(version))


def watch(name: str, stream: Any, identity: Identity) -> None:
    """Let `check_unchanged` tell if this local file, which has just been opened, is written to."""
    descriptor = _descriptor(unwrapped(stream))
    if type(stream) is StreamWrapper and descriptor is not None:
        if identity.content is None:
            identity = _of_descriptor(name, descriptor, content=True)
        stream.__class__ = _WatchedFile  # A second wrapper would hide the `file_obj` that users know.
        vars(stream)["_opened_as"] = name, identity, _stamp(descriptor)


def check_unchanged(stream: Any) -> None:
    """Raise, once, if the watched file that `stream` comes from was written to while it was open."""
    while isinstance(stream, StreamWrapper):
        if isinstance(stream, _WatchedFile):
            stream.check()
        stream = getattr(stream, "parent_stream", None)


class _WatchedFile(StreamWrapper):
    """`close` only notes a change, because it often runs in `__del__`, where an error would be lost."""

    _opened_as: tuple[str, Identity, tuple[int, int, int]] | None = None
    _error: OSError | None = None

    def close(self, *args: Any, **kwargs: Any) -> None:
        self._compare()
        super().close(*args, **kwargs)

    def check(self) -> None:
        self._compare()
        error, self._error = self._error, None
        if error:
            raise error

    def _compare(self) -> None:
        if self._opened_as is None or (descriptor := _descriptor(self.file_obj)) is None:
            return
        name, identity, stamp = self._opened_as
        # The stamp is cheap, but also changes when the file is only renamed or its permissions are set.
        if _stamp(descriptor) != stamp and _of_descriptor(name, descriptor, content=True) != identity:
            self._opened_as = None
            self._error = OSError(
                f"{name} changed while it was being read, so its samples may mix two versions. To update a "
                "file that is in use, write a new one and rename it."
            )


def _descriptor(file: Any) -> int | None:
    """None unless `file` is an open local file."""
    if isinstance(file, io.TextIOWrapper):
        file = file.buffer
    raw = getattr(getattr(file, "f", file), "raw", None)  # fsspec keeps a local file in `f`.
    return raw.fileno() if isinstance(raw, io.FileIO) and not raw.closed else None


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _of_descriptor(name: str, descriptor: int, content: bool) -> Identity:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return Identity()
    if not content:
        return Identity(status.st_size)
    size, checksum = status.st_size, 0
    step = max(_BLOCK, (size - _BLOCK) // (_BLOCKS - 1))
    for offset in range(0, size, step):
        checksum = zlib.crc32(os.pread(descriptor, _BLOCK, offset), checksum)
    if step == _BLOCK:
        return Identity(size, checksum)
    return Identity(size, checksum, _checksum(f"{name} {status.st_ino}"), status.st_mtime_ns)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))
