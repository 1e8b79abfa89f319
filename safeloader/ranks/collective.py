"""Collectives of bytes on a gloo group, which can be waited for in short steps."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

# gloo's own all-gather is a ring, with a step for each rank and a message for each pair of ranks. Larger
# groups gather on their first rank, which broadcasts along a tree.
RING_RANKS = 4
_STEP = timedelta(milliseconds=100)  # A wait inside torch does not see Ctrl-C.


class Collective:
    """It starts when it is made, and owns the tensors that gloo's threads work on."""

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
