"""Parse the common tar headers: ustar, GNU long names, and pax paths and sizes."""

from __future__ import annotations

import functools
import struct
import tarfile
from zlib import adler32

BLOCK = 512
ENCODING = tarfile.ENCODING or "utf-8"
ERRORS = "surrogateescape"

# The name, size, checksum, type, and first byte of the prefix.
unpack = struct.Struct("100s24x12s12x8sc188xB").unpack_from

# Records that change neither a member's name nor where its data is.
HARMLESS = ("atime", "comment", "ctime", "gid", "gname", "linkpath", "mtime", "uid", "uname")
_HARMLESS = tuple(key.encode() for key in (*HARMLESS, "SCHILY.", "LIBARCHIVE."))


class Unusual(Exception):
    """A header that is left to `tarfile`, which may find it damaged."""


@functools.lru_cache(maxsize=8192)
def expected_sum(field: bytes) -> int:
    """The low half of the Adler-32 of a header with this checksum field.

    That half is one more than the sum of the bytes, and zlib finds it ten times faster than `sum` does.
    """
    try:
        return (int(field.rstrip(b"\0 "), 8) - 8 * ord(" ") + sum(field) + 1) % 65521
    except ValueError:
        return -1


def is_header(block: bytes) -> bool:
    return len(block) == BLOCK and adler32(block) & 0xFFFF == expected_sum(block[148:156])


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
