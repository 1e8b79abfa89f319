"""The job's key-value store, through which ranks reach one another without a collective."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

_MOST_NAMED = 16


class JobStore(dist.Store):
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
