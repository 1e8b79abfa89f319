"""A deep copy of a pipeline.

`copy.deepcopy` would not do: it recurses along the stages, fails on modules, duplicates read-only
memory maps, cannot say where it failed, keeps a record of every row that outweighs small rows, and
turns a stage into the string 'STUB' while another thread is in torch's `traverse_dps`.
"""

from __future__ import annotations

import ast
import copyreg
import gc
import itertools
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.managers import BaseProxy
from pathlib import PurePath
from typing import Any, Generic, TypeVar

import torch

from safeloader.errors import IsolationError
from safeloader.graph.model import Graph, Stage, build_graph
from safeloader.graph.parts import PLAIN_TYPES, attributes_of
from safeloader.graph.placement import Process, Topology, place
from safeloader.graph.table import spec_of
from safeloader.isolation import arrays
from safeloader.rng import global_generators
from safeloader.upstream import stages
from safeloader.upstream.api import DATAPIPE_TYPES, iter_pipes
from safeloader.upstream.stages import is_stage, is_upstream

# Pickling recipes for the `itertools` objects that stages keep, which Python 3.14 no longer has.

_KNOWN = frozenset({itertools.count, itertools.repeat, itertools.cycle, itertools.chain, itertools.starmap})


def reduce_iterator(value: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` would return, for an iterator in the same position. None for any other object."""
    cls = type(value)
    if cls not in _KNOWN:
        return None
    # They show nothing as attributes, but list what they hold to the garbage collector.
    parts = gc.get_referents(value)
    if parts and parts[0] is cls:
        del parts[0]
    if cls is itertools.count:
        # A plain integer count is held in C, and only `repr` shows it.
        return cls, tuple(parts) if len(parts) == 2 else (ast.literal_eval(repr(value)[len("count") :]),)
    if cls is itertools.repeat:
        try:
            return cls, (parts[0], value.__length_hint__())
        except TypeError:
            return cls, (parts[0],)
    if cls is itertools.starmap:
        return cls, (parts[1], parts[0])
    if cls is itertools.chain:
        return _chain, tuple(parts)
    if len(parts) == 2:  # A cycle in its first round.
        return _cycle, tuple(parts)
    return cls, (list(itertools.islice(value, len(parts[0]))),)  # A whole round leaves it where it was.


def _chain(iterables: Any = (), current: Any = ()) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.chain([current], iterables))


def _cycle(unseen: Iterator[Any], seen: list[Any]) -> Iterator[Any]:
    cycle = itertools.cycle(itertools.chain(list(seen), unseen))
    deque(itertools.islice(cycle, len(seen)), maxlen=0)
    return cycle


T = TypeVar("T")

_HEAVY_BYTES = 64 * 1024
_MANY_PARTS = 1000
_NEVER_COPIED = (
    type,
    types.FunctionType,
    types.ModuleType,
    types.CodeType,
    property,
    weakref.ref,
    PurePath,
    BaseProxy,
)
# The reference count of an object that only its container holds.
_SOLE_OWNER = next(map(sys.getrefcount, [object()]))


@dataclass(frozen=True)
class Copy(Generic[T]):
    """A deep copy, and where its bulk is."""

    value: T
    # By the id of each copied stage, the large objects that it holds, other than through a stage.
    large_data: dict[int, list[object]]


def isolate(value: T, share: Iterable[object] = (), *, is_copy: bool = False) -> Copy[T]:
    """`is_copy`: `value` is a copy of ours, so a large tensor is copied only once it is written to."""
    copier = _Copier(share, is_copy)
    # Sources first, so that no stage's copy has to recurse into the one before it.
    parts: list[Any] = (
        [stage.pipe for stage in build_graph(value).stages] if isinstance(value, DATAPIPE_TYPES) else []
    )
    large_data = {}
    for part in parts or [value]:
        try:
            result = copier.copy(part)
        except _Uncopyable as failure:
            raise IsolationError(failure.explain(part)) from failure.cause
        large_data[id(result)] = copier.large_data_of(part)
    return Copy(result, large_data)


def uses_default_pickling(pipe: object) -> bool:
    cls = type(pipe)
    return cls.__reduce__ is object.__reduce__ and any(
        cls.__reduce_ex__ is base.__reduce_ex__ for base in DATAPIPE_TYPES
    )


class _Uncopyable(Exception):
    def __init__(self, culprit: object, cause: Exception) -> None:
        self.culprit, self.cause = culprit, cause
        self.steps: list[str] = []  # Innermost first.

    def explain(self, owner: Any) -> str:
        name = spec_of(owner).name if isinstance(owner, DATAPIPE_TYPES) else type(owner).__name__
        where = f"{name}{''.join(self.steps[::-1][:12])}"
        fix = (
            "An iterator can be read only once: pass a list, or write a DataPipe whose __iter__ makes it"
            if isinstance(self.culprit, Iterator) and not hasattr(self.culprit, "fileno")
            else "Create it in __iter__, or leave it out in __getstate__"
        )
        return (
            f"Cannot copy {where}, a {type(self.culprit).__name__} ({self.cause}). {fix}. "
            "To use that very object in the loader, pass share=[the_object]."
        )


class _Copier:
    def __init__(self, share: Iterable[object], copies_on_write: bool) -> None:
        self._copies_on_write = copies_on_write
        self.memo: dict[int, Any] = {id(each): each for each in share}
        self._large: list[object] = []  # Met so far inside the stage that is being copied.
        self._large_in: dict[int, list[object]] = {}  # By the id of an original.
        self._generators = global_generators()
        self._originals: list[object] = []  # Keeps the ids in `memo` from being reused.
        self._holds_stage: set[int] = set()
        self._stages_met = 0
        self._bytes = 0

    def large_data_of(self, original: object) -> list[object]:
        return self._large_in.get(id(original), [])

    def copy(self, value: Any, remember: bool = True) -> Any:
        if type(value) in PLAIN_TYPES:
            return value
        key = id(value)
        if key in self.memo:
            self._stages_met += key in self._holds_stage
            if key in self._large_in and not is_stage(value):
                self._large += self._large_in[key]
            return self.memo[key]
        bytes_before, stages_before, large_before = self._bytes, self._stages_met, len(self._large)
        try:
            result = self._duplicate(value)
        except _Uncopyable:
            raise
        except Exception as error:
            raise _Uncopyable(value, error) from None
        if self._stages_met != stages_before:
            self._holds_stage.add(key)
        elif self._bytes - bytes_before >= _HEAVY_BYTES:
            if len(self._large) - large_before > _MANY_PARTS:
                del self._large[large_before:]  # Sharing the whole shares them.
            self._large.append(result)
            self._bytes = bytes_before
        if remember and result is not value:
            self.memo[key] = result
            self._originals.append(value)
            if len(self._large) > large_before:
                self._large_in[key] = list({id(each): each for each in self._large[large_before:]}.values())
        else:
            self.memo.pop(key, None)
        if len(self._large) > large_before and is_stage(value):
            del self._large[large_before:]
        return result

    def _duplicate(self, value: Any) -> Any:
        cls = type(value)
        if cls is list:
            return self._list(value)
        if cls is tuple:
            return self._tuple(value)
        if cls is dict:
            return self._dict(value, "[{!r}]")
        if issubclass(cls, _NEVER_COPIED) or id(value) in self._generators or arrays.is_read_only(value):
            return value
        if issubclass(cls, DATAPIPE_TYPES):
            return self._stage(value)
        if cls is types.MethodType:
            return types.MethodType(value.__func__, self._at(".__self__", value.__self__))
        if cls is types.BuiltinMethodType:
            owner = self._at(".__self__", value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if _is_leftover_iterator(value):
            return _finished_generator()
        if arrays.is_array(value) and not value.dtype.hasobject:
            return self._array(value)
        if hasattr(cls, "__deepcopy__"):
            return self._by_its_own_method(value)
        return self._rebuilt(value)

    def _at(self, step: str, value: Any) -> Any:
        try:
            return self.copy(value)
        except _Uncopyable as failure:
            failure.steps.append(step)
            raise

    def _list(self, value: Any) -> list[Any]:
        self._bytes += sys.getsizeof(value)
        result = list(value)
        if PLAIN_TYPES.issuperset(map(type, value)):
            return result
        if type(value) is list:
            self.memo[id(value)] = result
        for index, references in enumerate(map(sys.getrefcount, value)):
            try:
                # `result` holds a second reference until its place is overwritten.
                result[index] = self.copy(value[index], references > _SOLE_OWNER + 1)
            except _Uncopyable as failure:
                failure.steps.append(f"[{index}]")
                raise
        return result

    def _tuple(self, value: tuple[Any, ...]) -> Any:
        if PLAIN_TYPES.issuperset(map(type, value)):
            return value
        # A tuple inside one of its own items was copied on the way.
        result = tuple(self._list(value))
        return self.memo.get(id(value), result)

    def _dict(self, value: dict[Any, Any], step: str) -> dict[Any, Any]:
        self._bytes += sys.getsizeof(value)
        if PLAIN_TYPES.issuperset(map(type, value.values())) and PLAIN_TYPES.issuperset(map(type, value)):
            return value.copy()
        result: dict[Any, Any] = {}
        self.memo[id(value)] = result
        for key, references in zip(value, map(sys.getrefcount, value.values()), strict=True):
            try:
                result[self.copy(key)] = self.copy(value[key], references > _SOLE_OWNER)
            except _Uncopyable as failure:
                failure.steps.append(step.format(key))
                raise
        return result

    def _array(self, value: Any) -> Any:
        self._bytes += value.nbytes
        root = arrays.root_of(value)
        plain = type(value) is type(root) is sys.modules["numpy"].ndarray
        if root is value or not plain or not root.flags.owndata or not root.flags.forc or not value.size:
            return value.__deepcopy__(self.memo)
        self._bytes += root.nbytes
        return arrays.view_on(self.copy(root), *arrays.layout_in(root, value))

    def _by_its_own_method(self, value: Any) -> Any:
        if self._copies_on_write and _is_large_tensor(value):
            # Tensor.__deepcopy__ looks for its storage's copy here, so views stay views.
            storages, key = self.memo.setdefault("torch", {}), value.untyped_storage()._cdata  # type: ignore[call-overload]
            if key not in storages:
                storages[key] = value.detach()._lazy_clone().untyped_storage()
        result = value.__deepcopy__(self.memo)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            self._bytes += value.untyped_storage().nbytes()
        elif result is not value:
            self._bytes += _HEAVY_BYTES  # Its size cannot be told from outside.
        return result

    def _stage(self, pipe: Any) -> Any:
        self._stages_met += 1
        self._holds_stage.add(id(pipe))
        if hasattr(type(pipe), "__deepcopy__"):
            result = pipe.__deepcopy__(self.memo)
        elif not uses_default_pickling(pipe):
            result = self._rebuilt(pipe)
        else:
            abandoned = stages.shuffle_buffer_of(pipe)
            if abandoned is not None:
                self.memo[id(abandoned)] = []
            result = self.memo[id(pipe)] = object.__new__(type(pipe))
            try:
                self._restore(result, pipe, stages.state_of(pipe))
            except BaseException:
                if hasattr(type(pipe), "__del__"):  # It would run on a stage that has no attributes.
                    result.__class__ = next(base for base in DATAPIPE_TYPES if isinstance(pipe, base))
                raise
        stages.erase_reading_marks(result)
        return result

    def _rebuilt(self, value: Any) -> Any:
        """Copy by the pickle protocol, as `copy.deepcopy` does."""
        reducer = copyreg.dispatch_table.get(type(value))
        recipe: Any = reducer(value) if reducer else reduce_iterator(value) or value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return value
        padded: Any = (*recipe, None, None, None)
        make, arguments, state, items, pairs = padded[:5]
        self._bytes += sum(len(each) for each in (*arguments, state) if type(each) in (bytes, str))
        if isinstance(value, set | frozenset):
            self._bytes += sys.getsizeof(value)
            arguments = [self._list(each) if type(each) is list else each for each in arguments]
        else:
            arguments = self._list(arguments)
        result = self.memo[id(value)] = make(*arguments)
        self._restore(result, value, state)
        for index, item in enumerate(items or ()):
            self._bytes += 8
            result.append(self._at(f"[{index}]", item))
        for key, item in pairs or ():
            self._bytes += 64
            result[self.copy(key)] = self._at(f"[{key!r}]", item)
        return result

    def _restore(self, result: Any, original: Any, state: Any) -> None:
        if state is None:
            return
        if hasattr(type(result), "__setstate__"):
            result.__setstate__(self._state(original, state))
            return
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(result).update(self._state(original, attributes))
        for name, each in (slots or {}).items():
            object.__setattr__(result, name, self._at(f".{name}", each))

    def _state(self, original: Any, state: Any) -> Any:
        """Copy a `__getstate__()`, naming its parts as the attributes that they are."""
        if type(state) is dict:
            try:
                return self._dict(state, ".{}")
            finally:
                self.memo.pop(id(state), None)
        if type(state) is not tuple:
            return self.copy(state)
        names = {id(each): f".{name}" for name, each in attributes_of(original).items()}
        return tuple(self._at(names.get(id(each), ""), each) for each in state)


def _is_large_tensor(value: Any) -> bool:
    return arrays.is_dense_tensor(value) and not value.is_shared() and value.nbytes >= 1 << 20


def _is_leftover_iterator(value: object) -> bool:
    """Whether this is the remains of an earlier pass, which the stage replaces on its next one."""
    if stages.is_stage_iterator(value):
        return True
    if not isinstance(value, types.GeneratorType):
        return False
    frame: Any = value.gi_frame
    return frame is None or _belongs_to_read_stage(frame.f_locals.values())


def _belongs_to_read_stage(variables: Iterable[object]) -> bool:
    return any(
        stages.is_stage_iterator(each) or (isinstance(each, DATAPIPE_TYPES) and stages.was_read(each))
        for each in variables
    )


def _finished_generator() -> Iterator[Any]:
    generator: Iterator[Any] = (each for each in range(0))
    next(generator, None)
    return generator


def unchanging_data(graph: Graph, large_data: dict[int, list[object]], topology: Topology) -> list[object]:
    """The parts of the template's `Copy.large_data` that no code in the main process gets to change.

    A stage that runs here may change its own data, and so may whoever gets its rows: a `map`, or the training
    loop. A worker changes only its own process's copy.
    """
    if topology.custom_services or (topology.hooks and not topology.workers):
        return []  # The user's code is given the whole graph in this process.
    safe: dict[int, object] = {}
    exposed: set[int] = set()
    for stage, process in place(graph, topology.workers).items():
        parts = {id(each): each for each in large_data.get(id(stage.pipe), ())}
        if process is Process.MAIN:
            is_safe = _yields_copies(stage.pipe) and all(map(_is_built_in, graph.readers[stage]))
        else:  # A rank's share is applied here, before the workers start.
            is_safe = _is_built_in(stage) or not (
                topology.shards_ranks and hasattr(stage.pipe, "apply_sharding")
            )
        if is_safe:
            safe |= parts
        else:
            exposed.update(parts)
    return [each for key, each in safe.items() if key not in exposed]


def _yields_copies(pipe: Any) -> bool:
    return type(pipe) is iter_pipes.IterableWrapper and bool(pipe.deepcopy)


def _is_built_in(stage: Stage) -> bool:
    return is_upstream(type(stage.pipe))
