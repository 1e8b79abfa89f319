"""Nodes that yield what is in memory, or look it up by index."""

from __future__ import annotations

import copy
import operator
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch

from safeloader.engine.declared import Declared, declaring
from safeloader.engine.node import NO_ITEM, Counted, Node
from safeloader.engine.nodes.maps import called_on_each
from safeloader.graph.model import Stage
from safeloader.graph.parts import PLAIN_TYPES
from safeloader.isolation.arrays import is_array
from safeloader.upstream.api import iter_pipes, map_pipes
from safeloader.upstream.stages import indices_left, is_shuffling

_INDEXED = (list, tuple, range, str, bytes)  # Their iterators can be set to any index.
_COUNTED = (*_INDEXED, dict, set, frozenset, deque)  # Their iterators know how many items are left.


class Wrapped(Node):
    """`IterableWrapper` over a built-in collection, an array, or an object that declares its state."""

    _count = 0
    _share: tuple[int, int] | None = None
    _position: Callable[[], Any]

    @classmethod
    def reads(cls, stage: Stage) -> bool:
        return not stage.inputs

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        data = pipe.iterable
        return (
            type(data) in (*_COUNTED, torch.Tensor) or is_array(data) or declaring(data) is data is not None
        )

    @staticmethod
    def examples() -> list[Any]:
        return [iter_pipes.IterableWrapper(data) for data in (range(3), [[1], [2]], {"a": 1})]

    def position(self) -> Any:
        return self._position()

    def counted(self) -> Counted:
        return () if declaring(self.pipe.iterable) else ((self.key, self._position()),)

    def open_share(self, first: int, step: int) -> Iterator[Any]:
        """`islice(self.open(), first, None, step)`, without a look at the other items where that is safe."""
        data = self.pipe.iterable
        keeps_length = type(data) in (range, tuple) or (type(data) is list and self.pipe.deepcopy)
        if not keeps_length or step == 1 or len(self.readers) > 1 or self.executor.options.probe:
            return islice(self.open(), first, None, step)
        self._share = first, step
        return self.open()

    def items(self) -> Generator[Any, Any, None]:
        position, data, share, self._share = self.start(), self.pipe.iterable, self._share, None
        try:
            # Many streams in one process would otherwise hold a copy of the whole data each.
            by_item = self.pipe.deepcopy and self.executor.options.shares_process and _is_sequence(data)
            data = _copied(data) if self.pipe.deepcopy and not by_item else data
            if share:
                places = range((position or 0) + share[0], len(data), share[1])
                left = iter(places)
                self._position = lambda: places[-1 - operator.length_hint(left)] + 1
                taken = map(data.__getitem__, left)
                yield from map(_copied_item, taken) if by_item else taken
            elif type(data) in _COUNTED:
                iterator: Any = iter(data)
                self._position = lambda: len(data) - operator.length_hint(iterator)
                if position and type(data) in _INDEXED:
                    iterator.__setstate__(position)
                elif position:
                    deque(islice(iterator, position), maxlen=0)
                yield from map(_copied_item, iterator) if by_item else iterator
            elif declaring(data) is None:
                self._position = lambda: self._count
                for self._count, item in enumerate(
                    data[position:] if position else data, (position or 0) + 1
                ):
                    yield _copied_item(item) if by_item else item
            else:
                # The executor saves the state of the original, but it does not know of a copy.
                state = None if data is self.pipe.iterable else Declared(data, {})
                self._position = state.dump if state else lambda: True
                if position and state:
                    state.load(position, idle=False)
                yield from data
        except Exception as error:
            self.blame(error, NO_ITEM)
            raise
        self._position = lambda: 0  # Lets go of the copy.


def _is_sequence(data: Any) -> bool:
    return type(data) in (list, tuple, torch.Tensor) or is_array(data)


def _copied_item(item: Any) -> Any:
    if type(item) in PLAIN_TYPES:
        return item
    # A deep copy of one row of a tensor would copy all the rows.
    return item.clone() if type(item) is torch.Tensor else _copied([item])[0]


def _copied(data: Any) -> Any:
    """What `copy.deepcopy` gives, made quickly for the usual lists of paths and of flat rows."""
    if type(data) is list:
        kinds = set(map(type, data))
        if kinds <= PLAIN_TYPES:
            return data.copy()
        if len(kinds) == 1 and (kind := kinds.pop()) in (tuple, list, dict):
            values: Iterable[Any] = chain(data, map(dict.values, data)) if kind is dict else data
            if PLAIN_TYPES.issuperset(map(type, chain.from_iterable(values))):
                if kind is tuple:
                    return data.copy()
                if len(set(map(id, data))) == len(data):
                    return list(map(dict.copy if kind is dict else list.copy, data))
    try:
        return copy.deepcopy(data)
    except TypeError:
        warnings.warn(
            "The input iterable can not be deepcopied, so IterableWrapper reads the object itself. Changes "
            "to its items will last.",
            stacklevel=2,
        )
        return data


class IndexLookup(Node):
    """`to_iter_datapipe`: looks up each index in a map-style pipe."""

    sets_origin = True
    _count = 0

    @staticmethod
    def examples() -> list[Any]:
        return [map_pipes.SequenceWrapper("abc").to_iter_datapipe(indices) for indices in (None, [2, 0])]

    @classmethod
    def reads(cls, stage: Stage) -> bool:
        return len(stage.inputs) == 1

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        return type(pipe.indices) in _INDEXED

    def position(self) -> Any:
        return self._count

    def counted(self) -> Counted:
        return ((self.key, self._count),)

    def origin_of(self, item: Any) -> str:
        return f"index {item!r}"

    def items(self) -> Generator[Any, Any, None]:
        start = self.start() or 0
        yield from called_on_each(self, self.pipe.datapipe.__getitem__, self._indices(start))

    def _indices(self, start: int) -> Iterable[Any]:
        indices: Any = iter(self.pipe.indices)
        indices.__setstate__(start)
        for self._count, index in enumerate(indices, start + 1):
            self.origin = "index", index
            yield index


class ShuffledLookup(IndexLookup):
    """The `shuffle` of a map-style pipe. Its `reset` makes the permutation."""

    @staticmethod
    def examples() -> list[Any]:
        return [map_pipes.SequenceWrapper("abcdefg").shuffle().set_seed(3).set_shuffle(on) for on in (1, 0)]

    def position(self) -> Any:
        return self._count, self.executor.reshuffles.last_seed(self.stage)

    def start(self) -> Any:
        position = super().start()
        return position and position[0]

    def reset_for(self, position: Any) -> None:
        self.pipe.set_seed(position[1])
        self.reset()

    def _indices(self, start: int) -> Iterable[Any]:
        if not is_shuffling(self.pipe):
            yield from super()._indices(start)
            return
        left, self._count = indices_left(self.pipe), start
        del left[len(left) - start :]
        while left:
            self._count += 1
            index = left.pop()
            self.origin = "index", index
            yield index
