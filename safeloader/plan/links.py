"""Find the stages that a stage reads from, in upstream's order, without pickling anything."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe
from safeloader.upstream.stages import settings_of

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_OPAQUE = (type, FunctionType, ModuleType)
_MAX_NESTING = 8
_SLICE = 4096
_MANY_REFERENCES = 7
_searched: ContextVar[dict[tuple[int, int], object] | None] = ContextVar("searched", default=None)


def inputs_of(pipe: DataPipe) -> list[DataPipe]:
    """One entry for each reference, so `s.zip(s)` lists `s` twice.

    Like upstream's services, this looks in attributes and in collections, but not inside a callable.
    """
    found: list[DataPipe] = []
    for value in settings_of(pipe).values():
        if type(value) in PLAIN_TYPES or value is pipe:
            continue
        if issubclass(type(value), DATAPIPE_TYPES):
            found.append(value)
        elif issubclass(type(value), Collection) and not (type(value) in (list, dict) and not value):
            found.extend(stage for stage in pipes_in(value) if stage is not pipe)
    return found


def pipes_in(value: object) -> list[DataPipe]:
    """The stages in `value`, or `value` itself if it is one."""
    searched = _searched.get()
    size = len(value) if type(value) in (list, tuple, dict) else 0  # type: ignore[arg-type]
    if searched and (id(value), size) in searched:
        return []
    if _any_pipe([value], _MAX_NESTING, set()):
        return list(_in_order(value, _MAX_NESTING, set()))
    if searched is not None and size > _SLICE:
        searched[id(value), size] = value
    return []


@contextmanager
def searching_once() -> Iterator[None]:
    """Look through each large payload only once in an operation that walks the graph several times."""
    token = _searched.set(dict(_searched.get() or {}))
    try:
        yield
    finally:
        _searched.reset(token)


def _in_order(value: Any, depth: int, seen: set[int]) -> Iterator[DataPipe]:
    if issubclass(type(value), DATAPIPE_TYPES):
        yield value
    elif depth and type(value) not in PLAIN_TYPES and id(value) not in seen:
        seen.add(id(value))
        for part in _parts(value):
            yield from _in_order(part, depth - 1, seen)


def _any_pipe(values: Iterable[Any], depth: int, seen: set[int]) -> bool:
    """Nearly every collection is payload, so rule stages out a slice at a time, by types alone."""
    remaining = iter(values)
    while batch := list(islice(remaining, _SLICE)):
        kinds = {kind for kind in set(map(type, batch)) if _has_parts(kind)}
        if any(issubclass(kind, DATAPIPE_TYPES) for kind in kinds):
            return True
        if kinds and depth:
            nested = {id(value): value for value in batch if type(value) in kinds}
            if _any_pipe(chain.from_iterable(_unseen_parts(nested, seen)), depth - 1, seen):
                return True
    return False


def _has_parts(kind: type) -> bool:
    return issubclass(kind, (dict, *_SEQUENCES)) or (
        kind.__dictoffset__ != 0 and not issubclass(kind, (*_OPAQUE, PurePath))
    )


def _unseen_parts(values: dict[int, Any], seen: set[int]) -> Iterator[Collection[Any]]:
    for key, value in values.items():
        if key not in seen:
            parts = _parts(value)
            # Remembering every small row would cost more memory than the rows themselves.
            if len(parts) > 64 or sys.getrefcount(value) > _MANY_REFERENCES:
                seen.add(key)
            yield parts


def _parts(value: Any) -> Collection[Any]:
    kind = type(value)
    if kind is list or kind is tuple:
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    for base in _SEQUENCES:
        if issubclass(kind, base):
            return list(base.__iter__(value))
    if issubclass(kind, _OPAQUE):
        return ()
    return list(attributes_of(value).values())


def attributes_of(value: object) -> dict[str, Any]:
    """An object's `__dict__`, or nothing, read without running its `__getattr__`."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}
