"""Open gzip, bz2, xz, zip and rar files, and raise for the damage that their libraries take for the end."""

from __future__ import annotations

import bz2
import importlib
import lzma
import os
import tarfile
import zipfile
from typing import Any

# By tarfile's name for a compression: how a stream starts, and the module that reads it.
_FORMATS = {
    "gz": ((b"\x1f\x8b",), "gzip"),
    "bz2": ((b"BZh",), "bz2"),
    "xz": ((b"\xfd7zXZ", b"]\x00\x00"), "lzma"),
    "zst": ((b"\x28\xb5\x2f\xfd",), "compression.zstd"),
}


class TrailingDataError(EOFError):
    """What follows a compressed stream is not another one. It may be one whose start is damaged."""


def compression_of(start: bytes) -> str:
    """tarfile's name for the compression of a file with these first bytes, which is "tar" for none."""
    known = (name for name in _FORMATS if name in tarfile.TarFile.OPEN_METH)
    return next((name for name in known if start.startswith(_FORMATS[name][0])), "tar")


def decompressed(file: Any, compression: str) -> Any:
    if compression not in tarfile.TarFile.OPEN_METH:
        raise tarfile.CompressionError(f"unknown compression type {compression!r}")
    result = importlib.import_module(_FORMATS[compression][1]).open(file, "rb")
    read_all_streams(result)
    return result


def read_all_streams(file: Any) -> None:
    """Make a bz2 or xz file skip zero padding between its streams, and raise for one that it cannot read.

    Python's readers silently stop at such a stream, and have no public way to change that.
    """
    if isinstance(file, bz2.BZ2File | lzma.LZMAFile):
        reader = getattr(getattr(file, "_buffer", None), "raw", None)
        if reader is not None and (factory := getattr(reader, "_decomp_factory", None)):
            reader._decomp_factory = lambda **settings: _LaterStream(factory(**settings))


class _LaterStream:
    """Wraps the decompressor of each stream after the first."""

    def __init__(self, decompressor: Any) -> None:
        self._decompressor = decompressor
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decompressor, name)

    @property
    def eof(self) -> bool:
        """Padding counts as an empty stream, so that the file may end after it."""
        return not self._has_begun or self._decompressor.eof

    def decompress(self, data: bytes, size: int = -1) -> Any:
        if self._has_begun:
            return self._decompressor.decompress(data, size)
        if not (data := data.lstrip(b"\0")):
            return b""
        self._has_begun = True
        try:
            return self._decompressor.decompress(data, size)
        except (OSError, lzma.LZMAError) as error:  # The reader would swallow these.
            if compression_of(data) == "tar":
                raise TrailingDataError(
                    "The compressed file goes on after its last readable stream"
                ) from None
            raise EOFError("A stream of the compressed file is damaged") from error


def open_zip(stream: Any) -> zipfile.ZipFile:
    """Also count the entries, because a wrong length in the central directory hides those after it."""
    archive = zipfile.ZipFile(stream)
    private: Any = zipfile
    stated, found = private._EndRecData(stream)[private._ECD_ENTRIES_TOTAL], len(archive.infolist())
    if found < stated:  # Finding more is fine: some writers let the count overflow.
        raise zipfile.BadZipFile(f"The central directory is damaged: it gives {found} of {stated} entries")
    return archive


def survey_rar(stream: Any, path: str) -> tuple[int, Exception | None]:
    """The number of whole files in a rar archive, and the error to raise after them if it is damaged."""
    import rarfile

    blocks: list[Any] = []
    archive = rarfile.RarFile(stream, info_callback=blocks.append)
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    cut = [block for block in blocks if block.data_offset + block.add_size > size]
    whole = sum(not info.is_dir() and info not in cut for info in archive.infolist())
    if archive.needs_password() and not whole:
        return whole, rarfile.PasswordRequired(f"The archive {path} is encrypted")
    if cut or archive.strerror() or not blocks or blocks[-1].type != rarfile.RAR_BLOCK_ENDARC:
        what = archive.strerror() or "Unexpected end of data, with no end-of-archive marker"
        return whole, rarfile.BadRarFile(f"{what}: the archive {path} is damaged")
    return whole, None
