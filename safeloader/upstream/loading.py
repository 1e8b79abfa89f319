"""What torch's DataLoader does for a dataset: collation, settings for its threads, and the worker info."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataChunk
from torch.utils.data._utils import collate as theirs
from torch.utils.data._utils import worker as torch_worker

_FORMATS = {int: ("q", torch.int64), float: ("d", torch.float64)}
_OWN_FUNCTIONS = {int: theirs.collate_int_fn, float: theirs.collate_float_fn}


def collate(batch: Any) -> Any:
    # A `DataChunk` iterates in Python, which torch would pay for once in each column.
    has_columns = type(batch) is DataChunk and batch and type(batch[0]) in (dict, tuple, list)
    functions: dict[Any, Any] = dict(theirs.default_collate_fn_map)
    for kind, function in _OWN_FUNCTIONS.items():
        if functions.get(kind) is function:  # Users may register their own.
            functions[kind] = _collate_numbers
    return theirs.collate(batch.copy() if has_columns else batch, collate_fn_map=functions)


def _collate_numbers(column: Any, *, collate_fn_map: Any = None) -> Any:
    """`torch.tensor` takes five times as long for each number as `array` does."""
    kind = int if isinstance(column[0], int) else float
    if set(map(type, column)) == {kind}:
        code, dtype = _FORMATS[kind]
        with contextlib.suppress(OverflowError):
            return torch.asarray(array(code, column), dtype=dtype, copy=True)
    return _OWN_FUNCTIONS[kind](column)


def with_callers_settings(work: Callable[[], None]) -> Callable[[], None]:
    """`work`, to be run in another thread under this one's grad mode, autocast, default device and stream."""
    variables = contextvars.copy_context()
    modes = torch.overrides._get_current_function_mode_stack()  # `torch.device(...)` is one of them.
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        each: torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
    }
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> None:
        with contextlib.ExitStack() as stack:
            if stream is not None:
                torch.cuda.set_stream(stream)  # It sets the device too.
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            for mode in modes:
                torch.overrides._push_mode(mode)
                stack.callback(torch.overrides._pop_mode)
            variables.run(work)

    return run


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
