"""Raw memory: shared files and their mappings, views that keep their owner alive, and freeing the heap.

Nothing here has a finalizer written in Python. An exception that a signal handler raises inside one, such as
KeyboardInterrupt, would be printed and dropped.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import io
import mmap
import os
import platform
import sys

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
