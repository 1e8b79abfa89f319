"""Messages among the ranks, on the service's own gloo group.

Every exchange is the same collective, whatever it is about. So a rank that has fallen out of step
is noticed and named, where a mismatch of collectives would hang.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
from collections import deque
from datetime import timedelta
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist

from safeloader.errors import RankError

_MESSAGE_BYTES = 1024
_ERROR_BYTES = 600
_LOOK_UP = timedelta(milliseconds=100)  # A wait inside torch does not see Ctrl-C.
_FAREWELL_SECONDS = 0.3

EPOCH, SEED, ITEMS, FAILED = "began a new epoch", "seeded an epoch", "was reading an epoch", "failed"


class Ranks:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._group = group
        self._timeout = timeout
        self._recent: deque[tuple[Any, ...]] = deque(maxlen=8)  # Each exchange's work and tensors.
        self._broken: str | None = None

    def exchange(self, activity: str, content: Any) -> list[Any]:
        """Give `content` to every rank, and return what each of them gave."""
        if self.size == 1:
            return [content]
        if self._broken:
            raise RankError(self._broken)
        try:
            work, received = self._post(activity, content)
            if not self._wait(work, self._timeout):
                raise TimeoutError(f"no answer within the service's timeout of {self._timeout} seconds")
            work.wait()
        except (RuntimeError, ValueError, TimeoutError) as error:
            self._broken = (
                f"Rank {self.rank} {activity} and lost touch with the other ranks. One of them has died, "
                f"stalled, or left the loop alone: {error}"
            )
            raise RankError(self._broken) from error
        messages = [json.loads(ctypes.string_at(each.data_ptr())) for each in received]
        for rank, (theirs, what) in enumerate(messages):
            if theirs == FAILED:
                raise RankError(f"The loader on rank {rank} raised {what}")
        for rank, (theirs, _) in enumerate(messages):
            if theirs != activity:
                raise RankError(
                    f"The ranks are out of step: rank {rank} {theirs} while rank {self.rank} {activity}. "
                    "Every rank must leave the loop at the same item, and call iter() as often."
                )
        return [what for _, what in messages]

    def announce(self, error: BaseException) -> None:
        """Take this rank's part in the next exchange, to say that it has failed."""
        if self.size == 1 or self._broken or isinstance(error, RankError):
            return
        text = f"{type(error).__name__}: {error}"
        while len(json.dumps(text)) > _ERROR_BYTES:  # A traceback has its cause at the end.
            text = f"{text[:100]} ... {text[-min(len(text) // 2, 400) :]}" if len(text) > 250 else text[:45]
        with contextlib.suppress(RuntimeError, ValueError):
            self._wait(self._post(FAILED, text)[0], _FAREWELL_SECONDS)

    def close(self) -> None:
        group, self._group = self._group, None
        self._broken = "The loader has been shut down."
        if not all(work.is_completed() for work, *_ in self._recent):
            # Freeing the group would wait for that exchange, which a peer may never join.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        destroy_group(group)
        # In this order. Freeing the group joins its threads while holding the GIL, and a thread that was
        # left with the last reference to a tensor would need the GIL to free it.
        del group
        self._recent.clear()

    def _post(self, activity: str, content: Any) -> tuple[Any, list[torch.Tensor]]:
        data = bytearray(json.dumps([activity, content]).encode().ljust(_MESSAGE_BYTES, b"\0"))
        assert data[-1] == 0, "a message must fit, or the collective would differ between ranks"
        received = list(torch.zeros(self.size, _MESSAGE_BYTES, dtype=torch.uint8, device="cpu"))
        sent = torch.frombuffer(data, dtype=torch.uint8).clone()
        work = dist.all_gather(received, sent, group=self._group, async_op=True)
        self._recent.append((work, sent, received))
        return work, received

    def _wait(self, work: Any, seconds: float) -> bool:
        deadline = monotonic() + seconds
        while not work.is_completed() and monotonic() < deadline:
            with contextlib.suppress(RuntimeError):  # Its way of saying "not yet".
                work.wait(_LOOK_UP)
        return bool(work.is_completed())


def destroy_group(group: Any) -> None:
    # `destroy_process_group()` has already taken every group with it.
    if group is not None and dist.is_initialized():
        with contextlib.suppress(ValueError, RuntimeError):
            dist.destroy_process_group(group)
