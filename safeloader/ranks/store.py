"""The job's key-value store, through which ranks reach one another without a collective."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch._C._distributed_c10d import Store
from torch.distributed.distributed_c10d import _get_default_store

_MOST_NAMED = 16


class JobStore(Store):
    """The keys under `prefix` in the default process group's store.

    It holds no reference to that store. One that outlived `destroy_process_group()` would keep the old
    server on its port, and the next `init_process_group()` would read the old addresses there.
    """

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix
        self.cancelled = False

    def set(self, key: str, value: Any) -> None:
        _get_default_store().set(self.prefix + key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return _get_default_store().get(self.prefix + key)

    def check(self, keys: list[str]) -> bool:
        return _get_default_store().check([self.prefix + key for key in keys])

    def wait(self, keys: list[str], timeout: object = None) -> None:
        """Until `cancelled`. It polls, because the store's own wait would block its other users."""
        for _ in polling():
            if self.check(keys):
                return
            if self.cancelled:
                raise RuntimeError("The wait for another rank's address was given up.")

    def read(self, key: str) -> str | None:
        return self.get(key).decode() if self.check([key]) else None

    def replace(self, key: str, old: str, new: str) -> str:
        """Set the key if its value is `old`, or it has none and `old` is empty. Returns its value."""
        return _get_default_store().compare_set(self.prefix + key, old, new).decode()

    def claim(self, key: str, value: str) -> str:
        """The value of the first rank to claim this key."""
        return self.replace(key, "", value)


class Absence:
    """What ranks that wait long in a collective tell one another, since gloo says nothing.

    Only a rank's neighbours in the collective see its connections close, and none sees who is late.
    """

    def __init__(self, store: JobStore, rank: int) -> None:
        self._store: JobStore | None = store  # None once it has gone, with the rank that served it.
        self._rank = rank
        self._said = -1

    def keep_waiting(self, collective: int) -> str | None:
        """Say that this rank has come to that collective. Returns why another has given up, if one has."""
        with self._reachable():
            if self._store and self._said != collective:
                self._said = collective
                self._store.set(f"waits/{self._rank}", str(collective))
            return self._store.read("given up") if self._store else None
        return None

    def missing(self, collective: int, size: int) -> list[int]:
        with self._reachable():
            if store := self._store:
                others = (rank for rank in range(size) if rank != self._rank)
                return [rank for rank in others if store.read(f"waits/{rank}") != str(collective)]
        return []

    def give_up(self, reason: str) -> None:
        with self._reachable():
            if self._store:
                self._store.claim("given up", reason)

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError):
            self._store = None


def polling(longest: float = 0.05) -> Iterator[None]:
    """Yields for ever, after pauses that grow to `longest` seconds."""
    pause = 0.0005
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.3, longest)


def named(ranks: Iterable[int]) -> str:
    """Such as "ranks 1, 2"."""
    listed: Sequence[int] = list(ranks)
    more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return f"rank{'s' if len(listed) > 1 else ''} {', '.join(map(str, listed[:_MOST_NAMED]))}{more}"
