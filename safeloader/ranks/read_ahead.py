"""Read a block of a stream's items, so that the ranks need not agree on each of them."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import PurePath
from time import monotonic, sleep
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataChunk

from safeloader.errors import ConfigError
from safeloader.graph.model import build_graph
from safeloader.isolation.arrays import is_dense_tensor
from safeloader.rng import drawn_since, global_states
from safeloader.upstream.api import DataPipe
from safeloader.workers.pool import Merge

_IMMUTABLE = frozenset({int, float, complex, bool, str, bytes, type(None), range, torch.dtype, torch.Size})
# In bytes, of which a Python object counts as many as take as long to copy. This much takes about as long
# as an exchange among ranks, which is all that reading ahead saves.
_BUDGET = 1 << 20
_OBJECT = 4096


class NotCheap(Exception):
    """The item is large, or of a type that may hold anything."""


def cheap_copy(item: Any) -> Any:
    """A deep copy of small, plain data, since a stage may refill the same object for its next item."""
    return item if type(item) in _IMMUTABLE else _ItemCopier().copy(item)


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


class _ItemCopier:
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
    return is_dense_tensor(value) and not (value.requires_grad or vars(value))


_BLOCK_ITEMS = 1024
_BLOCK_SECONDS = 0.01


class ReadAhead:
    """The items of `pipe` that have been read and not yet delivered."""

    def __init__(
        self,
        pipe: DataPipe,
        reading: Callable[[], AbstractContextManager[object]],
        source: Iterable[Any] | None = None,
    ) -> None:
        """`reading` is entered while the pipe runs. `source` gives its items, if it is not to be iterated."""
        self.items: deque[Any] = deque()
        self.ended = False
        self.error: Exception | None = None  # What comes after the items.
        self._iterable = pipe if source is None else source
        self._reading = reading
        self._source: Iterator[Any] | None = None
        self._pool = pipe.pool if isinstance(pipe, Merge) else None
        self._level = _BLOCK_ITEMS
        self._last_is_kept = True  # The pipe cannot change the last of `items`.
        # A `fullsync` in the pipeline has a collective for each item, which must keep in step with ours.
        self._only_on_demand = any(stage.spec.syncs_ranks for stage in build_graph(pipe).stages)

    def take_error(self) -> Exception:
        error, self.error = self.error, None
        assert error is not None
        return error

    def fill(self, least: int) -> None:
        """Read until there are `least` items, and on from there while that is cheap and harmless."""
        if self.ended or self.error:
            return
        # Topping up only to the last level keeps a fast rank from hoarding while a slow one sets the pace.
        was_empty = not self.items
        try:
            with self._reading():
                self._source = self._source or iter(self._iterable)
                self._read(self._source, least, _BLOCK_ITEMS if was_empty else self._level)
        except StopIteration:
            self.ended = True
        except Exception as error:
            self.error = error
        if was_empty:
            self._level = len(self.items)

    def count_rest(self, seconds: float) -> int:
        """Drop and count the items that come within `seconds`. `ended` then says whether that was all."""
        deadline, dropped = monotonic() + seconds, 0
        while True:
            found = len(self.items)
            dropped += found
            self.items.clear()
            if self.ended or self.error or self._only_on_demand or monotonic() > deadline:
                return dropped
            if not found:
                sleep(0.002)
            self.fill(0 if self._pool else 1)

    def _read(self, source: Iterator[Any], least: int, level: int) -> None:
        items, pool = self.items, self._pool
        if pool:  # What comes from workers is a copy already.
            while len(items) < least:
                items.append(next(source))
            pool.collect()
            deadline = monotonic() + _BLOCK_SECONDS
            while len(items) < level and monotonic() < deadline and pool.has_next():
                items.append(next(source))
            return
        generators = None if self._only_on_demand else global_states()
        while len(items) < least:
            if not self._keep_last():
                # It may only be left over. If it has to pass to another rank, it will fail again then.
                with suppress(ConfigError):
                    items[-1], self._last_is_kept = unpack(pack(items[-1])), True
            self._append(next(source))
        # Reading ahead by the clock would make the draws of the stages and of the training loop race.
        if generators is None or drawn_since(generators):
            self._only_on_demand = True
            return
        deadline = monotonic() + _BLOCK_SECONDS
        while len(items) < level and monotonic() < deadline and self._keep_last():
            self._append(next(source))
        self._only_on_demand = drawn_since(generators)

    def _append(self, item: Any) -> None:
        self.items.append(item)
        self._last_is_kept = False

    def _keep_last(self) -> bool:
        """Make it safe to run the pipe again. False if that would cost more than it saves."""
        if self.items and not self._last_is_kept:
            try:
                self.items[-1] = cheap_copy(self.items[-1])
            except (NotCheap, RecursionError):
                return False
        self._last_is_kept = True
        return True
