"""Give `torch.utils.data.get_worker_info()` another answer for a while."""

from __future__ import annotations

import os
import threading
from typing import Any

from torch.utils.data._utils import worker as torch_worker

_lock = threading.Lock()
_answers: list[Any] = []  # What torch had, and then the answer of each block that is running.


class answering:
    """In this block `get_worker_info()` returns `info`. Blocks of several threads may end in any order."""

    __slots__ = ("_info",)

    def __init__(self, info: Any) -> None:
        self._info = info

    def __enter__(self) -> None:
        with _lock:
            if not _answers:
                _answers.append(torch_worker._worker_info)
            _answers.append(self._info)
            torch_worker._worker_info = self._info

    def __exit__(self, *error: object) -> None:
        with _lock:
            _answers.remove(self._info)
            torch_worker._worker_info = _answers[-1] if len(_answers) > 1 else _answers.pop()


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.Lock()
    if _answers:
        torch_worker._worker_info = _answers[0]
        _answers.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
