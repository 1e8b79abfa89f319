"""Which files and folders a stream had come to at each item, so that a resume can tell if one has changed."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

_MOST_NAMED = 32  # For a stream. Earlier files are known only by the checksums.
_LEAST_NAMED = 2  # For a node.
_COUNT = attrgetter("count")

# A node's key, the file's number in the epoch, what identifies the file, and the checksums up to it.
File = tuple[int, int, Any, tuple[int, int]]


class Opened(NamedTuple):
    count: int  # type: ignore[assignment]  # The stream's items before it.
    file: File


class FileLog:
    """One stream's files, from the last few before the item that a state may still be saved at."""

    def __init__(self, saved: Iterable[File]) -> None:
        self._by_node: dict[int, list[Opened]] = {}
        self._lock = threading.Lock()
        for file in saved:
            self.add(Opened(0, file))

    def add(self, opened: Opened) -> None:
        key, number = opened.file[:2]
        with self._lock:
            log = self._by_node.setdefault(key, [])
            if log and number <= log[-1].file[1]:  # A resume or a restart opens some of them again.
                return
            count = max(opened.count, log[-1].count) if log else opened.count
            log.append(Opened(count, opened.file))
            if len(log) > _MOST_NAMED and log[-_MOST_NAMED - 1].count == count:
                del log[-_MOST_NAMED - 1]  # No state can end between two files of the same count.

    def before(self, count: float) -> tuple[File, ...]:
        """The last ones that the first `count` items depend on."""
        found: list[Opened] = []
        with self._lock:
            for log in self._by_node.values():
                end, most = bisect_left(log, count, key=_COUNT), _MOST_NAMED // len(self._by_node)
                found += log[max(end - max(most, _LEAST_NAMED), 0) : end]
        return tuple([each.file for each in found])

    def forget_before(self, count: float) -> None:
        with self._lock:
            for log in self._by_node.values():
                del log[: max(bisect_left(log, count, key=_COUNT) - _MOST_NAMED, 0)]
