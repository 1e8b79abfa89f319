"""Recognise and open the compressions that `tarfile` knows."""

from __future__ import annotations

import importlib
import tarfile
from typing import Any

# By tarfile's name: how such a stream starts, and the module that reads it.
_FORMATS = {
    "gz": ((b"\x1f\x8b",), "gzip"),
    "bz2": ((b"BZh",), "bz2"),
    "xz": ((b"\xfd7zXZ", b"]\x00\x00"), "lzma"),
    "zst": ((b"\x28\xb5\x2f\xfd",), "compression.zstd"),
}


def compression_of(start: bytes) -> str:
    known = (name for name in _FORMATS if name in tarfile.TarFile.OPEN_METH)
    return next((name for name in known if start.startswith(_FORMATS[name][0])), "tar")


def decompressed(file: Any, compression: str) -> Any:
    if compression not in tarfile.TarFile.OPEN_METH:
        raise tarfile.CompressionError(f"unknown compression type {compression!r}")
    return importlib.import_module(_FORMATS[compression][1]).open(file, "rb")
