"""Shared memory that is reused once the reader has let go of every view of it.

Segments are nameless files, so nothing outlives the processes, however they end.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import io
import itertools
import mmap
import os
import platform
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

# Raw memory: shared files and their mappings, views that keep their owner alive, and freeing the heap.
#
# Nothing here has a finalizer written in Python. An exception that a signal handler raises inside one,
# such as KeyboardInterrupt, would be printed and dropped.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
# For a C library that is older than the system call.
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}.get(platform.machine())


class Span(ctypes.Array[ctypes.c_ubyte]):
    """Exports the memory at an address. It lives exactly as long as some view of it does."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 46  # One type for all sizes: making a type for each costs more than a small item.
    owner: object


def span_at(address: int, owner: object) -> Span:
    span = Span.from_address(address)
    span.owner = owner
    return span


def view_of(span: Span, size: int) -> memoryview:
    return memoryview(span).cast("B")[:size]


class Mapping:
    """A shared mapping of a whole file, which lasts as long as this object."""

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        # Python's `mmap` of the file would keep a descriptor open. So it only reserves the addresses, which
        # it later unmaps, and the file is mapped over them.
        self._reserved = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._reserved))
        flags = mmap.MAP_SHARED | _MAP_FIXED | getattr(mmap, "MAP_POPULATE", 0)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(self.address, self.size, access, flags, descriptor, 0) != self.address:
            raise _last_error(f"Cannot map {self.size} bytes of shared memory")


def shared_file(size: int) -> io.FileIO:
    """A nameless file in memory. It calls libc, since some Pythons (conda-forge's) lack `os.memfd_create`."""
    if hasattr(_libc, "memfd_create"):
        descriptor = _libc.memfd_create(b"safeloader", _MFD_CLOEXEC)
    elif sys.platform == "linux" and _SYS_MEMFD_CREATE:
        descriptor = _libc.syscall(_SYS_MEMFD_CREATE, b"safeloader", _MFD_CLOEXEC)
    else:
        raise OSError(errno.ENOSYS, "This system has no memfd_create")
    if descriptor < 0:
        raise _last_error("Cannot create shared memory")
    file = io.FileIO(descriptor, "r+")
    try:
        # Reserving the pages turns a lack of them into an error here, not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size)
    except BaseException:
        file.close()
        raise
    return file


def release_memory() -> None:
    """Give the system the memory that this process has freed, which glibc would otherwise keep."""
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _last_error(what: str) -> OSError:
    return OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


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
