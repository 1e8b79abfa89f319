"""Shared memory that is reused once the reader has let go of every view of it.

Segments are nameless files, so nothing outlives the processes, however they end.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from safeloader.channel.memory import Mapping, Span, shared_file, span_at, view_of

_ALIGNMENT = 64
_SPARE_BYTES = 128 * 1024 * 1024
_SPARE_SEGMENTS = 32
MAX_LENT = 16  # Segments of one worker that a reader may hold before it gets private copies.


# One byte for each fork. A process forked while a segment is lent may hold a view of it, and cannot say when
# it lets go. The hook runs on both sides of the fork, because another thread may borrow a segment in between.
_forks = bytearray()
os.register_at_fork(before=partial(_forks.append, 0), after_in_parent=partial(_forks.append, 0))


def _offsets(sizes: Iterable[int]) -> Iterator[int]:
    return itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)


class Written(NamedTuple):
    """Where a chunk lies."""

    segment: int
    new_size: int  # Not 0 if the segment is new to the reader.


class SegmentWriter:
    """The sender's segments."""

    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        self._free: list[int] = []  # Oldest first.
        self._retired: list[int] = []
        self._names = itertools.count()

    def write(
        self, parts: Sequence[Any], sizes: Sequence[int], send_file: Callable[[int], bool]
    ) -> Written | None:
        """None if there is no shared memory to be had. `send_file` tries to pass on a new segment."""
        offsets = list(_offsets(sizes))
        needed = offsets.pop()
        written = self._reuse(needed) or self._create(needed, send_file)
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

    def close(self) -> None:
        self._mappings.clear()
        self._free.clear()

    def _retire(self, segment: int) -> None:
        self._retired.append(segment)
        del self._mappings[segment]

    def _reuse(self, needed: int) -> Written | None:
        for segment in reversed(self._free):  # The latest is the likeliest to be in the CPU's cache.
            if needed <= self._mappings[segment].size <= 4 * needed:
                self._free.remove(segment)
                return Written(segment, 0)
        return None

    def _create(self, needed: int, send_file: Callable[[int], bool]) -> Written | None:
        step = 1 << max(needed.bit_length() - 3, 12)  # Some slack, for items of nearly the same size.
        try:
            with shared_file(-(-needed // step) * step) as file:
                mapping = Mapping(file.fileno())
                if not send_file(file.fileno()):
                    return None
        except OSError:
            return None
        segment = next(self._names)
        self._mappings[segment] = mapping
        return Written(segment, mapping.size)


class _Loan(weakref.ref[Span]):
    """A weak reference to what all views of a lent segment keep alive."""

    segment: int
    forks: int  # How many there had been when it was lent.


class SegmentReader:
    """The receiver's segments. It lends them out as views, and reports those whose views have all gone."""

    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        self._loans: dict[int, _Loan] = {}
        self._released: deque[Any] = deque()  # Loans. Whichever thread drops the last view appends.

    @property
    def has_lent_enough(self) -> bool:
        return len(self._loans) - len(self._released) > MAX_LENT

    def attach(self, segment: int, mapping: Mapping) -> None:
        self._mappings[segment] = mapping

    def retire(self, segments: Iterable[int]) -> None:
        for segment in segments:
            del self._mappings[segment]

    def lend(self, segment: int, sizes: Sequence[int]) -> list[memoryview]:
        mapping = self._mappings[segment]
        span = span_at(mapping.address, mapping)
        # The callback is written in C. One in Python would swallow a KeyboardInterrupt that fell in it.
        loan = _Loan(span, self._released.append)
        loan.segment, loan.forks = segment, len(_forks)
        self._loans[segment] = loan
        whole = view_of(span, mapping.size)
        return [whole[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]

    def take_released(self) -> list[tuple[int, bool]]:
        """Each segment, and whether it may be written again."""
        released = []
        while self._released:
            loan = self._loans.pop(self._released.popleft().segment)
            released.append((loan.segment, loan.forks == len(_forks)))
        return released

    def close(self) -> None:
        """What the user still holds stays mapped until they drop it."""
        self._mappings.clear()
