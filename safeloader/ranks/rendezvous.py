"""Connect the data-parallel ranks by a gloo group of their own, in which no other rank takes part.

The first rank opens a session under a random name, and gloo exchanges its addresses under that name. So
what a killed job left in torchrun's store is never read. A session has one outcome, which is set once:
all ranks came, or one of them gave up. A session that had its outcome before a rank came is an old one.
"""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from time import monotonic
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.distributed_c10d import _get_default_store

from safeloader.errors import RankError, warn_user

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


_ALL_CAME = "all came"
_WARN_SECONDS = 60
_CONNECT_SECONDS = 10  # What connecting may take, at the least, once all ranks have come.
_POLLS_PER_SECOND = 2000  # By all ranks together.


def connect(members: Sequence[int], wait: float, timeout: float) -> tuple[Any, JobStore]:
    """The group and its session's store. Ranks get `wait` seconds to come, and `timeout` for a collective."""
    rendezvous = _Rendezvous(members)
    try:
        store = rendezvous.meet(wait)
    except RankError:
        raise
    except RuntimeError as error:
        raise RankError(
            f"Rank {dist.get_rank()} was waiting for the other ranks to call iter(loader), and lost the "
            f"job's store, which rank 0 or torchrun serves: {error}"
        ) from error
    return _make_group(store, members, max(wait, _CONNECT_SECONDS), timeout), store


class _Rendezvous:
    def __init__(self, members: Sequence[int]) -> None:
        self._members = members
        self._me = dist.get_rank()
        self._store = JobStore(f"safeloader/{hashlib.sha256(repr(list(members)).encode()).hexdigest()[:16]}/")
        self._seen: str | None = None  # The latest session.
        self._joined: str | None = None

    def meet(self, seconds: float) -> JobStore:
        try:
            outcome = self._await_outcome(seconds) or self._give_up(
                f"Rank {self._me} waited {seconds:g} seconds, and {self._absence()}"
            )
        except (KeyboardInterrupt, Warning):
            with contextlib.suppress(RuntimeError):
                self._give_up(f"Rank {self._me} was interrupted while it waited for the others to start.")
            raise
        if outcome != _ALL_CAME:
            raise RankError(outcome)
        return JobStore(f"{self._store.prefix}{self._joined}/gloo/")

    def _await_outcome(self, seconds: float) -> str | None:
        store, start, warned = self._store, monotonic(), False
        leads = self._me == self._members[0]
        if leads:
            store.set("session", secrets.token_hex(8))
        for _ in polling(max(0.05, len(self._members) / _POLLS_PER_SECOND)):
            if outcome := self._joined and store.read(f"{self._joined}/outcome"):
                return outcome
            self._join_latest()
            if leads and store.check([f"{self._joined}/came/{rank}" for rank in self._members]):
                return store.claim(f"{self._joined}/outcome", _ALL_CAME)
            if monotonic() - start > seconds:
                break
            if monotonic() - start > _WARN_SECONDS and not warned:
                warned = True
                warn_user(f"Rank {self._me} is still waiting: {self._absence()}")
        return None

    def _join_latest(self) -> None:
        session = self._store.read("session") or "none"
        if session != self._seen:
            is_open = session != "none" and not self._store.check([f"{session}/outcome"])
            self._seen, self._joined = session, session if is_open else None
            self._store.set(self._key(self._me), "1")

    def _key(self, rank: int) -> str:
        return f"{self._seen}/{'came' if self._joined else 'came before the next'}/{rank}"

    def _absence(self) -> str:
        missing = [rank for rank in self._members if not self._store.check([self._key(rank)])]
        return (
            f"{named(missing or self._members[:1])} did not call iter(loader). Every rank of the group must. "
            "For a loader that only some ranks read, pass their group as process_group=."
        )

    def _give_up(self, reason: str) -> str:
        return self._store.claim(f"{self._joined}/outcome", reason) if self._joined else reason


def _make_group(store: JobStore, members: Sequence[int], wait: float, timeout: float) -> Any:
    """In a thread, because gloo's constructor sees neither a deadline nor Ctrl-C."""
    rank = members.index(dist.get_rank())
    made: list[Any] = []

    def construct() -> None:
        try:
            made.append(dist.ProcessGroupGloo(store, rank, len(members), timedelta(seconds=timeout)))
        except Exception as error:
            made.append(error)

    thread = threading.Thread(target=construct, name="safeloader-connect", daemon=True)
    thread.start()
    try:
        thread.join(wait)
    finally:
        store.cancelled = not made
    result = made.pop() if made else TimeoutError(f"no connection within {wait:g} seconds")
    if isinstance(result, Exception):
        raise RankError(
            f"The ranks have all called iter(loader), but rank {members[rank]} could not connect to the "
            f"others over gloo ({result}). On several hosts, set GLOO_SOCKET_IFNAME to the network "
            "interface that joins them."
        ) from result
    return result
