"""A lock between processes that dies with its holder and leaves no file behind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from safeloader.errors import warn_user


@contextlib.contextmanager
def locked(path: str, seconds: float) -> Iterator[int | None]:
    """Gives the lock file's descriptor, or None after `seconds` or where the file system has no locks.

    So it only saves work, and what it guards must be right without it.
    """
    descriptor = _acquire(path, seconds)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have the descriptor too.
            os.close(descriptor)


def _acquire(path: str, seconds: float) -> int | None:
    deadline, pause = time.monotonic() + seconds, 0.001
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Otherwise the last holder removed the file after we had opened it.
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    cleanup.pop_all()
                    return descriptor
            except (BlockingIOError, FileNotFoundError):
                pass
            except OSError:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                return None
        if time.monotonic() >= deadline:
            warn_user(f"Another process has held {path} for {seconds:g} s, so this one does the work itself.")
            return None
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
