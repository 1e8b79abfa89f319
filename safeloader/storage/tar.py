"""Read the files in a tar archive quickly, from any member on, and never take damage for the end."""

from __future__ import annotations

import gzip
import io
import math
import operator
import os
import re
import struct
import tarfile
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from zlib import adler32

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.errors import warn_user
from safeloader.storage.compression import compression_of, decompressed
from safeloader.storage.streams import CHUNK, View, Window
from safeloader.upstream.borrowing import Overlay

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
        unpack, sums = _unpack, SUMS
        small = SMALL_IN_A_FILE if window.is_random_access else SMALL_IN_A_STREAM
        prefix = path_of("x")[:-1]
        # `buffer` starts at the offset `base`, and the next member `start` bytes after that.
        buffer, start, ahead = b"", 0, CHUNK
        new, new_file, sizes, tracker = object.__new__, io.BytesIO, SIZES, self._tracker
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
                        name = _text(buffer[data:at])
                    else:
                        name, size = pax_overrides(buffer[data : data + length])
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
                    name = f"{_text(buffer[at + 345 : at + 500])}/{name}"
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
                self.failed_at = self._path_of(_text(block[:100]))
            raise self._damaged(f"truncated header at byte {offset}")
        try:
            archive = tarfile.TarFile(fileobj=View(self._window, offset), pax_headers=dict(self._globals))
            info = vars(archive)["firstmember"]
        except (tarfile.ReadError, ValueError, IndexError) as error:
            raise self._damaged(f"{error} at byte {offset}") from None
        if info is None or info.size < 0 or archive.offset <= offset:
            raise self._damaged(f"invalid header at byte {offset}")
        self._globals = {k: v for k, v in archive.pax_headers.items() if k not in HARMLESS}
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
    found = "tar" if is_header(start) else compression_of(start)
    if compression == "*" and found == "tar":
        return window
    file = decompressed(View(window), found if compression == "*" else compression)
    if compression not in ("*", found):
        raise tarfile.ReadError(f"not a {compression} file")
    return Window(file, window.is_seekable)  # GzipFile calls itself seekable on any stream.


BLOCK = 512
ENCODING = tarfile.ENCODING or "utf-8"
ERRORS = "surrogateescape"
_MEMO_SIZE = 8192

# Larger members are read only when the user reads them. That is cheap in a local file, slow in a
# compressed or remote one, and impossible in a stream that has gone past them.
SMALL_IN_A_FILE = 1 << 16
SMALL_IN_A_STREAM = 1 << 23

# The name, size, checksum, type, and first byte of the prefix.
_unpack = struct.Struct("100s24x12s12x8sc188xB").unpack_from

# Records that change neither a member's name nor where its data is.
HARMLESS = ("atime", "comment", "ctime", "gid", "gname", "linkpath", "mtime", "uid", "uname")
_HARMLESS = tuple(key.encode() for key in (*HARMLESS, "SCHILY.", "LIBARCHIVE."))


class Unusual(Exception):
    """A header that is left to `tarfile`, which may find it damaged."""


class _Memo(dict[bytes, Any]):
    """A function's results, looked up in half the time that `lru_cache` takes."""

    def __init__(self, function: Callable[[bytes], Any]) -> None:
        self._function = function

    def __missing__(self, field: bytes) -> Any:
        if len(self) >= _MEMO_SIZE:
            self.clear()
        return self.setdefault(field, self._function(field))


def _small_size(field: bytes) -> tuple[float, int]:
    """A size and the bytes that it takes in the archive. It is infinite unless it is plain and small."""
    digits = field.rstrip(b"\0 ")
    size = int(digits, 8) if digits and not digits.strip(b"01234567") else math.inf
    return (size, int(size) + 511 & -512) if size <= SMALL_IN_A_FILE else (math.inf, 0)


def _expected_sum(field: bytes) -> int:
    """The low half of the Adler-32 of a header with this checksum field.

    That half is one more than the sum of the bytes, and zlib finds it ten times faster than `sum` does.
    """
    try:
        return (int(field.rstrip(b"\0 "), 8) - 8 * ord(" ") + sum(field) + 1) % 65521
    except ValueError:
        return -1


SUMS, SIZES = _Memo(_expected_sum), _Memo(_small_size)


def is_header(block: bytes) -> bool:
    return len(block) == BLOCK and adler32(block) & 0xFFFF == SUMS[block[148:156]]


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(ENCODING, ERRORS)


def pax_overrides(records: bytes) -> tuple[str | None, int | None]:
    """The path and the size that a pax header gives to the member after it."""
    path = size = None
    start = 0
    try:
        while start < len(records):
            space = records.index(b" ", start)
            end = start + int(records[start:space])
            if end <= space or records[end - 1] != ord("\n"):
                raise Unusual
            if not records.startswith(_HARMLESS, space + 1):
                key, _, value = records[space + 1 : end - 1].partition(b"=")
                if key == b"path":
                    path = value.decode().rstrip("/")
                elif key == b"size" and value.isdigit():
                    size = int(value)
                else:
                    raise Unusual
            start = end
    except (ValueError, IndexError):
        raise Unusual from None
    return path, size


class SmallMember(StreamWrapper):
    """A member that was read with its header. It stays readable after its archive is closed."""

    # Defaults on the class, and no finaliser in Python, make it several times cheaper than its base.
    child_counter = 0
    close_on_last_child = False
    closed = False
    name = None
    parent_stream = None
    __del__ = object.__init__
    read = property(operator.attrgetter("file_obj.read"))

    def __init__(self, data: bytes, name: str, archive: Any) -> None:
        self.file_obj = io.BytesIO(data)
        self.name = name
        self.parent_stream = archive

    def close(self, *args: Any, **kwargs: Any) -> None:
        self.file_obj.close()
        self.closed = True

    def peek(self, size: int = 0) -> bytes:
        start = self.file_obj.tell()
        return bytes(self.file_obj.getvalue()[start : start + max(size, io.DEFAULT_BUFFER_SIZE)])

    def writable(self) -> bool:
        return False


def path_maker(archive: str) -> Callable[[str], str]:
    """`normpath(join(archive, name))` for each name, worked out once for each run of names in a folder."""
    last_folder: str | None = None
    prefix = ""

    def path_of(name: str) -> str:
        nonlocal last_folder, prefix
        folder, slash, base = name.rpartition("/")
        if base in ("", ".", ".."):
            return os.path.normpath(os.path.join(archive, name))
        if folder + slash != last_folder:
            last_folder = folder + slash
            prefix = os.path.normpath(os.path.join(archive, last_folder + "x"))[:-1]
        return prefix + base

    return path_of


_LONGEST_PADDING = (1 << 20) + 2 * BLOCK


def damaged(path: str, what: str) -> tarfile.ReadError:
    return tarfile.ReadError(f"{what}: the archive {path} is damaged")


def check_end(
    path: str, offset: int, zeros: int, rest: Iterable[bytes], warn: Callable[[str], object]
) -> None:
    """A header was due at `offset`, where there are only so many `zeros`, at most a block, before `rest`."""
    if zeros < BLOCK:
        if not offset:
            raise damaged(path, "truncated header at byte 0" if zeros else "empty file")
        warn(f"{path} has no end-of-archive marker. It may have been cut after a member.")
        return
    length, has_more = BLOCK, False
    try:
        for chunk in rest:  # Reading on also makes a decompressor verify its checksum.
            if chunk.count(0) < len(chunk):
                blocks = (chunk[at : at + BLOCK] for at in range(0, len(chunk), BLOCK))
                if any(map(is_header, blocks)) or (length == BLOCK and any(chunk[:BLOCK])):
                    raise damaged(path, f"zeros in place of a header at byte {offset}, with more after them")
                has_more = True
            length += len(chunk)
    except gzip.BadGzipFile as error:
        if not str(error).startswith("Not a gzipped file"):
            raise
        has_more = True
    if has_more or length > _LONGEST_PADDING:
        warn(f"{path} goes on after its end marker at byte {offset}. It may be damaged.")


def make_strict(archive: tarfile.TarFile, path: str, warn: Callable[[str], object]) -> None:
    """Have an open archive raise for damage in its further headers, unless it was told to pass over that."""
    if archive.ignore_zeros:
        return
    plain = archive.tarinfo

    def read_header(archive: Any) -> Any:
        file, offset = archive.fileobj, archive.offset
        block = file.read(BLOCK)
        if not any(block):
            check_end(path, offset, len(block), iter(partial(file.read, CHUNK), b""), warn)
            return None
        unread = [block]
        archive.fileobj = Overlay(file, read=lambda size: unread.pop() if unread else file.read(size))
        try:
            return plain.fromtarfile(archive)
        except tarfile.HeaderError as error:
            raise damaged(path, f"{error} at byte {offset}") from None
        finally:
            archive.fileobj = file

    vars(archive)["tarinfo"] = Overlay(plain, fromtarfile=read_header)
