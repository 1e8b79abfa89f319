"""Notice state that one epoch leaves for the next, such as a counter, a generator or a cache.

An epoch's seed alone cannot reproduce such a pipeline: a resume or a restart must first read the
epochs that changed the state.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import inspect
import itertools
import operator
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from safeloader.isolation.arrays import is_array
from safeloader.isolation.generators import global_generators, is_generator
from safeloader.plan.model import Stage, build_graph
from safeloader.plan.parts import PLAIN_TYPES, closure_of, globals_of, named_parts
from safeloader.upstream import stages
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, iter_pipes, map_pipes

_OBJECTS = 2000  # Looked at under each attribute of a stage.
_ARRAY_BYTES = 1 << 20
_CONTAINERS = (list, tuple, deque, dict, set)
_HOLDERS = (functools.partial, MethodType, BuiltinMethodType, SimpleNamespace)  # Of the user's objects.
_SAMPLE = 32
_SEED_SIZED = 1 << 20
_LIBRARIES = {"safeloader", *sys.stdlib_module_names}


class _Generator(NamedTuple):
    state: object


class _Unreadable(NamedTuple):
    """An iterator that does not show how far it is. If it is still there, it is taken to have moved."""

    address: int


class Watch:
    def __init__(self, pipe: DataPipe, ignored: Collection[object] = ()) -> None:
        self._stages = [stage for stage in build_graph(pipe).stages if not _is_ours(stage.pipe)]
        self._ignored = {*map(id, ignored)}
        self._start: dict[tuple[int, str], object] = {}
        self._latest: dict[tuple[int, str], object] | None = None  # Taken once the last pass was over.
        self._reseeded: set[tuple[int, str]] = set()

    def before_seeding(self) -> None:
        self._start = self._snapshot() if self._latest is None else self._latest
        self._latest = None

    def after_seeding(self) -> None:
        """What seeding has just replaced with a generator or a seed does not come from the last epoch."""
        self._reseeded = {
            key
            for key, value in self._snapshot().items()
            if value != self._start.get(key)
            and (isinstance(value, _Generator) or (type(value) is int and abs(value) > _SEED_SIZED))
        }

    def changed(self) -> str | None:
        """The name of something that differs from what it was when the epoch began."""
        self._latest = self._snapshot()
        for key, value in self._latest.items():
            if key in self._reseeded:
                continue
            # Anything else that first appears now has been loaded lazily, and will be again.
            before = self._start.get(key, None if isinstance(value, _Generator | int) else value)
            if (
                (key in self._start and value == before)
                if isinstance(value, _Unreadable)
                else value != before
            ):
                return f"{self._stages[key[0]].name}{key[1]}"
        return None

    def _snapshot(self) -> dict[tuple[int, str], object]:
        skipped = {*self._ignored, *global_generators()}
        return {
            (index, path): value
            for index, stage in enumerate(self._stages)
            for path, value in _stage_facts(stage, skipped)
        }


def _is_ours(pipe: object) -> bool:
    return type(pipe).__module__.startswith(
        ("safeloader.runtime.", "safeloader.workers.", "safeloader.ranks.", "safeloader.execution.")
    )


def _stage_facts(stage: Stage, seen: set[int]) -> Iterator[tuple[str, object]]:
    pipe: Any = stage.pipe
    builtin = stages.is_upstream(type(pipe))
    seeds_itself = hasattr(type(pipe), "set_seed") or isinstance(pipe, stages.SplitContainer)
    if isinstance(pipe, iter_pipes.InMemoryCacheHolder | map_pipes.InMemoryCacheHolder):
        yield ".cache", len(pipe.cache or ())
    for name, value in stages.settings_of(pipe).items():
        if not builtin and name in _set_afresh(pipe.__class__):
            continue
        if builtin and (type(value) in PLAIN_TYPES or isinstance(value, list | tuple | dict | set)):
            continue
        with contextlib.suppress(Exception):  # What cannot be looked at must not fail the epoch.
            for path, fact in _facts(value, f".{name}", seen):
                if not (seeds_itself and (isinstance(fact, _Generator) or "seed" in path)):
                    yield path, fact


@functools.lru_cache(maxsize=512)
def _set_afresh(cls: Any) -> frozenset[str]:
    """The attributes that each pass overwrites before it could have looked at them."""
    read: set[str] = set()
    overwritten: set[str] = set()
    for name in "reset", "__iter__":
        method = inspect.unwrap(getattr(cls, name, len))
        for instruction in dis.get_instructions(method) if inspect.isfunction(method) else ():
            if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
                read.update(method.__code__.co_names)  # From here on, anything may or may not happen.
                break
            if instruction.opname == "STORE_ATTR" and instruction.argval not in read:
                overwritten.add(instruction.argval)
            elif isinstance(instruction.argval, str):
                read.add(instruction.argval)
    return frozenset(overwritten)


def _facts(root: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Comparable summaries of what `root` holds, the nearest first."""
    pending: deque[tuple[str, Any, bool]] = deque([(path, root, False)])
    budget = _OBJECTS
    while pending and budget:
        path, value, generators_only = pending.popleft()
        cls = type(value)
        if cls not in PLAIN_TYPES:
            if id(value) in seen or issubclass(cls, (*DATAPIPE_TYPES, type, ModuleType)):
                continue
            seen.add(id(value))
            budget -= 1
            pending.extend(
                (path + step, each, generators_only or scripts) for step, each, scripts in _parts(value)
            )
        fact = _summary(value)
        if fact is not None and (isinstance(fact, _Generator) or not generators_only):
            yield path, fact


def _summary(value: Any) -> object:
    cls = type(value)
    if cls in PLAIN_TYPES:
        return value if value == value else None  # A NaN would always look changed.
    if is_generator(value):
        return _Generator(_generator_state(value))
    if issubclass(cls, _CONTAINERS):
        return len(value), [each for each in _sample(value) if type(each) in PLAIN_TYPES and each == each]
    if cls is torch.Tensor and value.is_cpu and value.layout is torch.strided and value.is_contiguous():
        return [zlib.crc32(ctypes.string_at(value.data_ptr(), min(value.nbytes, _ARRAY_BYTES)))]
    if is_array(value) and value.flags.writeable and not value.dtype.hasobject:
        return [zlib.crc32(value.flat[: _ARRAY_BYTES // value.itemsize].tobytes())]
    if cls is itertools.count:
        return repr(value)
    if _is_opaque_iterator(value):
        return operator.length_hint(value) if hasattr(cls, "__length_hint__") else _Unreadable(id(value))
    return None


def _sample(container: Any) -> list[object]:
    return list(itertools.islice(container.values() if isinstance(container, dict) else container, _SAMPLE))


def _is_opaque_iterator(value: Any) -> bool:
    if isinstance(value, GeneratorType):
        return value.gi_frame is not None and not stages.is_stage_iterator(value)
    return issubclass(type(value), Iterator) and type(value).__module__ in ("builtins", "itertools")


def _parts(value: Any) -> Iterator[tuple[str, object, bool]]:
    """Each part, and whether it belongs to the script, where only a generator is taken for the pipeline's."""
    if issubclass(type(value), _CONTAINERS):
        nested = ((index, each) for index, each in enumerate(_sample(value)) if type(each) not in PLAIN_TYPES)
        yield from ((f"[{index}]", each, False) for index, each in nested)
    elif type(value) is FunctionType:
        for name, each in globals_of(value).items():
            if not inspect.isroutine(each):
                yield f".{name}", each, True
        for name, each in closure_of(value).items():
            yield f".{name}", each, isinstance(each, _CONTAINERS)
    elif not is_generator(value) and (issubclass(type(value), _HOLDERS) or not _is_library_object(value)):
        for name, each in named_parts(value).items():
            yield "" if name == "__self__" else f".{name}", each, False


def _is_library_object(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _LIBRARIES


def _generator_state(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return hash(tuple(generator.get_state().tolist()))
    if isinstance(generator, random.Random):
        return hash(generator.getstate()[1])
    return hash(pickle.dumps(generator))
