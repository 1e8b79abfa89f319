"""How a pipeline holds a user's dataset or sampler: each copy has objects of its own, over the same data."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import inspect
import io
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import os
import queue
import socket
import stat
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Sampler,
    StackDataset,
    Subset,
)

from safeloader.datasets import hugging_face
from safeloader.datasets.hugging_face import is_streaming
from safeloader.graph.model import build_graph
from safeloader.graph.parts import PLAIN_TYPES, attributes_of
from safeloader.isolation.arrays import is_array, is_read_only
from safeloader.rng import global_generators, is_generator, reseed, state_of
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe

FEW_ITEMS = 1000
CONTAINERS = (list, tuple, dict, set, deque)
_FEW_BYTES = 1 << 16
_CHECKED_BYTES = 256 << 20  # A checksum of this much takes a fraction of a second.
_DEPTH = 8
_LIBRARIES = {"datasets", "numpy", "pandas", "pyarrow", "torch", *sys.stdlib_module_names}
_TORCHS_WRAPPERS = (Subset, ConcatDataset, ChainDataset, StackDataset, list, tuple, dict)
_READ_ONCE = (
    *(Iterator, queue.Queue, queue.SimpleQueue, socket.socket, multiprocessing.connection.Connection),
    *(multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue, multiprocessing.managers.BaseProxy),
)
_separated: set[int] = set()  # The processes whose inherited files have offsets of their own.
Path = tuple[Any, ...]  # Attribute names and keys.
Settings = dict[Path, tuple[Any, Any]]  # For each attribute, its value and a summary of what that holds.


class Handle:
    """A dataset inside a stage. The loader's deep copy stops here, so the data is never duplicated."""

    is_shared = False  # The script holds the very dataset, or an object in it.
    number = -1  # Among the shared ones of a pipe, by which a worker finds its changes.
    changes: Iterable[tuple[Path, Any]] = ()  # Attributes that the script has set, on their way to a worker.

    def __init__(self, held: Any) -> None:
        self.dataset = held

    def __deepcopy__(self, memo: dict[int, Any]) -> Handle:
        copier = _DatasetCopier(self.dataset, memo)
        result = type(self)(copier.copy(self.dataset, _DEPTH))
        result.is_shared = copier.met_shared or (result.dataset is self.dataset and _is_users(self.dataset))
        result.number = self.number
        return result

    def set_dataset_epoch(self, epoch: int, *, is_old: bool = False) -> None:
        if is_streaming(self.dataset):  # Each of its passes reads a copy, which gets the epoch.
            return
        for each in self.with_epochs(is_old):
            each.set_epoch(epoch)

    def with_epochs(self, is_old: bool = False) -> list[Any]:
        if is_old:  # An epoch from a format 2 state began without the calls inside the user's own wrappers.
            return list(with_epochs(self.dataset, lambda value: isinstance(value, _TORCHS_WRAPPERS)))
        return list(with_epochs(self.dataset))

    def catch_up(self, epoch: int) -> None:
        """Before a first epoch: a `set_epoch` that shuffles in place builds on the calls before it."""
        if epoch and any(in_place for _, in_place in self.changed_by_set_epoch(epoch)):
            for earlier in range(epoch):
                self.set_dataset_epoch(earlier)

    def changed_by_set_epoch(self, epoch: int) -> list[tuple[Path, bool]]:
        """The attributes that the call changes in a copy, and for each whether it does so in place."""
        if not self.with_epochs():
            return []
        with throw_away_copy(self.dataset) as (dataset, _):
            trial = type(self)(dataset)
            before = settings_of(trial)
            if dataset is not self.dataset:
                trial.set_dataset_epoch(epoch)
            after = settings_of(trial)
        return [
            (path, path in before and before[path][0] is after[path][0]) for path in changed(before, after)
        ]

    def apply_changes(self) -> None:
        holders = dict(parts(self)) if self.changes else {}
        for path, value in self.changes:
            attributes_of(holders.get(path[:-1]))[path[-1]] = value
        self.changes = ()


def handles_in(pipe: DataPipe) -> list[Handle]:
    held = (vars(stage.pipe).get("handle") for stage in build_graph(pipe).stages)
    return [each for each in held if isinstance(each, Handle)]


def has_state(dataset: Any) -> bool:
    """Whether it saves its position. A module's `state_dict` holds weights instead."""
    is_module = isinstance(dataset, torch.nn.Module)
    return _takes(dataset, "state_dict") and _takes(dataset, "load_state_dict", {}) and not is_module


def with_epochs(dataset: Any, enters: Callable[[Any], bool] = lambda value: True) -> Iterator[Any]:
    """The dataset if it has a `set_epoch`, or else the outermost datasets and samplers in it that have."""
    for _, value in parts(dataset, lambda each: enters(each) and not _takes(each, "set_epoch", 0)):
        if is_streaming(value):
            if hugging_face.is_shuffled(value) and hugging_face.keeps_its_rows(value):
                yield value
        elif _is_data_source(value) and _takes(value, "set_epoch", 0):
            yield value


def parts(root: Any, enters: Callable[[Any], bool] = lambda value: True) -> Iterator[tuple[Path, Any]]:
    """`root` and the objects that it is built from, nearest first. It does not go through rows of data."""
    pending: deque[tuple[Path, Any]] = deque([((), root)])
    seen: set[int] = set()
    while pending:
        path, value = pending.popleft()
        if type(value) in PLAIN_TYPES or id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if len(path) < _DEPTH and enters(value):
            pending += (((*path, key), each) for key, each in _members(value))


def settings_of(
    handle: Handle, enters: Callable[[Any], bool] = lambda value: True, *, large: bool = True
) -> Settings:
    """The attributes of the user's objects. Only with `large` does a change inside large data show."""
    holders = (
        (path, each) for path, each in parts(handle, enters) if _is_users(each) or each is handle.dataset
    )
    return {
        (*path, name): (value, _summary(value, large))
        for path, holder in holders
        for name, value in attributes_of(holder).items()
        if enters(holder) and (holder is not handle or name == "dataset")
    }


def changed(before: Settings, after: Settings) -> list[Path]:
    def differs(old: Any, old_summary: Any, new: Any, summary: Any) -> bool:
        return old_summary != summary or (old is not new and type(new) not in PLAIN_TYPES)

    return [path for path in after if path not in before or differs(*before[path], *after[path])]


@contextlib.contextmanager
def throw_away_copy(dataset: Any) -> Iterator[tuple[Any, str | None]]:
    """A copy to try things on, and the type of anything in it that reading would use up for the original."""
    copier = _DatasetCopier(dataset, {}, is_thrown_away=True)
    result = copier.copy(dataset, _DEPTH)
    used_up = [dataset] if result is dataset and _is_users(dataset) else []
    with contextlib.ExitStack() as stack:
        for each in copier.read_once:
            try:
                if not isinstance(each, io.IOBase):
                    used_up.append(each)
                elif not each.closed and each.readable():
                    stack.callback(each.seek, each.tell())
            except OSError:
                used_up.append(each)
        yield result, type(used_up[0]).__name__ if used_up else None


def separate_file_offsets(dataset: Any) -> None:
    """Give a forked worker its own offset in the files that it has inherited, so that it moves no other's.

    That is every file that is open only for reading, since it may be deep inside a ZipFile or a closure. One
    that is open for writing too may be a log, whose writers need one offset, unless the dataset holds it.
    """
    held = set()
    for _, each in parts(dataset):
        with contextlib.suppress(OSError, ValueError):
            held |= {each.fileno()} if isinstance(each, io.IOBase) and each.readable() else set()
    # Only once, before any thread of this process reads.
    inherited = set() if os.getpid() in _separated else set(map(int, os.listdir("/dev/fd")))
    _separated.add(os.getpid())
    for descriptor in held | inherited:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_read = flags & os.O_ACCMODE == os.O_RDONLY or descriptor in held
            if is_read and descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


class _DatasetCopier:
    """Copies the small parts that reading may change: objects, short collections and random generators.

    The rest is shared, such as rows, large arrays and open files. A dataset that may shuffle in place also
    gets its own long lists and index arrays.
    """

    def __init__(self, dataset: Any, memo: dict[int, Any], *, is_thrown_away: bool = False) -> None:
        """`memo` is that of `copy.deepcopy`. It maps what was passed in `share` to itself."""
        self.met_shared = False
        self.read_once: list[Any] = []
        is_indexed = hasattr(type(dataset), "__getitem__") and not isinstance(dataset, IterableDataset)
        self._reorders = not is_indexed or next(with_epochs(dataset), None) is not None
        self._memo, self._is_thrown_away = memo, is_thrown_away
        self._copies: dict[int, Any] = {}
        self._global = global_generators()

    def copy(self, value: Any, depth: int) -> Any:
        key = id(value)
        if type(value) in PLAIN_TYPES or key in self._global:
            return value
        if key in self._memo:
            self.met_shared |= self._memo[key] is value
            return self._memo[key]
        if key not in self._copies and depth:
            self._copies[key] = self._duplicate(value, depth - 1)
        return self._copies.get(key, value)

    def _duplicate(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if is_generator(value):
            generator = copy.deepcopy(value)
            if self._is_thrown_away:  # So that ranks whose generators differ still give the same samples.
                reseed(generator, "trial")
            return generator
        if is_streaming(value):
            return hugging_face.copy_of(value)
        if cls in CONTAINERS:
            return self._container(value, depth)
        if cls is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if cls is functools.partial:
            return cls(self.copy(value.func, depth), *self.copy(value.args, depth), **value.keywords)
        if is_array(value):
            indices = value.ndim == 1 and value.dtype == "int64"
            wanted = cls.__name__ == "ndarray" and not is_read_only(value)
            return value.copy() if wanted and self._may_change(value.nbytes, indices) else value
        if cls is torch.Tensor and value.layout is torch.strided and not value.is_shared():
            indices = value.ndim == 1 and value.dtype is torch.int64
            return value.detach().clone() if self._may_change(value.nbytes, indices) else value
        if is_copied(value) or (self._is_thrown_away and _is_plain_object(value)):
            if hasattr(cls, "__del__"):  # It would close what the original holds too.
                cls = type(cls.__name__, (cls,), {"__del__": lambda self: None})
            result = self._memo[id(value)] = object.__new__(cls)
            vars(result).update({name: self.copy(each, depth) for name, each in vars(value).items()})
            return result
        if isinstance(value, _READ_ONCE):
            self.read_once.append(value)
        return value

    def _container(self, value: Any, depth: int) -> Any:
        cls, is_short = type(value), len(value) <= FEW_ITEMS
        if cls in (set, deque) or not (is_short or _members(value)):
            return copy.copy(value) if is_short or self._reorders else value
        if cls is dict:
            return {key: self.copy(each, depth) for key, each in value.items()}
        return cls(self.copy(each, depth) for each in value)

    def _may_change(self, size: int, indices: bool) -> bool:
        return self._reorders and (indices or size <= _FEW_BYTES)


def is_copied(value: Any) -> bool:
    """Whether the loader makes its own copy of this object."""
    return _is_plain_object(value) and not hasattr(type(value), "__del__")


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all there is to it."""
    cls: Any = type(value)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return _is_users(value) and cls.__new__ is object.__new__ and not has_slots


def _is_users(value: Any) -> bool:
    """Whether it is an object of the user's, or one of torch's datasets and samplers."""
    cls: Any = type(value)
    theirs = cls.__module__.partition(".")[0] in _LIBRARIES and not cls.__module__.startswith(
        "torch.utils.data"
    )
    return not theirs and bool(cls.__dictoffset__) and not issubclass(cls, (*DATAPIPE_TYPES, type))


def _is_data_source(value: Any) -> bool:
    return _is_users(value) and (hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__"))


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """An object's attributes, or the items of a collection that is very short or begins with a dataset."""
    if type(value) not in (list, tuple, dict):
        return attributes_of(value).items() if _is_users(value) else ()
    items = value.values() if type(value) is dict else value
    first = next(iter(items), None)
    are_datasets = isinstance(first, Dataset | Sampler) or is_streaming(first)
    may_be_parts = len(value) <= FEW_ITEMS and (_is_data_source(first) or isinstance(first, io.IOBase))
    if len(value) > 32 and not (are_datasets or may_be_parts):
        return ()
    return value.items() if type(value) is dict else enumerate(value)


def _takes(value: Any, method: str, *arguments: object) -> bool:
    """Whether it has a method that can be called with just these arguments."""
    if not callable(getattr(type(value), method, None)):
        return False
    try:
        inspect.signature(getattr(value, method)).bind(*arguments)
    except TypeError:
        return False
    return True


def _summary(value: Any, large: bool) -> Any:
    """Something small that changes when `value` is changed in place."""
    if type(value) in PLAIN_TYPES:
        return type(value), value if value == value else "nan"
    if type(value) in CONTAINERS and (large or len(value) <= FEW_ITEMS):
        items = [*value, *value.values()] if type(value) is dict else value
        return hash(tuple(each if type(each) in PLAIN_TYPES else id(each) for each in items))
    if large and is_array(value) and not is_read_only(value) and value.nbytes <= _CHECKED_BYTES:
        return zlib.crc32(value.tobytes())
    if large and isinstance(value, torch.Tensor) and not (value.is_inference() or value.is_shared()):
        return value._version
    if large and is_generator(value):
        return state_of(value)
    return None
