"""Find the stages that a stage reads from, in upstream's order, without pickling anything."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from safeloader.plan.parts import MAX_DEPTH, PLAIN_TYPES, SLICE, contents_of, nested_types
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe
from safeloader.upstream.stages import is_shard_table, is_stage, settings_of

_HOLD_NO_STAGES = PLAIN_TYPES | {FunctionType}
_searched: ContextVar[dict[tuple[int, int], object] | None] = ContextVar("searched", default=None)


def inputs_of(pipe: DataPipe) -> list[DataPipe]:
    """One entry for each reference, so `s.zip(s)` lists `s` twice.

    Like upstream's services, this looks in attributes and in collections, but not inside a callable.
    """
    found: list[DataPipe] = []
    for name, value in settings_of(pipe).items():
        if type(value) in _HOLD_NO_STAGES or value is pipe or is_shard_table(pipe, name):
            continue
        if is_stage(value):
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
    if any(issubclass(kind, DATAPIPE_TYPES) for kind in nested_types([value])):
        return list(_in_order(value, MAX_DEPTH, set()))
    if searched is not None and size > SLICE:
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
    if is_stage(value):
        yield value
    elif depth and type(value) not in PLAIN_TYPES and id(value) not in seen:
        seen.add(id(value))
        for part in contents_of(value):
            yield from _in_order(part, depth - 1, seen)
