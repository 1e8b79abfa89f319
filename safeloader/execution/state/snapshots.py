"""Summarise what a stage and its functions hold, so that a change shows. None of their code is run."""

from __future__ import annotations

import ctypes
import dataclasses
import dis
import functools
import io
import itertools
import operator
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch

from safeloader.execution.state.draws import tensor_bytes
from safeloader.interruptions import raise_if_from_handler
from safeloader.isolation.arrays import is_array
from safeloader.isolation.generators import is_generator
from safeloader.plan.callables import code_objects
from safeloader.plan.parts import PLAIN_TYPES, closure_of, globals_of, named_parts
from safeloader.upstream.api import DATAPIPE_TYPES
from safeloader.upstream.stages import is_stage, is_stage_iterator

CONTAINERS = (list, tuple, deque, dict, set, bytearray)
_HOLDERS = (functools.partial, MethodType, BuiltinMethodType, SimpleNamespace)  # Of the user's objects.
_LIBRARIES = {"safeloader", "torch", "torchdata", "numpy", *sys.stdlib_module_names}
_OBJECTS = 2000  # Looked at under each stage.
_ITEMS = 1 << 16  # Of a longer collection, only its length and a sample count.
_NESTED_ITEMS = 256
_ARRAY_BYTES = 1 << 20


class Fact(NamedTuple):
    """One value that was found."""

    summary: Any  # Equal as long as the value has not changed.
    value: Any
    holder: Any  # The object, module or function that has it under `name`; None inside a collection.
    name: str
    scripts: bool  # It was reached through a global or a closure, which the loader's copy shares.


Snapshot = dict[str, Fact]


class GeneratorState(NamedTuple):
    digest: int


class Unreadable(NamedTuple):
    """An iterator that does not show how far it is. If it is still there, it is taken to have moved."""

    address: int


def snapshot_of(owner: object, roots: dict[str, Any], ignored: Collection[int]) -> Snapshot:
    """The facts under `roots`, which are attributes of `owner`, by their paths. The nearest come first."""
    pending = deque((f".{name}", value, owner, name, False) for name, value in roots.items())
    packages = {_package_of(each) for each in (owner, *roots.values())} - _LIBRARIES
    if _is_users(type(owner), packages):
        pending.append(("()", type(owner), None, "", True))
    facts: Snapshot = {}
    seen: set[int] = set()
    while pending and len(seen) < _OBJECTS:
        path, value, holder, name, scripts = pending.popleft()
        if type(value) in PLAIN_TYPES:
            facts[path] = Fact(value if value == value else "nan", value, holder, name, scripts)
            continue
        if id(value) in seen or id(value) in ignored or is_stage(value):
            continue
        seen.add(id(value))
        try:
            for step, part, shared in _parts(value, packages):
                its_holder = value if step[:1] == "." else None
                pending.append((path + step, part, its_holder, step[1:], scripts or shared))
            summary = summary_of(value)
        except Exception as error:  # What cannot be looked at must not fail the epoch.
            raise_if_from_handler(error)
            continue
        if summary is not _NOTHING:
            facts[path] = Fact(summary, value, holder, name, scripts)
    return facts


_NOTHING = object()


def summary_of(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN_TYPES:
        return value if value == value else "nan"
    if kind is FunctionType or kind is ModuleType:  # The most common, and only their parts can change.
        return _NOTHING
    if is_generator(value):
        return GeneratorState(zlib.crc32(_generator_bytes(value)))
    if issubclass(kind, CONTAINERS):
        items = _items_of(value, _ITEMS)
        if not PLAIN_TYPES.issuperset(map(type, items)):
            items = [each if type(each) in PLAIN_TYPES else _identity_of(each) for each in items]
        return len(value), items
    if issubclass(kind, torch.Tensor):
        return _tensor_summary(value)
    if is_array(value) and value.flags.writeable and not value.dtype.hasobject:
        count = _ARRAY_BYTES // value.itemsize
        return [zlib.crc32(part.tobytes()) for part in (value.flat[:count], value.flat[-1024:])]
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
        return _iterator_summary(value)
    if kind.__module__ == "array":
        return [zlib.crc32(value[:_ARRAY_BYTES]), len(value)]
    return _NOTHING if issubclass(kind, (type, ModuleType, FunctionType, *_HOLDERS[:3])) else kind


def is_record(value: Any) -> bool:
    """Whether its attributes are all there is to it. A library's object may depend on a file, for example."""
    kind = type(value)
    if issubclass(kind, (type, torch.nn.Module, *DATAPIPE_TYPES)):
        return False
    return kind is SimpleNamespace or dataclasses.is_dataclass(kind) or _is_users(kind, set())


def _identity_of(item: object) -> Any:
    """Objects that change places in a collection show by their ids. Tuples are made afresh all the time."""
    return hash(item) if type(item) is tuple and PLAIN_TYPES.issuperset(map(type, item)) else id(item)


def _items_of(container: Any, most: int) -> list[Any]:
    items = dict.values(container) if isinstance(container, dict) else container
    if len(container) <= most:
        return list(items)
    if isinstance(container, list | tuple):
        return [*container[:: len(container) // 256], *container[:256], *container[-256:]]
    return list(itertools.islice(items, 256))


def _tensor_summary(tensor: torch.Tensor) -> Any:
    if tensor.requires_grad or not (tensor.is_cpu and tensor.layout is torch.strided):
        return _NOTHING
    if not tensor.is_contiguous() or tensor.is_shared():  # Other processes write to shared memory.
        return _NOTHING
    version = 0 if tensor.nbytes <= _ARRAY_BYTES or tensor.is_inference() else tensor._version
    return [zlib.crc32(ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, _ARRAY_BYTES))), version]


def _iterator_summary(iterator: Any) -> Any:
    kind = type(iterator)
    if kind is itertools.count:
        return [repr(iterator)]
    if kind is GeneratorType:
        is_leftover = iterator.gi_frame is None or is_stage_iterator(iterator)
        is_ours = not is_leftover and iterator.gi_frame.f_globals.get("__name__", "").startswith(
            "safeloader."
        )
        return _NOTHING if is_leftover or is_ours else Unreadable(id(iterator))
    if kind.__module__ not in ("builtins", "itertools"):
        return kind
    return [operator.length_hint(iterator)] if hasattr(kind, "__length_hint__") else Unreadable(id(iterator))


def _generator_bytes(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return tensor_bytes(generator.get_state())
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def _parts(value: Any, packages: set[str]) -> Iterator[tuple[str, Any, bool]]:
    """Each part's step of the path, the part, and whether the script shares it."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        items = _items_of(value, _NESTED_ITEMS)
        if not PLAIN_TYPES.issuperset(map(type, items)):
            for index, item in enumerate(items):
                if type(item) not in PLAIN_TYPES:
                    yield f"[{index}]", item, False
    if kind is FunctionType:
        yield from _captured_by(value, packages)
    elif issubclass(kind, (type, ModuleType)):
        if _is_users(value, packages):
            yield from _members_of(value)
    elif is_generator(value) or (_is_stdlib(kind) and not issubclass(kind, _HOLDERS)):
        return
    else:
        module = issubclass(kind, torch.nn.Module)
        for name, part in named_parts(value).items():
            if not (module and ("hook" in name or name in ("training", "_parameters"))):
                yield f".{name}", part, False
        if kind is MethodType:
            yield "()", value.__func__, True
        if _is_users(kind, packages):
            yield "()", kind, True


def _captured_by(function: FunctionType, packages: set[str]) -> Iterator[tuple[str, Any, bool]]:
    for name, part in closure_of(function).items():
        yield f".{name}", part, True
    if not _is_users(function, packages):
        return
    assigned = _assigned_globals(function.__code__)
    for name, part in globals_of(function).items():
        if type(part) not in PLAIN_TYPES:
            yield f".{name}", part, True
    for name in assigned:
        yield f".{name}", function.__globals__.get(name), True
    for index, part in enumerate([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]):
        if type(part) not in PLAIN_TYPES:
            yield f"[default {index}]", part, True
    for name, part in vars(function).items():
        yield f".{name}", part, True


def _members_of(namespace: Any) -> Iterator[tuple[str, Any, bool]]:
    """A class's methods and attributes, or the data of a module of the user's."""
    is_class = isinstance(namespace, type)
    for name, part in vars(namespace).copy().items():
        kind: Any = type(part)
        if kind is FunctionType:
            if is_class:
                yield f".{name}", getattr(part, "__wrapped__", part), True
        elif issubclass(kind, (staticmethod, classmethod)):
            yield f".{name}", part.__func__, True
        elif (
            _is_data_type(kind) and name != "type" and not name.startswith(("__", "_abc_", "_datapipe_type"))
        ):
            yield f".{name}", part, True
    for base in namespace.__bases__ if is_class else ():
        yield f"({base.__name__})", base, True


@functools.lru_cache(maxsize=1024)
def _is_data_type(kind: Any) -> bool:
    return not (issubclass(kind, (ModuleType, type)) or hasattr(kind, "__get__"))


@functools.lru_cache(maxsize=1024)
def _assigned_globals(code: CodeType) -> frozenset[str]:
    instructions = (each for part in code_objects(code) for each in dis.get_instructions(part))
    return frozenset(each.argval for each in instructions if each.opname == "STORE_GLOBAL")


def _package_of(value: Any) -> str:
    while isinstance(value, (functools.partial, MethodType)):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    return _module_of(value).partition(".")[0]


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    return str(value.__module__ if issubclass(type(value), (type, FunctionType)) else type(value).__module__)


def _is_stdlib(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def _is_users(code: Any, packages: set[str]) -> bool:
    """Whether a class, function or module is in a package that the stage was given, or in none installed."""
    name = _module_of(code)
    package = name.partition(".")[0]
    if package in _LIBRARIES:
        return False
    path = str(vars(sys.modules[name]).get("__file__")) if name in sys.modules else ""
    return package in packages or "-packages" not in path
