"""Read a stream's lines or bytes in a way that lets us note the place, and return to it."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from safeloader.storage.remote import HttpBody
from safeloader.storage.resuming import Buffered
from safeloader.storage.window import is_decompressor, unwrapped


class Cursor:
    """`file` gives what `stream` would. The caller still closes `stream`."""

    def __init__(self, stream: Any) -> None:
        file = unwrapped(stream)
        if isinstance(file, HttpBody) and not file.is_encoded:
            file = Buffered(file.reader, file, jumps=True)
        self.file = file
        # Another class may keep lines in a buffer that its `tell` does not count.
        self._is_known = type(file) in (
            io.BufferedReader,
            io.BytesIO,
            io.StringIO,
            io.TextIOWrapper,
            Buffered,
        )
        self._is_known |= is_decompressor(file) or _is_sized_fsspec_file(file)

    def lines(self) -> Iterator[Any]:
        if type(self.file) is io.TextIOWrapper:
            return iter(self.file.readline, "")  # Iterating over it would turn `tell` off.
        lines: Iterator[Any] = iter(self.file)
        return lines

    def tell(self) -> str | None:
        """As text, because a text file's place can take more than 64 bits."""
        try:
            return str(self.file.tell()) if self._is_known and self.file.seekable() else None
        except (OSError, ValueError):
            return None

    def seek(self, place: str | None) -> bool:
        """Whether it went there."""
        if place is None or self.tell() is None:
            return False
        self.file.seek(int(place))
        return True


def _is_sized_fsspec_file(file: Any) -> bool:
    """Its streaming HTTP file has no size, and only claims to be seekable."""
    is_fsspec = any(cls.__module__.startswith("fsspec.") for cls in type(file).__mro__)
    return is_fsspec and getattr(file, "size", None) is not None
