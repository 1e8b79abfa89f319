"""Give `torch.utils.data.get_worker_info()` another answer while a dataset's code runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import worker as torch_worker

_lock = threading.Lock()
_blocks: list[answering] = []  # Those that are running, in any thread.
_torchs_own: Any = None


class WorkerInfo:
    """Has the fields of torch's. torch keeps one answer for all threads, so each is led to its own here."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_fields", ()):
            raise AttributeError(name)
        blocks, thread = _blocks[::-1], threading.get_ident()
        if not blocks:
            return self._fields[name]
        block = next((each for each in blocks if each.thread == thread), blocks[0])
        if name == "num_workers" and block.on_count:
            block.on_count()
        return block.info._fields[name]

    def __repr__(self) -> str:
        return f"WorkerInfo({', '.join(f'{name}={value!r}' for name, value in self._fields.items())})"


def worker_info(count: int, index: int, seed: int, dataset: Any) -> WorkerInfo:
    fields = {"id": index, "num_workers": count, "seed": seed, "dataset": dataset}
    return WorkerInfo({**fields, "rng": None, "worker_method": "multiprocessing"})


class answering:
    """In this block `get_worker_info()` returns `info`. Blocks of several threads may end in any order.

    `on_count` is called whenever `num_workers` is read.
    """

    __slots__ = ("info", "on_count", "thread")

    def __init__(self, info: WorkerInfo, on_count: Callable[[], object] | None = None) -> None:
        self.info, self.on_count = info, on_count

    def __enter__(self) -> None:
        global _torchs_own
        self.thread = threading.get_ident()
        with _lock:
            if not _blocks:
                _torchs_own = torch_worker._worker_info
            _blocks.append(self)
            torch_worker._worker_info = self.info  # type: ignore[assignment]

    def __exit__(self, *error: object) -> None:
        with _lock:
            _blocks.remove(self)
            torch_worker._worker_info = _blocks[-1].info if _blocks else _torchs_own  # type: ignore[assignment]


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.Lock()
    if _blocks:
        torch_worker._worker_info = _torchs_own
        _blocks.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
