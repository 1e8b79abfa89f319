"""Point at the part of an object that makes an operation on the whole fail."""

from __future__ import annotations

from collections.abc import Callable

from safeloader.plan.parts import PLAIN_TYPES, parts_of


def find_culprit(value: object, attempt: Callable[[object], object]) -> tuple[str, object] | None:
    """The path to the innermost part on which `attempt` raises, and that part."""
    if not _fails(attempt, value):
        return None
    path, seen = "", {id(value)}
    while True:
        for step, part, _ in parts_of(value):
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
