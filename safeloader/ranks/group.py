"""Messages among the ranks, on the loader's own gloo group.

Every exchange starts with the same collective, whatever it is about. So a rank that has fallen out of step
is noticed and named, where a mismatch of collectives would hang.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import accumulate
from time import monotonic
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safeloader.errors import RankError
from safeloader.ranks.rendezvous import Absence, connect, named

# gloo's own all-gather is a ring, with a step for each rank and a message for each pair of ranks. Larger
# groups gather on their first rank, which broadcasts along a tree.
RING_RANKS = 4
_STEP = timedelta(milliseconds=100)  # A wait inside torch does not see Ctrl-C.


class Collective:
    """An exchange of bytes that can be waited for in short steps. It owns the tensors that gloo works on."""

    _works: list[Any]
    _received: torch.Tensor
    _sizes: Sequence[int]

    @property
    def is_running(self) -> bool:
        return not all(work.is_completed() for work in self._works)

    def wait(self) -> bool:
        """Wait for a moment. True once it is complete; a RuntimeError if a connection has failed."""
        for work in self._works:
            with contextlib.suppress(RuntimeError):  # Its way of saying "not yet".
                work.wait(_STEP)
            if not work.is_completed():
                return False
            work.wait()
        return True

    def abandon(self) -> None:
        """Let go of the group."""

    def result(self) -> list[bytes]:
        """What each rank sent."""
        starts = accumulate(self._sizes, initial=self._received.data_ptr())
        return [ctypes.string_at(start, size) for start, size in zip(starts, self._sizes, strict=False)]


class AllGather(Collective):
    """Every rank must give the same `width`, to which its data is padded with spaces."""

    def __init__(self, group: Any, data: bytes, width: int, *, listens: bool = True) -> None:
        assert len(data) <= width
        rank, size = group.rank(), group.size()
        self._sizes = [width] * size
        self._sent = _tensor(data.ljust(width))
        self._received = torch.full((size, width), ord(" "), dtype=torch.uint8, device="cpu")
        self._relay: Any = None  # The group, while this rank has yet to broadcast on it.
        if size <= RING_RANKS:
            self._works = [group.allgather([list(self._received)], [self._sent])]
            return
        self._gathered = self._received if listens or rank else self._received.clone()
        rows = [] if rank else [list(self._gathered)]
        self._works = [group.gather(rows, [self._sent], _from_first(dist.GatherOptions()))]
        if rank == 0 and listens:
            self._relay = group
        else:
            self._received[rank] = self._sent
            self._broadcast(group)

    def wait(self) -> bool:
        if self._relay is not None and super().wait():
            group, self._relay = self._relay, None
            self._broadcast(group)
        return self._relay is None and super().wait()

    def abandon(self) -> None:
        self._relay = None

    def _broadcast(self, group: Any) -> None:
        self._works.append(group.broadcast([self._received], _from_first(dist.BroadcastOptions())))


class AllToAll(Collective):
    """Sends each rank its parcel. `sizes` are those of the parcels that this rank will get."""

    def __init__(self, group: Any, parcels: Sequence[bytes], sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._sent = _tensor(b"".join(parcels))
        self._received = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        splits = list(sizes), list(map(len, parcels))
        self._works = [group.alltoall_base(self._received, self._sent, *splits, dist.AllToAllOptions())]


def _tensor(data: bytes) -> torch.Tensor:
    """With memory of its own: to free a Python buffer, one of gloo's threads would need the GIL."""
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _from_first(options: Any) -> Any:
    options.rootRank = 0
    return options


C = TypeVar("C", bound=Collective)

_HEADER_BYTES = 64
_FAILURE = -1  # In place of a length. A rank that failed does not stay to agree on the second round's.
_ERROR_BYTES = 640
_FAREWELL_SECONDS = 0.3
_LOOK_UP_SECONDS = 1

EPOCH, SEED, ITEMS, FAILED = "began a new epoch", "seeded an epoch", "was reading an epoch", "failed"
MARKS, PASSING = "was sharing its position", "was passing items to other ranks"


class Ranks:
    """This rank's connection to the other data-parallel ranks. Making it waits for them.

    Args:
        members: Their ranks in the job. None for a process that is on its own, and needs no process group.
        timeout: Seconds to wait for them in an exchange.
        first_timeout: Seconds to wait for them now, if that is less.
    """

    def __init__(
        self, members: Sequence[int] | None, timeout: float = 0, first_timeout: float | None = None
    ) -> None:
        self.group: Any = None
        self.rank = members.index(dist.get_rank()) if members else 0
        self.size = len(members) if members else 1
        self.has_outsiders = members is not None and self.size < dist.get_world_size()
        self.occasion: str | None = None  # What parallel groups call the current epoch.
        self._members = members or [0]
        self._timeout = timeout
        self._world = weakref.ref(dist.group.WORLD) if members else None
        self._recent: deque[Collective] = deque(maxlen=3)  # gloo's threads may still hold their tensors.
        self._posted = 0
        self._unfinished: tuple[AllGather, bytes | None] | None = None  # And the text for a second round.
        self._broken: str | None = None
        self._pid = os.getpid()
        if self.size > 1:
            # gloo's own timeout comes after ours, which can say who is missing.
            self.group, self._store = connect(
                self._members, min(first_timeout or timeout, timeout), timeout + 5
            )
            self._absence = Absence(self._store, self.rank)

    def __del__(self) -> None:
        if self.group is not None:
            self.close()

    @property
    def is_outdated(self) -> bool:
        """Whether the job's process group has been destroyed since, and maybe made again."""
        return self._world is not None and not (dist.is_initialized() and self._world() is dist.group.WORLD)

    def named(self, ranks: Iterable[int]) -> str:
        """These ranks of the group, by their numbers in the job."""
        return named(self._members[rank] for rank in ranks)

    def exchange(self, activity: str, content: Any) -> list[Any]:
        """Give `content`, which is JSON of any size, to every rank, and return what each of them gave."""
        if self.size == 1:
            return [content]
        text = json.dumps([activity, content], separators=(",", ":")).encode()
        with self._in_touch(activity):
            if self._unfinished:  # Ctrl-C ended the wait, and the other ranks still count on this one.
                self._finish()
            header = text if len(text) <= _HEADER_BYTES else b"%d" % len(text)
            self._unfinished = self._post(AllGather(self.group, header, _HEADER_BYTES)), text
            messages = self._finish()
        for rank, message in enumerate(messages):
            if message and message[0] == FAILED:
                raise RankError(f"The loader on {self.named([rank])} raised {message[1]}")
        for rank, (theirs, _) in enumerate(messages):
            if theirs != activity:
                raise RankError(
                    f"The ranks are out of step: {self.named([rank])} {theirs} while "
                    f"{self.named([self.rank])} {activity}. Every rank must leave the loop at the same item, "
                    "and call iter() as often."
                )
        return [what for _, what in messages]

    def pass_around(self, parcels: Sequence[bytes]) -> list[bytes]:
        """Give each rank its parcel, and return the one that each had for this rank."""
        if self.size == 1:
            return list(parcels)
        try:
            self.exchange(PASSING, None)
            with self._in_touch(PASSING):
                sizes = [len(parcel).to_bytes(8, "little") for parcel in parcels]
                sizes = self._await(self._post(AllToAll(self.group, sizes, [8] * self.size)))
                coming = [int.from_bytes(size, "little") for size in sizes]
                return self._await(self._post(AllToAll(self.group, parcels, coming)))
        except RankError:
            raise
        except BaseException:
            self._broken = f"This loader was interrupted while it {PASSING}. Make a new one on every rank."
            raise

    @contextlib.contextmanager
    def announcing_errors(self) -> Iterator[None]:
        """Tell the other ranks of an error in the block, which they would otherwise wait out."""
        try:
            yield
        except Exception as error:
            self.announce(error)
            raise

    def announce(self, error: BaseException) -> None:
        """Take this rank's part in the next exchange, to say that it has failed. It hardly waits."""
        if self.size == 1 or self._broken or self._unfinished or isinstance(error, RankError):
            return
        text = f"{type(error).__name__}: {error}"
        while len(json.dumps(text)) > _ERROR_BYTES - 20:  # A traceback has its cause at the end.
            text = f"{text[:100]} ... {text[-min(len(text) // 2, 400) :]}" if len(text) > 250 else text[:45]
        deadline = monotonic() + _FAREWELL_SECONDS
        with contextlib.suppress(RuntimeError, ValueError):
            self._post(AllGather(self.group, b"%d" % _FAILURE, _HEADER_BYTES, listens=False))
            message = json.dumps([FAILED, text]).encode()
            last = self._post(AllGather(self.group, message, _ERROR_BYTES, listens=False))
            while not last.wait() and monotonic() < deadline:
                pass

    def close(self) -> None:
        group, self.group = self.group, None
        self._broken = "The loader has been shut down."
        for collective in self._recent:
            collective.abandon()
        if self._pid != os.getpid() or any(collective.is_running for collective in self._recent):
            # Freeing the group would wait for threads that a fork left behind, or for an exchange that a
            # peer may never join.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((group, self._store) if group else None))
        # In this order. Freeing the group joins its threads while holding the GIL, and a thread that was
        # left with the last reference to a tensor would need the GIL to free it.
        del group
        self._recent.clear()
        self._unfinished = None

    @contextlib.contextmanager
    def _in_touch(self, activity: str) -> Iterator[None]:
        if self._broken:
            raise RankError(self._broken)
        try:
            yield
        except (RuntimeError, ValueError, _Late) as error:
            self._broken = (
                f"{self.named([self.rank]).capitalize()} {activity} and lost touch with the other ranks. "
                f"One of them has died, stalled, or left the loop alone: {error}"
            )
            self._absence.give_up(f"{error} (as {self.named([self.rank])} found)")
            raise RankError(self._broken) from error

    def _post(self, collective: C) -> C:
        self._recent.append(collective)
        self._posted += 1
        return collective

    def _finish(self) -> list[Any]:
        """A header is the message itself, or else its length, and then a second round carries it."""
        messages: list[Any] = []
        while self._unfinished:
            collective, text = self._unfinished
            messages = json.loads(b"[%b]" % b",".join(row.strip() or b"0" for row in self._await(collective)))
            lengths = [message for message in messages if isinstance(message, int)]
            if text is None or not lengths:
                self._unfinished = None
            elif _FAILURE in lengths:
                self._unfinished = self._post(AllGather(self.group, b"", _ERROR_BYTES)), None
            else:
                self._unfinished = self._post(AllGather(self.group, text, max(lengths))), None
        return messages

    def _await(self, collective: Collective) -> list[bytes]:
        start, looked = monotonic(), 0.0
        while not collective.wait():
            waited = monotonic() - start
            if waited > self._timeout:
                missing = self._absence.missing(self._posted, self.size)
                absent = f" from {self.named(missing)}" if missing else ""
                raise _Late(f"no answer{absent} within the timeout of {self._timeout:g} seconds")
            if waited > looked + min(_LOOK_UP_SECONDS, self._timeout / 4):
                looked = waited
                if reason := self._absence.keep_waiting(self._posted):
                    raise _Late(reason)
        return collective.result()


class _Late(TimeoutError):
    """Unlike a TimeoutError from the user's signal handler, it breaks the group."""


def destroy_group(group: Any) -> None:
    # `destroy_process_group()` has already taken every group with it.
    if group is not None and dist.is_initialized():
        with contextlib.suppress(ValueError, RuntimeError):
            dist.destroy_process_group(group)
