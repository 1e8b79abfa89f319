"""Tell whether an open file is still the one that a saved position points into."""

from __future__ import annotations

import io
import os
import stat
import zlib
from pathlib import PurePath
from typing import Any, NamedTuple

from safeloader.interruptions import raise_if_from_handler
from safeloader.storage.remote import Buffered, HttpBody, describe_fsspec
from safeloader.storage.streams import unwrapped

_BLOCK = 1 << 14
_BLOCKS = 16


class Identity(NamedTuple):
    """A copy elsewhere has the same `size` and `content`. The `version` holds only at one `place`.

    For a local file that is too large to read whole, those two are its time of change and its inode.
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
    """Without moving the stream. A local file over 256 KiB is sampled, so that the cost stays flat."""
    file = unwrapped(stream)
    if isinstance(file, io.TextIOWrapper):
        file = file.buffer
    if isinstance(file, HttpBody | Buffered):
        first = file.reader.opened()
        size, version = first.size, first.version
    elif isinstance(file, io.BytesIO):
        return Identity(len(file.getvalue()), zlib.crc32(file.getvalue()[: _BLOCK * _BLOCKS]))
    elif isinstance(local := getattr(getattr(file, "f", file), "raw", None), io.FileIO):  # `f` is fsspec's.
        return _of_descriptor(name, local.fileno(), content)
    else:
        size, version = describe_fsspec(file)
    return Identity(size, None, _checksum(name), None if version is None else _checksum(version))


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
