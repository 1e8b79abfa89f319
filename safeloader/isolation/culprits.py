"""Point at the part of an object that makes an operation on the whole fail."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

from safeloader.plan.links import PLAIN_TYPES
from safeloader.plan.parts import closure_of, globals_of, named_parts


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
    captured = {**globals_of(value), **closure_of(value)} if type(value) is FunctionType else {}
    yield from ((f".{name}", each) for name, each in {**captured, **named_parts(value)}.items())
