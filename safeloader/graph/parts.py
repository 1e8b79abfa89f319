"""The one object walker: what an object holds, read without running any of its code.

`parts_of` takes one step, `search` and `walk` visit a bounded sample, and `nested_types` scans it all.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from safeloader.graph.callables import code_objects
from safeloader.upstream.api import DATAPIPE_TYPES

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range})
MAX_DEPTH = 8
SLICE = 4096  # Items that are scanned at a time.
_COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
_CODE = (type, FunctionType, ModuleType)
_SAMPLE = 128  # In `walk`, this many items stand for a longer collection.
_NESTED_SAMPLE = 8  # The same, inside an item that is itself a sample.
_MAX_VALUES = 4000


class Part(NamedTuple):
    """A value inside an object."""

    path: str  # Such as ".table[3].image".
    value: Any
    weight: float = 1  # How many like it the value stands for, where it is one of a sample.


def attributes_of(value: object) -> dict[str, Any]:
    """An object's `__dict__`, or nothing."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def named_parts(value: Any) -> dict[str, Any]:
    """A method's object, a partial's pieces, or else the attributes and slots."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType):
        return {"__self__": value.__self__}
    if issubclass(kind, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    parts = dict(attributes_of(value))
    for names in map(vars, kind.__mro__):
        for name, slot in list(names.items()) if names.get("__slots__") else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    parts[name] = slot.__get__(value)
    return parts


def closure_of(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, in its comprehensions and inner functions too."""
    module = function.__globals__
    return {name: module[name] for name in variables(function.__code__, "LOAD_GLOBAL") if name in module}


@functools.lru_cache(maxsize=4096)
def variables(code: CodeType, *operations: str) -> tuple[str, ...]:
    """The names that the code uses in these ways, in its order."""
    instructions = (each for part in code_objects(code) for each in dis.get_instructions(part))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname in operations))


def parts_of(value: Any, sample: int = sys.maxsize) -> Iterator[Part]:
    """At most `sample` of a collection's items, what a function captures, and then the named parts."""
    if base := _collection_base(value):
        yield from _items(value, base, sample)
    named = named_parts(value)
    if type(value) is FunctionType:
        defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        named = {**globals_of(value), **defaults, **closure_of(value), **named}
    yield from (Part(f".{name}", part) for name, part in named.items())


def _collection_base(value: object) -> Any:
    return next((base for base in _COLLECTIONS if issubclass(type(value), base)), None)


def _items(value: Any, base: Any, sample: int) -> Iterator[Part]:
    count = base.__len__(value)
    if base in (list, tuple):
        picked = [
            (place, base.__getitem__(value, place)) for place in range(0, count, -(-count // sample) or 1)
        ]
    else:
        picked = list(islice(dict.items(value) if base is dict else enumerate(base.__iter__(value)), sample))
    repeats = Counter(id(item) for _, item in picked)
    for key, item in picked:
        weight = count / len(picked) if repeats[id(item)] == 1 else 1  # A repeated object exists once.
        yield Part(f"[{key!r}]" if type(key) in PLAIN_TYPES else "[...]", item, weight)
        if type(key) not in PLAIN_TYPES:
            yield Part(".keys()", key, weight)


def search(roots: Iterable[Part], inside: Callable[[Part, int], Iterable[Part]], most: int) -> Iterator[Part]:
    """Each object once, nearest first. It stops looking inside objects once it has found `most` parts.

    `inside` gives the parts of an object that is so many steps from its root.
    """
    pending = deque((root, 0) for root in roots)
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
    while pending:
        part, depth = pending.popleft()
        if id(part.value) in seen:
            continue
        seen[id(part.value)] = part.value
        yield part
        for inner in inside(part, depth) if most > 0 else ():
            most -= 1
            pending.append((Part(part.path + inner.path, inner.value, part.weight * inner.weight), depth + 1))


def walk(roots: Iterable[Part], *, into_functions: bool, skip: Collection[int] = ()) -> Iterator[Part]:
    """The roots and a sample of what they hold, in bounded time however large they are.

    Stages, classes, modules, and the objects whose `id` is in `skip` are left out.
    """

    def is_wanted(part: Part) -> bool:
        return not (
            id(part.value) in skip or issubclass(type(part.value), (*DATAPIPE_TYPES, type, ModuleType))
        )

    def inside(part: Part, depth: int) -> Iterable[Part]:
        value, is_function = part.value, type(part.value) is FunctionType
        if type(value) in PLAIN_TYPES or depth >= MAX_DEPTH or (is_function and not into_functions):
            return ()
        # The functions that it calls would lead through whole libraries.
        called = (
            {id(each) for each in globals_of(value).values() if type(each) is FunctionType}
            if is_function
            else ()
        )
        parts = parts_of(value, _SAMPLE if part.weight == 1 else _NESTED_SAMPLE)
        return (each for each in parts if is_wanted(each) and id(each.value) not in called)

    return search(filter(is_wanted, roots), inside, _MAX_VALUES)


def contents_of(value: Any) -> Collection[Any]:
    """A collection's keys and items, or a plain object's attributes, without paths and without sampling."""
    if type(value) is list or type(value) is tuple:
        return value
    if issubclass(type(value), dict):
        return [*dict.keys(value), *dict.values(value)]
    if base := _collection_base(value):
        return list(base.__iter__(value))
    return () if issubclass(type(value), _CODE) else list(attributes_of(value).values())


def nested_types(
    values: Iterable[Any], depth: int = MAX_DEPTH, seen: set[int] | None = None
) -> Iterator[type]:
    """The types among `values` and their contents. `object` stands for whatever lies deeper than `depth`.

    It takes a slice at a time, so millions of rows cost little time and no memory.
    """
    remaining, seen = iter(values), set() if seen is None else seen
    while batch := list(islice(remaining, SLICE)):
        kinds = set(map(type, batch))
        yield from kinds
        if kinds := set(filter(_has_contents, kinds)):
            nested = {id(value): value for value in batch if type(value) in kinds}
            contents = chain.from_iterable(_unseen_contents(nested, seen))
            yield from nested_types(contents, depth - 1, seen) if depth else [object]


def _has_contents(kind: type) -> bool:
    return issubclass(kind, _COLLECTIONS) or (
        kind.__dictoffset__ != 0 and not issubclass(kind, (*_CODE, PurePath))
    )


def _unseen_contents(values: dict[int, Any], seen: set[int]) -> Iterator[Collection[Any]]:
    for key, value in values.items():
        if key not in seen:
            contents = contents_of(value)
            # Remember only large or much-shared objects: every small row would cost more than the rows do.
            if len(contents) > 64 or sys.getrefcount(value) > 7:
                seen.add(key)
            yield contents
