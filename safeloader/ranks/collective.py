"""An all-gather of bytes on a gloo group, which can be waited for in short steps."""

from __future__ import annotations

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# gloo's own all-gather is a ring, with a step for each rank and a message for each pair of ranks. Larger
# groups gather on their first rank, which broadcasts along a tree.
RING_RANKS = 4
_STEP = timedelta(milliseconds=100)  # A wait inside torch does not see Ctrl-C.


class AllGather:
    """Starts at once. Every rank must give the same `width`, and no more data than that."""

    def __init__(self, group: Any, data: bytes, width: int, *, listens: bool = True) -> None:
        assert len(data) <= width
        rank, size = group.rank(), group.size()
        self._width = width
        self._sent = torch.frombuffer(bytearray(data.ljust(width)), dtype=torch.uint8).clone()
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
        if self._relay is None:
            return True
        group, self._relay = self._relay, None
        self._broadcast(group)
        return self.wait()

    def abandon(self) -> None:
        self._relay = None

    def result(self) -> list[bytes]:
        """Each rank's data, padded with spaces."""
        start, width = self._received.data_ptr(), self._width
        return [ctypes.string_at(start + row * width, width) for row in range(len(self._received))]

    def _broadcast(self, group: Any) -> None:
        self._works.append(group.broadcast([self._received], _from_first(dist.BroadcastOptions())))


def _from_first(options: Any) -> Any:
    options.rootRank = 0
    return options
