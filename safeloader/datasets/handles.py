"""How a pipeline holds a user's dataset: each copy has a dataset object of its own, over the same data."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.utils.data import ChainDataset, ConcatDataset, StackDataset, Subset

from safeloader.datasets.hugging_face import is_streaming
from safeloader.execution.state.snapshots import snapshot_of
from safeloader.isolation.arrays import is_array, is_read_only
from safeloader.isolation.generators import global_generators, is_generator
from safeloader.upstream.api import DATAPIPE_TYPES

_FEW_ITEMS = 1000
_FEW_BYTES = 1 << 16
_DEPTH = 6
_LIBRARIES = {"datasets", "pandas", "pyarrow", "torch", *sys.stdlib_module_names}
_WRAPPERS = (Subset, ConcatDataset, ChainDataset, StackDataset)


class Handle:
    """A dataset inside a stage. The loader's deep copy stops here, so the data is never duplicated."""

    def __init__(self, held: Any) -> None:
        self.dataset = held

    def __deepcopy__(self, memo: dict[int, Any]) -> Handle:
        if id(self.dataset) not in memo:  # As it is if it was passed in `share=`.
            reorders = isinstance(self.dataset, Iterable) and not hasattr(self.dataset, "__len__")
            reorders |= isinstance(self.dataset, torch.utils.data.IterableDataset)
            reorders |= any(with_epochs(self.dataset))
            memo[id(self.dataset)] = _Outline(reorders).copy(self.dataset, _DEPTH)
        return type(self)(memo[id(self.dataset)])

    def set_dataset_epoch(self, epoch: int) -> None:
        if not is_streaming(self.dataset):  # Each of its passes reads a view, which gets the epoch.
            for set_epoch in with_epochs(self.dataset):
                set_epoch(epoch)

    def catch_up(self, epoch: int) -> None:
        """Before a first epoch: a `set_epoch` that shuffles in place builds on the calls before it."""
        if not epoch or is_streaming(self.dataset) or not any(with_epochs(self.dataset)):
            return
        trial = copy.deepcopy(self)
        if trial.dataset is self.dataset:
            return
        before = snapshot_of(trial, vars(trial), ())
        trial.set_dataset_epoch(epoch)
        after = snapshot_of(trial, vars(trial), ())
        kept = ((fact, after[path]) for path, fact in before.items() if path in after)
        if any(old.value is new.value and old.summary != new.summary for old, new in kept):
            for earlier in range(epoch):
                self.set_dataset_epoch(earlier)


def has_state(dataset: Any) -> bool:
    """Whether it saves its position. A module's `state_dict` holds weights instead."""
    methods = (getattr(type(dataset), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(dataset, torch.nn.Module)


def with_epochs(dataset: Any) -> Iterator[Any]:
    """The `set_epoch` of a dataset, or else those of the datasets inside one of torch's wrappers."""
    if callable(getattr(type(dataset), "set_epoch", None)):
        yield dataset.set_epoch
    elif isinstance(dataset, _WRAPPERS):
        parts: Any = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from with_epochs(part)


class _Outline:
    """Copies the small parts that reading may change: objects, short collections and random generators.

    The rest is shared, such as rows, large arrays and open files. A dataset that `reorders` also gets its
    own long lists and index arrays, because it may shuffle them in place.
    """

    def __init__(self, reorders: bool) -> None:
        self._reorders = reorders
        self._copies: dict[int, Any] = {}
        self._global = global_generators()

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._copies:
            if not depth or id(value) in self._global:
                return value
            self._copies[id(value)] = self._duplicate(value, depth - 1)
        return self._copies[id(value)]

    def _duplicate(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if is_generator(value):
            return copy.deepcopy(value)
        if cls in (list, tuple, dict, set):
            if len(value) > _FEW_ITEMS or cls is set:
                return cls(value) if self._reorders or len(value) <= _FEW_ITEMS else value
            if cls is dict:
                return {key: self.copy(each, depth) for key, each in value.items()}
            return cls(self.copy(each, depth) for each in value)
        if cls is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if cls is partial:
            return partial(self.copy(value.func, depth), *self.copy(value.args, depth), **value.keywords)
        if is_array(value):
            indices = value.ndim == 1 and value.dtype == "int64"
            wanted = cls.__name__ == "ndarray" and not is_read_only(value)
            return value.copy() if wanted and self._may_change(value.nbytes, indices) else value
        if cls is torch.Tensor and value.layout is torch.strided and not value.is_shared():
            indices = value.ndim == 1 and value.dtype is torch.int64
            return value.detach().clone() if self._may_change(value.nbytes, indices) else value
        if not _is_plain_object(value):
            return value
        result = self._copies[id(value)] = object.__new__(cls)
        vars(result).update({name: self.copy(each, depth) for name, each in vars(value).items()})
        return result

    def _may_change(self, size: int, indices: bool) -> bool:
        return self._reorders and (indices or size <= _FEW_BYTES)


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all there is to it. One with a finalizer would close what both hold."""
    cls: Any = type(value)
    theirs = cls.__module__.partition(".")[0] in _LIBRARIES and cls not in _WRAPPERS
    return not (
        theirs
        or issubclass(cls, (*DATAPIPE_TYPES, type))
        or cls.__new__ is not object.__new__
        or hasattr(cls, "__del__")
        or not cls.__dictoffset__
        or any(vars(base).get("__slots__") for base in cls.__mro__)
    )
