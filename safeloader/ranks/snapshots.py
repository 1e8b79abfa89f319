"""Keep an item as it was yielded, since a stage may refill the same object for the next one."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataChunk

from safeloader.errors import ConfigError

_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, type(None), range, torch.dtype, torch.Size})
# In bytes, of which a Python object counts as many as take as long to copy. This much takes about as long
# as an exchange among ranks, which is all that reading ahead saves.
_BUDGET = 1 << 20
_OBJECT = 4096


class NotCheap(Exception):
    """The item is large, or of a type that may hold anything."""


def cheap_copy(item: Any) -> Any:
    """A deep copy of small, plain data."""
    return item if type(item) in _IMMUTABLE else _Copier().copy(item)


def pack(item: Any) -> bytes:
    """The item as bytes, for `unpack` on any rank."""
    file = io.BytesIO()
    with _explained("pickled"):
        try:
            _Pickler(file, protocol=5).dump(item)
        except (pickle.PicklingError, AttributeError):  # A class or a function that has no importable name.
            return cloudpickle.dumps(item, protocol=5)  # type: ignore[no-any-return]
    return file.getvalue()


def unpack(data: bytes) -> Any:
    with _explained("unpickled"):
        return pickle.loads(data)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, TypeError, AttributeError, ImportError, RuntimeError, ValueError) as cause:
        raise ConfigError(
            f"An item has to pass from one rank to another, and cannot be {action} "
            f"({type(cause).__name__}: {cause}). End the pipeline with plain data, such as tensors, or pass "
            'uneven_ranks="drop" to leave out what the longer ranks have to spare.'
        ) from cause


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if _is_plain_tensor(value) and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(5)  # torch would pickle all that it is a slice of.
        return NotImplemented


class _Copier:
    def __init__(self) -> None:
        self._left = _BUDGET
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) not in self._copies:
            self._spend(_OBJECT)  # This also ends an item that contains itself.
            self._copies[id(value)] = self._duplicate(value)
        return self._copies[id(value)]

    def _duplicate(self, value: Any) -> Any:
        cls, numpy = type(value), sys.modules.get("numpy")
        if cls in (list, tuple, set, frozenset):
            return cls(self._parts(value))
        if cls in (dict, OrderedDict, defaultdict):
            duplicate = value.copy()
            duplicate.update(zip(value, self._parts(value.values()), strict=True))
            return duplicate
        if cls is DataChunk:
            duplicate = DataChunk(self._parts(value))
            duplicate.items = self.copy(value.items)
            return duplicate
        if isinstance(value, tuple) and hasattr(cls, "_make") and not hasattr(value, "__dict__"):
            return cls._make(self._parts(value))
        if _is_plain_tensor(value) and not (torch.cuda.is_initialized() and value.is_pinned()):
            self._spend(value.nbytes)
            return value.clone()
        if numpy and (cls is numpy.ndarray or isinstance(value, numpy.generic)) and not value.dtype.hasobject:
            self._spend(value.nbytes)
            return copy.copy(value)
        if isinstance(value, PurePath):
            return value
        raise NotCheap

    def _parts(self, values: Any) -> list[Any]:
        self._spend(len(values) * 128)
        return list(values) if _IMMUTABLE.issuperset(map(type, values)) else list(map(self.copy, values))

    def _spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise NotCheap


def _is_plain_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or vars(value))
    )
