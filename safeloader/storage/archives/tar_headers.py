"""Parse the common tar headers: ustar, GNU long names, and pax paths and sizes."""

from __future__ import annotations

import math
import struct
import tarfile
from collections.abc import Callable
from typing import Any
from zlib import adler32

BLOCK = 512
ENCODING = tarfile.ENCODING or "utf-8"
ERRORS = "surrogateescape"
_MEMO_SIZE = 8192

# Larger members are read only when the user reads them. That is cheap in a local file, slow in a
# compressed or remote one, and impossible in a stream that has gone past them.
SMALL_IN_A_FILE = 1 << 16
SMALL_IN_A_STREAM = 1 << 23

# The name, size, checksum, type, and first byte of the prefix.
unpack = struct.Struct("100s24x12s12x8sc188xB").unpack_from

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


def text(field: bytes) -> str:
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
