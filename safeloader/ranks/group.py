"""Messages among the ranks, on the service's own gloo group.

Every exchange starts with the same collective, whatever it is about. So a rank that has fallen out of step
is noticed and named, where a mismatch of collectives would hang.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections import deque
from time import monotonic
from typing import Any

import torch.distributed as dist

from safeloader.errors import RankError
from safeloader.ranks.collective import AllGather

_HEADER_BYTES = 64
_FAILURE = -1  # In place of a length. A rank that failed does not stay to agree on the second round's.
_ERROR_BYTES = 640
_FAREWELL_SECONDS = 0.3

EPOCH, SEED, ITEMS, FAILED = "began a new epoch", "seeded an epoch", "was reading an epoch", "failed"
MARKS = "was sharing its position"


class Ranks:
    """This rank's connection to the other data-parallel ranks."""

    def __init__(self, group: Any, timeout: float) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._group = group
        self._timeout = timeout
        self._recent: deque[AllGather] = deque(maxlen=4)  # gloo's threads may still hold their tensors.
        self._unfinished: tuple[AllGather, bytes | None] | None = None  # And the text for a second round.
        self._broken: str | None = None

    def exchange(self, activity: str, content: Any) -> list[Any]:
        """Give `content`, which is JSON of any size, to every rank, and return what each of them gave."""
        if self.size == 1:
            return [content]
        if self._broken:
            raise RankError(self._broken)
        text = json.dumps([activity, content], separators=(",", ":")).encode()
        try:
            if self._unfinished:  # Ctrl-C ended the wait, and the other ranks still count on this one.
                self._finish()
            header = text if len(text) <= _HEADER_BYTES else b"%d" % len(text)
            self._unfinished = self._post(header, _HEADER_BYTES), text
            messages = self._finish()
        except (RuntimeError, ValueError, TimeoutError) as error:
            self._broken = (
                f"Rank {self.rank} {activity} and lost touch with the other ranks. One of them has died, "
                f"stalled, or left the loop alone: {error}"
            )
            raise RankError(self._broken) from error
        for rank, message in enumerate(messages):
            if message and message[0] == FAILED:
                raise RankError(f"The loader on rank {rank} raised {message[1]}")
        for rank, (theirs, _) in enumerate(messages):
            if theirs != activity:
                raise RankError(
                    f"The ranks are out of step: rank {rank} {theirs} while rank {self.rank} {activity}. "
                    "Every rank must leave the loop at the same item, and call iter() as often."
                )
        return [what for _, what in messages]

    def announce(self, error: BaseException) -> None:
        """Take this rank's part in the next exchange, to say that it has failed. It hardly waits."""
        if self.size == 1 or self._broken or self._unfinished or isinstance(error, RankError):
            return
        text = f"{type(error).__name__}: {error}"
        while len(json.dumps(text)) > _ERROR_BYTES - 20:  # A traceback has its cause at the end.
            text = f"{text[:100]} ... {text[-min(len(text) // 2, 400) :]}" if len(text) > 250 else text[:45]
        deadline = monotonic() + _FAREWELL_SECONDS
        with contextlib.suppress(RuntimeError, ValueError):
            self._post(b"%d" % _FAILURE, _HEADER_BYTES, listens=False)
            last = self._post(json.dumps([FAILED, text]).encode(), _ERROR_BYTES, listens=False)
            while not last.wait() and monotonic() < deadline:
                pass

    def close(self) -> None:
        group, self._group = self._group, None
        self._broken = "The loader has been shut down."
        for collective in self._recent:
            collective.abandon()
        if any(collective.is_running for collective in self._recent):
            # Freeing the group would wait for that exchange, which a peer may never join.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        destroy_group(group)
        # In this order. Freeing the group joins its threads while holding the GIL, and a thread that was
        # left with the last reference to a tensor would need the GIL to free it.
        del group
        self._recent.clear()
        self._unfinished = None

    def _post(self, data: bytes, width: int, *, listens: bool = True) -> AllGather:
        self._recent.append(AllGather(self._group, data, width, listens=listens))
        return self._recent[-1]

    def _finish(self) -> list[Any]:
        """A header is the message itself, or else its length, and then a second round carries it."""
        deadline = monotonic() + self._timeout
        messages: list[Any] = []
        while self._unfinished:
            collective, text = self._unfinished
            while not collective.wait():
                if monotonic() > deadline:
                    raise TimeoutError(f"no answer within the service's timeout of {self._timeout} seconds")
            messages = json.loads(b"[%b]" % b",".join(row.strip() or b"null" for row in collective.result()))
            lengths = [message for message in messages if isinstance(message, int)]
            if text is None or not lengths:
                self._unfinished = None
            elif _FAILURE in lengths:
                self._unfinished = self._post(b"", _ERROR_BYTES), None
            else:
                self._unfinished = self._post(text, max(lengths)), None
        return messages


def destroy_group(group: Any) -> None:
    # `destroy_process_group()` has already taken every group with it.
    if group is not None and dist.is_initialized():
        with contextlib.suppress(ValueError, RuntimeError):
            dist.destroy_process_group(group)
