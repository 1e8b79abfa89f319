"""Point at the part of an object that makes an operation on the whole fail."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from safeloader.graph.links import PLAIN_TYPES, attributes_of


def find_culprit(value: object, attempt: Callable[[object], object]) -> tuple[str, object] | None:
    """The path to the innermost part on which `attempt` raises, and that part."""
    if not _fails(attempt, value):
        return None
    path, seen = "", {id(value)}
    while True:
        for step, part in _labelled_parts(value):
            if type(part) not in PLAIN_TYPES and id(part) not in seen and _fails(attempt, part):
                seen.add(id(part))
                path, value = path + step, part
                break
        else:
            return path, value


def _fails(attempt: Callable[[object], object], value: object) -> bool:
    try:
        attempt(value)
    except Exception:
        return True
    return False


def _labelled_parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield f"[{key!r}]", each
            yield ".keys()", key
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", each) for index, each in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif inspect.isfunction(value):
        captured = inspect.getclosurevars(value)
        yield from ((f".{name}", each) for name, each in {**captured.globals, **captured.nonlocals}.items())
    yield from ((f".{name}", each) for name, each in attributes_of(value).items())
    for name in getattr(type(value), "__slots__", ()):
        yield f".{name}", getattr(value, name, None)
