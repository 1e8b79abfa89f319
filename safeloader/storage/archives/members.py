"""The streams of an archive's members."""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper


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
