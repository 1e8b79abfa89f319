"""Raw memory as memoryviews that keep their owner alive."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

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
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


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
    """A shared mapping of a file. Python's `mmap` would keep a descriptor open for each."""

    def __init__(self, descriptor: int, size: int) -> None:
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        self.address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"Cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
        self.size = size
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
