"""Shared memory that is reused once the reader has let go of every view of it.

Segments are nameless files, so nothing outlives the processes, however they end.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safeloader.channel.memory import Mapping, span_at, view_of

_ALIGNMENT = 64
_SPARE_BYTES = 128 * 1024 * 1024
_SPARE_SEGMENTS = 32
MAX_LENT = 16  # Segments of one worker that a reader may hold before it gets private copies.


class _Forks:
    """A process forked while a segment is lent may hold a view of it, and cannot say when it lets go."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


# On both sides of the fork, because another thread may borrow a segment in between.
os.register_at_fork(before=_Forks.note, after_in_parent=_Forks.note)


def _offsets(sizes: Iterable[int]) -> Iterator[int]:
    return itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)


class Written(NamedTuple):
    segment: int
    descriptor: int | None  # For the reader, if the segment is new.
    size: int


class SegmentWriter:
    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        self._free: list[int] = []  # Oldest first.
        self._retired: list[int] = []
        self._names = itertools.count()

    def write(self, parts: Sequence[Any], sizes: Sequence[int]) -> Written | None:
        """None if there is no shared memory to be had."""
        offsets = list(_offsets(sizes))
        needed = offsets.pop()
        written = self._reuse(needed) or self._create(needed)
        if written:
            mapping = self._mappings[written.segment]
            target = view_of(span_at(mapping.address, mapping), needed)
            for part, offset, size in zip(parts, offsets, sizes, strict=True):
                target[offset : offset + size] = part
        return written

    def release(self, segments: Iterable[tuple[int, bool]]) -> None:
        for segment, reusable in segments:
            if reusable:
                self._free.append(segment)
            else:
                self._retire(segment)
        while len(self._free) > _SPARE_SEGMENTS or (
            len(self._free) > 2 and sum(self._mappings[each].size for each in self._free) > _SPARE_BYTES
        ):
            self._retire(self._free.pop(0))

    def take_retired(self) -> list[int]:
        retired, self._retired = self._retired, []
        return retired

    def _retire(self, segment: int) -> None:
        self._retired.append(segment)
        del self._mappings[segment]

    def _reuse(self, needed: int) -> Written | None:
        for segment in reversed(self._free):  # The latest is the likeliest to be in the CPU's cache.
            if needed <= self._mappings[segment].size <= 4 * needed:
                self._free.remove(segment)
                return Written(segment, None, 0)
        return None

    def _create(self, needed: int) -> Written | None:
        if not hasattr(os, "memfd_create"):
            return None
        step = 1 << max(needed.bit_length() - 3, 12)  # Some slack, for items of nearly the same size.
        size = -(-needed // step) * step
        descriptor = None
        try:
            descriptor = os.memfd_create("safeloader")
            # Reserving the pages turns a lack of them into an error here, not a SIGBUS later.
            os.posix_fallocate(descriptor, 0, size)
            mapping = Mapping(descriptor, size)
        except OSError:
            if descriptor is not None:
                os.close(descriptor)
            return None
        segment = next(self._names)
        self._mappings[segment] = mapping
        return Written(segment, descriptor, size)


class SegmentReader:
    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        # Each with the count of forks when it was lent. Whichever thread drops the last view appends.
        self._released: deque[tuple[int, int]] = deque()
        self._lent = 0

    @property
    def has_lent_enough(self) -> bool:
        return self._lent - len(self._released) > MAX_LENT

    def attach(self, segment: int, descriptor: int, size: int) -> None:
        try:
            self._mappings[segment] = Mapping(descriptor, size)
        finally:
            os.close(descriptor)

    def retire(self, segments: Iterable[int]) -> None:
        for segment in segments:
            del self._mappings[segment]

    def lend(self, segment: int, sizes: Sequence[int]) -> list[memoryview]:
        mapping = self._mappings[segment]
        lease = span_at(mapping.address, mapping)
        weakref.finalize(lease, self._released.append, (segment, _Forks.count)).atexit = False
        self._lent += 1
        whole = view_of(lease, mapping.size)
        return [whole[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]

    def take_released(self) -> list[tuple[int, bool]]:
        """Each segment, and whether it may be written again."""
        released = [self._released.popleft() for _ in range(len(self._released))]
        self._lent -= len(released)
        return [(segment, forks == _Forks.count) for segment, forks in released]

    def close(self) -> None:
        """What the user still holds stays mapped until they drop it."""
        self._mappings.clear()
