"""Read a tar archive quickly, starting at any member, and raise where `tarfile` would silently stop.

Common headers (ustar, GNU long names, pax paths and sizes) are parsed here. `tarfile` parses the others.
"""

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
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from zlib import adler32

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.storage.compression import TrailingDataError, compression_of, decompressed
from safeloader.storage.streams import CHUNK, ByteWindow, View
from safeloader.upstream.operations import Overlay

BLOCK = 512
_ENCODING, _ERRORS = tarfile.ENCODING or "utf-8", "surrogateescape"
_LONGEST_HEADER = 1 << 20
_NO_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")  # Links, devices, folders and pipes.
_MEMO_SIZE = 8192

# Members up to these sizes are read with their header, and larger ones when the user reads them. Reading
# later is cheap in a local file, slow in a compressed one, and impossible in a stream that has moved on.
_SMALL_IN_A_FILE = 1 << 16
_SMALL_IN_A_STREAM = 1 << 23

# A header's name, size, checksum, type, and the first byte of its name's prefix.
_unpack = struct.Struct("100s24x12s12x8sc188xB").unpack_from

# Pax records that change neither a member's name nor where its data is.
_HARMLESS = ("atime", "comment", "ctime", "gid", "gname", "linkpath", "mtime", "uid", "uname")
_HARMLESS_PREFIXES = tuple(key.encode() for key in (*_HARMLESS, "SCHILY.", "LIBARCHIVE."))

# An archive ends with two blocks of zeros, and is then padded to whole records. Their size is not stored,
# and if any size were accepted, a zeroed second half would pass as padding. These are the sizes in use.
_END_MARKER = 2 * BLOCK
_RECORD_SIZES = (126 * BLOCK, *(BLOCK << power for power in range(5, 16)))


class TarReader:
    """The `(path, stream)` pairs that `load_from_tar` gives for one archive.

    `offset` is where the next member starts, and a new reader can begin there. `tracker.origin` is set to
    the path of each member. After an error, `failed_at` is the path of the damaged member, if it is known.
    """

    def __init__(
        self,
        path: str,
        stream: Any,
        mode: str = "r:*",
        offset: int = 0,
        file: Any = None,
        tracker: Any = None,
    ) -> None:
        """`stream` becomes the members' parent. The bytes come from `file` if given, else from `stream`."""
        self._tracker = tracker or types.SimpleNamespace()
        self.offset = offset
        self.failed_at: str | None = None
        self._archive = path
        self._stream = stream
        self._path_of = path_maker(path)
        self._window = open_window(stream if file is None else file, mode)
        self._globals: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self.offset >= 0:
            self._window.enter(self.offset)
            return self._members(self.offset)
        return self._members_after(-self.offset)

    def _members_after(self, offset: int) -> Iterator[tuple[str, Any]]:
        """Offsets after a global pax header are negative: it affects later members, so we start at 0."""
        return (member for member in self._members(0) if abs(self.offset) > offset)

    def _members(self, base: int) -> Iterator[tuple[str, Any]]:
        window, archive, path_of = self._window, self._stream, self._path_of
        unpack, sums = _unpack, _SUMS
        small = _SMALL_IN_A_FILE if window.is_random_access else _SMALL_IN_A_STREAM
        prefix = path_of("x")[:-1]
        # `buffer` starts at the offset `base`, and the next member `start` bytes after that.
        buffer, start, ahead = b"", 0, CHUNK
        new, new_file, sizes, tracker = object.__new__, io.BytesIO, _SIZES, self._tracker
        while True:
            # The fast path: a small file with one plain header, in the buffer, and followed by a header.
            end = 0 if self._globals else len(buffer)
            while (data := start + BLOCK) <= end:
                field, digits, checksum, kind, has_prefix = unpack(header := buffer[start:data])
                if kind != b"0" or has_prefix or adler32(header) & 0xFFFF != sums[checksum]:
                    break
                length, padded = sizes[digits]
                text = field.partition(b"\0")[0].decode(_ENCODING, _ERRORS)
                if (after := data + padded) >= end or not buffer[after]:
                    break
                tracker.origin = path = path_of(text) if "/" in text or text in ".." else prefix + text
                stream: Any = new(SmallMember)  # What its constructor does, in half the time.
                stream.file_obj = new_file(buffer[data : data + length])
                stream.name = path
                stream.parent_stream = archive
                start = after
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
                        raise _Unusual
                    field, digits, checksum, kind, has_prefix = unpack(buffer, at)
                    if adler32(buffer[at:data]) & 0xFFFF != sums[checksum]:
                        raise _Unusual
                    try:
                        length = int(digits.rstrip(b"\0 "), 8)
                    except ValueError:
                        raise _Unusual from None
                    if length < 0:
                        raise _Unusual
                    if kind == b"0" or kind in _NO_DATA:
                        break
                    if kind not in (b"x", b"L") or at != start or length > _LONGEST_HEADER:
                        raise _Unusual
                    at = data + (length + 511 & -512)
                    if at > len(buffer):
                        base, at, data, start = base + start, at - start, data - start, 0
                        buffer = window.at_least(base, at, ahead)
                    if kind == b"L":
                        name = _text(buffer[data:at])
                    else:
                        name, size = _pax_overrides(buffer[data : data + length])
            except _Unusual:
                kind = None  # Handled below, to keep this exception out of the user's traceback.
            if kind is None:
                member, following = self._by_tarfile(base + start, small)
                if following is None:
                    return
                start = following - base
                if member:
                    self.offset, tracker.origin = -following if self._globals else following, member[0]
                    yield member
                continue
            if kind != b"0":
                start = data
                continue
            if name is None:
                name = field.partition(b"\0")[0].decode(_ENCODING, _ERRORS)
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
                last_byte, ahead = buffer[data + size - 1 : data + size], CHUNK
            else:
                stream = self._large(path, base + data, size, None)
                last_byte = window.read(base + data + size - 1, 1) if window.is_random_access else b""
                ahead = 8 * BLOCK
            start = data + (size + 511 & -512)
            is_last = size and last_byte == b"\0" and self._ends_at(base + start, path)
            self.offset, tracker.origin = base + start, path
            yield path, stream
            if is_last:
                return

    def _ends_at(self, offset: int, path: str) -> bool:
        """Check the end before delivering a member that ends in zeros, which damage may have put there."""
        if (block := self._window.read(offset, BLOCK)) != bytes(BLOCK):
            return False
        self.failed_at = path
        check_end(self._archive, offset, block, View(self._window, offset + BLOCK))
        self.failed_at = None
        return True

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
            check_end(self._archive, offset, block, View(self._window, offset + BLOCK))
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
        self._globals = {k: v for k, v in archive.pax_headers.items() if k not in _HARMLESS}
        if not info.isfile():
            return None, archive.offset
        path = self._path_of(info.name)
        if info.size > small:
            return (path, self._large(path, info.offset_data, info.size, info.sparse)), archive.offset
        self.failed_at = path
        data = tarfile.ExFileObject(archive, info).read()
        self.failed_at = None
        return (path, SmallMember(data, path, self._stream)), archive.offset

    def _damaged(self, what: str) -> tarfile.ReadError:
        return damaged(self._archive, what)


def open_window(stream: Any, mode: str) -> ByteWindow:
    """The archive's bytes, decompressed as `tarfile.open(mode=mode)` would."""
    if not (match := re.fullmatch(r"r?([:|])(.*)|r", mode)):
        raise ValueError(f"load_from_tar needs a mode for reading, such as 'r:*', and was given {mode!r}")
    window = ByteWindow(stream)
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
    return ByteWindow(file, window.is_seekable)  # GzipFile calls itself seekable on any stream.


class _Unusual(Exception):
    """A header that is left to `tarfile`, which may find it damaged."""


class _Memo(dict[bytes, Any]):
    """Caches a function's results. A look-up takes half as long as with `lru_cache`."""

    def __init__(self, function: Callable[[bytes], Any]) -> None:
        self._function = function

    def __missing__(self, field: bytes) -> Any:
        if len(self) >= _MEMO_SIZE:
            self.clear()
        return self.setdefault(field, self._function(field))


def _small_size(field: bytes) -> tuple[int, float]:
    """A member's size, and its padded size, which is infinite if the fast path must not take it."""
    digits = field.rstrip(b"\0 ")
    size = int(digits, 8) if digits and not digits.strip(b"01234567") else -1
    return size, size + 511 & -512 if 0 <= size <= _SMALL_IN_A_FILE else math.inf


def _expected_sum(field: bytes) -> int:
    """The low half of the Adler-32 of a header with this checksum field.

    That half is one more than the sum of the bytes, and zlib finds it ten times faster than `sum` does.
    """
    try:
        return (int(field.rstrip(b"\0 "), 8) - 8 * ord(" ") + sum(field) + 1) % 65521
    except ValueError:
        return -1


_SUMS, _SIZES = _Memo(_expected_sum), _Memo(_small_size)


def is_header(block: bytes) -> bool:
    return len(block) == BLOCK and adler32(block) & 0xFFFF == _SUMS[block[148:156]]


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(_ENCODING, _ERRORS)


def _pax_overrides(records: bytes) -> tuple[str | None, int | None]:
    """The path and the size that a pax header gives to the member after it."""
    path = size = None
    start = 0
    try:
        while start < len(records):
            space = records.index(b" ", start)
            end = start + int(records[start:space])
            if end <= space or records[end - 1] != ord("\n"):
                raise _Unusual
            if not records.startswith(_HARMLESS_PREFIXES, space + 1):
                key, _, value = records[space + 1 : end - 1].partition(b"=")
                if key == b"path":
                    path = value.decode().rstrip("/")
                elif key == b"size" and value.isdigit():
                    size = int(value)
                else:
                    raise _Unusual
            start = end
    except (ValueError, IndexError):
        raise _Unusual from None
    return path, size


class SmallMember(StreamWrapper):
    """A member that was read with its header. It stays readable after its archive is closed."""

    # Class-level defaults and no Python `__del__` make it several times cheaper than a StreamWrapper.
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
    """A fast `normpath(join(archive, name))`, which reuses the result for the last name's folder."""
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


def damaged(path: str, what: str) -> tarfile.ReadError:
    return tarfile.ReadError(f"{what}: the archive {path} is damaged")


def check_end(path: str, offset: int, block: bytes, rest: Any) -> None:
    """Raise unless the archive properly ends at `offset`, where `block` is zeros or empty, not a header.

    `rest` is a file with what follows. Reading it all also makes a decompressor verify its checksum.
    """
    if len(block) < BLOCK:
        what = f"unexpected end of data, with no end-of-archive marker at byte {offset}"
        raise damaged(path, what if offset or block else "empty file")
    blocks = _blocks(rest)
    zeros = BLOCK
    for block in blocks:
        if block.count(0) < len(block):
            break
        zeros += len(block)
    else:
        if not _is_padding(offset, zeros):
            raise tarfile.ReadError(
                f"{zeros} zeros in place of a header at byte {offset}: the archive {path} is damaged, as a "
                "stopped download leaves it. If `tar -b` padded it, write it again without that option."
            )
        return
    if zeros >= _END_MARKER and _is_padding(offset, zeros):
        if is_header(block):
            # Reading on is not safe, since a stretch of zeros in one archive looks the same.
            raise tarfile.ReadError(
                f"{path} is several archives concatenated, as by `cat a.tar b.tar`: another one follows the "
                f"end-of-archive marker at byte {offset}. Pass them separately, or join them with `tar -A`."
            )
        # Other data may follow, such as a signature. A header or a second marker shows lost members.
        if not any(is_header(each) or each == bytes(BLOCK) for each in blocks):
            return
    raise damaged(path, f"zeros in place of a header at byte {offset}, with more after them")


def _is_padding(offset: int, zeros: int) -> bool:
    if zeros < _END_MARKER + tarfile.RECORDSIZE:
        return True
    fits = ((offset + zeros) % size == 0 and zeros < _END_MARKER + size for size in _RECORD_SIZES)
    return offset > 0 and any(fits)


def _blocks(file: Any) -> Iterator[bytes]:
    """Bytes after the last compressed stream are ignored, as they are after a plain archive."""
    try:
        for chunk in iter(partial(file.read, tarfile.RECORDSIZE), b""):
            yield from (chunk[at : at + BLOCK] for at in range(0, len(chunk), BLOCK))
    except (gzip.BadGzipFile, TrailingDataError) as error:
        if isinstance(error, gzip.BadGzipFile) and not str(error).startswith("Not a gzipped file"):
            raise


def make_strict(archive: tarfile.TarFile, path: str) -> None:
    """Make an open `TarFile` raise for damage in its remaining headers, unless it has `ignore_zeros`."""
    if archive.ignore_zeros:
        return
    if not archive.offset:  # It took its first block for the end.
        check_end(path, 0, bytes(BLOCK), archive.fileobj)
    plain = archive.tarinfo

    def read_header(archive: Any) -> Any:
        file, offset = archive.fileobj, archive.offset
        block = file.read(BLOCK)
        if not any(block):
            check_end(path, offset, block, file)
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
