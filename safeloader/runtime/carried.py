"""Notice state that one epoch leaves for the next, such as a counter, a generator or a cache.

An epoch's seed alone cannot reproduce such a pipeline: a resume or a restart must first read the
epochs that changed the state.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import pickle
import random
import sys
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from safeloader.graph.links import PLAIN_TYPES, attributes_of
from safeloader.graph.model import Stage, build_graph
from safeloader.isolation.arrays import is_array
from safeloader.isolation.generators import global_generators, is_generator
from safeloader.upstream import stages
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, iter_pipes, map_pipes

_DEPTH = 4
_SAMPLE = 32
_SEED_SIZED = 1 << 20
_LIBRARIES = {"safeloader", *sys.stdlib_module_names}


class _Generator(NamedTuple):
    state: object


class Watch:
    def __init__(self, pipe: DataPipe, ignored: Collection[object] = ()) -> None:
        self._stages = [stage for stage in build_graph(pipe).stages if not _is_ours(stage.pipe)]
        self._ignored = {*map(id, ignored)}
        self._start = self._snapshot()
        self._reseeded: set[tuple[int, str]] = set()

    def before_seeding(self) -> None:
        self._start = self._snapshot()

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
        for key, value in self._snapshot().items():
            if key in self._reseeded:
                continue
            # Anything else that first appears now has been loaded lazily, and will be again.
            if value != self._start.get(key, None if isinstance(value, _Generator | int) else value):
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
    return type(pipe).__module__.startswith("safeloader.runtime.")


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
            for path, fact in _facts(value, f".{name}", _DEPTH, seen):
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


def _facts(value: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, object]]:
    cls = type(value)
    if cls in PLAIN_TYPES:
        if value is not None and value == value:  # A NaN would always look changed.
            yield path, value
        return
    if not depth or id(value) in seen or issubclass(cls, (*DATAPIPE_TYPES, type)):
        return
    seen.add(id(value))
    if is_generator(value):
        yield path, _Generator(_generator_state(value))
    elif issubclass(cls, list | tuple | deque | dict | set):
        sample = list(islice(value.values() if isinstance(value, dict) else value, _SAMPLE))
        yield path, (len(value), [each for each in sample if type(each) in PLAIN_TYPES])
        for index, each in enumerate(sample):
            if type(each) not in PLAIN_TYPES:
                yield from _facts(each, f"{path}[{index}]", depth - 1, seen)
    elif cls is torch.Tensor or is_array(value):
        if value.ndim == 1 and getattr(value, "is_cpu", True):
            yield path, repr(value[:_SAMPLE].tolist())  # An order of indices that is shuffled in place.
    else:
        for step, each in _parts(value):
            yield from _facts(each, path + step, depth - 1, seen)


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        yield "", value.__self__
    elif inspect.isfunction(value):
        # A function's other variables are the script's, not the pipeline's.
        for name, each in _captured(value):
            if is_generator(each):
                yield f".{name}", each
    elif type(value) is SimpleNamespace or not _is_library_object(value):
        yield from ((f".{name}", each) for name, each in list(attributes_of(value).items()))


def _captured(function: Any) -> Iterator[tuple[str, object]]:
    code = function.__code__
    yield from ((name, function.__globals__.get(name)) for name in code.co_names)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable is not bound yet.
            continue


def _is_library_object(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _LIBRARIES


def _generator_state(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return hash(tuple(generator.get_state().tolist()))
    if isinstance(generator, random.Random):
        return hash(generator.getstate()[1])
    return hash(pickle.dumps(generator))
