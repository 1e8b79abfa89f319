"""Recognise and open the compressions that `tarfile` knows."""

from __future__ import annotations

import bz2
import gzip
import importlib
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable
from typing import Any

from safeloader.storage.identity import identify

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


def check_decompressor(file: Any, path: str, source: Any, warn: Callable[[str], object]) -> None:
    """`file` has just been opened on the stream `source`. Anything but a decompressor is left alone."""
    if isinstance(file, gzip.GzipFile) and identify(path, source, content=False).size == 0:
        raise EOFError(f"The compressed file {path} is empty")
    if isinstance(file, bz2.BZ2File | lzma.LZMAFile):
        # A file may hold several streams, and these end in silence at one whose start they cannot read.
        reader = getattr(getattr(file, "_buffer", None), "raw", None)
        if reader is not None and (factory := getattr(reader, "_decomp_factory", None)):
            reader._decomp_factory = lambda **settings: _LaterStream(factory(**settings), path, warn)


def open_zip(stream: Any) -> zipfile.ZipFile:
    """A wrong length in the central directory hides the entries after it."""
    archive = zipfile.ZipFile(stream)
    private: Any = zipfile
    stated, found = private._EndRecData(stream)[private._ECD_ENTRIES_TOTAL], len(archive.infolist())
    if found < stated:  # It may be more, since some writers let the count overflow.
        raise zipfile.BadZipFile(f"The central directory is damaged: it gives {found} of {stated} entries")
    return archive


def survey_rar(stream: Any, path: str, warn: Callable[[str], object]) -> tuple[int, Exception | None]:
    """How many files are whole, and the error to raise after them."""
    import rarfile

    blocks: list[Any] = []
    archive = rarfile.RarFile(stream, info_callback=blocks.append)
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    cut = [block for block in blocks if block.data_offset + block.add_size > size]
    whole = sum(not info.is_dir() and info not in cut for info in archive.infolist())
    if cut or archive.strerror():
        what = archive.strerror() or "Unexpected end of data"
        return whole, rarfile.BadRarFile(f"{what}: the archive {path} is damaged")
    if archive.needs_password() and not whole:
        return whole, rarfile.PasswordRequired(f"The archive {path} is encrypted")
    if not blocks or blocks[-1].type != rarfile.RAR_BLOCK_ENDARC:
        warn(f"{path} has no end-of-archive marker. It may have been cut after a member.")
    return whole, None


class _LaterStream:
    def __init__(self, decompressor: Any, path: str, warn: Callable[[str], object]) -> None:
        self._decompressor, self._path, self._warn = decompressor, path, warn
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decompressor, name)

    def decompress(self, data: bytes, size: int = -1) -> Any:
        is_first, self._has_begun = not self._has_begun, True
        try:
            return self._decompressor.decompress(data, size)
        except (OSError, lzma.LZMAError) as error:
            if is_first and compression_of(data) != "tar":  # The reader would swallow the original.
                raise EOFError(f"A stream of the compressed file {self._path} is damaged") from error
            if is_first and any(data):
                self._warn(f"{self._path} goes on after its last readable stream. It may be damaged.")
            raise
