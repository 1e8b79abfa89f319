"""Read the files in a tar archive quickly, from any member on, and never take damage for the end."""

from __future__ import annotations

import io
import re
import tarfile
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from zlib import adler32

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import warn_user
from safeloader.storage.archives import tar_headers as headers
from safeloader.storage.archives.compression import compression_of, decompressed
from safeloader.storage.archives.members import SmallMember, path_maker
from safeloader.storage.archives.tar_end import check_end, damaged
from safeloader.storage.archives.tar_headers import (
    BLOCK,
    ENCODING,
    ERRORS,
    SMALL_IN_A_FILE,
    SMALL_IN_A_STREAM,
    Unusual,
)
from safeloader.storage.window import CHUNK, View, Window

_LONGEST_HEADER = 1 << 20
_NO_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")  # Links, devices, folders and pipes.


class TarReader:
    """The `(path, stream)` pairs that `load_from_tar` gives for one archive.

    The last member's path is put in `tracker.origin`, and a new reader can begin at `offset`, where the next
    one starts. After a failure, `failed_at` is the path of the member that could not be read, if its header
    tells.
    """

    def __init__(
        self,
        path: str,
        stream: Any,
        mode: str = "r:*",
        offset: int = 0,
        file: Any = None,
        warn: Callable[[str], object] = warn_user,
        tracker: Any = None,
    ) -> None:
        """`stream` is the members' parent, and is what is read unless there is a `file`."""
        self._tracker = tracker or types.SimpleNamespace()
        self._warn = warn
        self.offset = offset
        self.failed_at: str | None = None
        self._archive = path
        self._stream = stream
        self._path_of = path_maker(path)
        self._window = _open(stream if file is None else file, mode)
        self._globals: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self.offset >= 0:
            self._window.enter(self.offset)
            return self._members(self.offset)
        return self._members_after(-self.offset)

    def _members_after(self, offset: int) -> Iterator[tuple[str, Any]]:
        """A global header may change later members, so an offset after one is negative and is read up to."""
        return (member for member in self._members(0) if abs(self.offset) > offset)

    def _members(self, base: int) -> Iterator[tuple[str, Any]]:
        window, archive, path_of = self._window, self._stream, self._path_of
        unpack, sums = headers.unpack, headers.SUMS
        small = SMALL_IN_A_FILE if window.is_random_access else SMALL_IN_A_STREAM
        prefix = path_of("x")[:-1]
        # `buffer` starts at the offset `base`, and the next member `start` bytes after that.
        buffer, start, ahead = b"", 0, CHUNK
        new, new_file, sizes, tracker = object.__new__, io.BytesIO, headers.SIZES, self._tracker
        while True:
            # Most members are small files with one plain header, and lie in the buffer. They come first.
            end = 0 if self._globals else len(buffer)
            while (data := start + BLOCK) <= end:
                field, digits, checksum, kind, has_prefix = unpack(header := buffer[start:data])
                if kind != b"0" or has_prefix or adler32(header) & 0xFFFF != sums[checksum]:
                    break
                length, padded = sizes[digits]
                text = field.partition(b"\0")[0].decode(ENCODING, ERRORS)
                if data + length > end:
                    break
                tracker.origin = path = path_of(text) if "/" in text or text in ".." else prefix + text
                stream: Any = new(SmallMember)  # What its constructor does, in half the time.
                stream.file_obj = new_file(buffer[data : data + length])
                stream.name = path
                stream.parent_stream = archive
                start = data + padded
                self.offset = base + start
                yield path, stream
            at, name, size = start, None, None
            try:
                while True:  # Over the headers of one member.
                    data = at + BLOCK
                    if data > len(buffer):
                        base, at, data, start = base + start, at - start, data - start, 0
                        buffer = window.at_least(base, data, ahead)
                    if data > len(buffer) or self._globals:
                        raise Unusual
                    field, digits, checksum, kind, has_prefix = unpack(buffer, at)
                    if adler32(buffer[at:data]) & 0xFFFF != sums[checksum]:
                        raise Unusual
                    try:
                        length = int(digits.rstrip(b"\0 "), 8)
                    except ValueError:
                        raise Unusual from None
                    if length < 0:
                        raise Unusual
                    if kind == b"0" or kind in _NO_DATA:
                        break
                    if kind not in (b"x", b"L") or at != start or length > _LONGEST_HEADER:
                        raise Unusual
                    at = data + (length + 511 & -512)
                    if at > len(buffer):
                        base, at, data, start = base + start, at - start, data - start, 0
                        buffer = window.at_least(base, at, ahead)
                    if kind == b"L":
                        name = headers.text(buffer[data:at])
                    else:
                        name, size = headers.pax_overrides(buffer[data : data + length])
            except Unusual:
                member, after = self._by_tarfile(base + start, small)
                if after is None:
                    return
                start = after - base
                if member:
                    self.offset, tracker.origin = -after if self._globals else after, member[0]
                    yield member
                continue
            if kind != b"0":
                start = data
                continue
            if name is None:
                name = field.partition(b"\0")[0].decode(ENCODING, ERRORS)
                if has_prefix:
                    name = f"{headers.text(buffer[at + 345 : at + 500])}/{name}"
            path = path_of(name) if "/" in name or name in ("", ".", "..") else prefix + name
            if size is None:
                size = length
            if size <= small:
                if data + size > len(buffer):
                    base, data = base + data, 0
                    buffer = self._data(path, base, size)
                stream = SmallMember(buffer[data : data + size], path, archive)
                ahead = CHUNK
            else:
                stream = self._large(path, base + data, size, None)
                ahead = 8 * BLOCK
            start = data + (size + 511 & -512)
            self.offset, tracker.origin = base + start, path
            yield path, stream

    def _data(self, path: str, offset: int, size: int, ahead: int = CHUNK) -> bytes:
        self.failed_at = path
        buffer = self._window.at_least(offset, size, ahead)
        if len(buffer) < size:
            raise self._damaged(f"unexpected end of data in {path}")
        self.failed_at = None
        return buffer

    def _large(self, path: str, offset: int, size: int, sparse: Any) -> Any:
        if self._window.is_random_access and not sparse:
            self._data(path, offset + size - 1, 1, 0)
        info = tarfile.TarInfo()
        info.offset_data, info.size, info.sparse = offset, size, sparse
        holder: Any = types.SimpleNamespace(fileobj=View(self._window))
        return StreamWrapper(tarfile.ExFileObject(holder, info), self._stream, name=path)

    def _by_tarfile(self, offset: int, small: int) -> tuple[tuple[str, Any] | None, int | None]:
        """The member at `offset` if it is a file, and where the next one starts unless the archive ends."""
        block = self._window.read(offset, BLOCK)
        if not any(block):
            self._check_end(offset, len(block))
            return None, None
        if len(block) < BLOCK:
            if not self._globals and len(block) > 345 and not block[345] and block[156:157] == b"0":
                self.failed_at = self._path_of(headers.text(block[:100]))
            raise self._damaged(f"truncated header at byte {offset}")
        try:
            archive = tarfile.TarFile(fileobj=View(self._window, offset), pax_headers=dict(self._globals))
            info = vars(archive)["firstmember"]
        except (tarfile.ReadError, ValueError, IndexError) as error:
            raise self._damaged(f"{error} at byte {offset}") from None
        if info is None or info.size < 0 or archive.offset <= offset:
            raise self._damaged(f"invalid header at byte {offset}")
        self._globals = {k: v for k, v in archive.pax_headers.items() if k not in headers.HARMLESS}
        if not info.isfile():
            return None, archive.offset
        path = self._path_of(info.name)
        if info.size > small:
            return (path, self._large(path, info.offset_data, info.size, info.sparse)), archive.offset
        self.failed_at = path
        data = tarfile.ExFileObject(archive, info).read()
        self.failed_at = None
        return (path, SmallMember(data, path, self._stream)), archive.offset

    def _check_end(self, offset: int, zeros: int) -> None:
        window = self._window
        if offset and not zeros and not window.reaches(offset):
            raise self._damaged("unexpected end of data")
        rest = iter(partial(View(window, offset + BLOCK).read, CHUNK), b"")
        check_end(self._archive, offset, zeros, rest, self._warn)

    def _damaged(self, what: str) -> tarfile.ReadError:
        return damaged(self._archive, what)


def _open(stream: Any, mode: str) -> Window:
    if not (match := re.fullmatch(r"r?([:|])(.*)|r", mode)):
        raise ValueError(f"load_from_tar needs a mode for reading, such as 'r:*', and was given {mode!r}")
    window = Window(stream)
    compression = "*" if mode == "r" else match[2] or "tar"
    if compression == "tar":
        return window
    start = window.read(0, BLOCK)
    found = "tar" if headers.is_header(start) else compression_of(start)
    if compression == "*" and found == "tar":
        return window
    file = decompressed(View(window), found if compression == "*" else compression)
    if compression not in ("*", found):
        raise tarfile.ReadError(f"not a {compression} file")
    return Window(file, window.is_seekable)  # GzipFile calls itself seekable on any stream.
