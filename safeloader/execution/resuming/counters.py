"""How far each stage had read at some item. A filter that now keeps other items shows in them."""

from __future__ import annotations

from typing import Any

# The stream's count, the executor's shape, and the counters of the nodes that are in a pass, by their keys.
Counters = tuple[int, int, tuple[tuple[int, Any], ...]]


def counters_differ(saved: Counters | None, now: Counters | None) -> bool:
    """A node that a seek has positioned has no counter until it is read again."""
    if saved is None or now is None or saved[:2] != now[:2]:
        return False
    known = dict(saved[2])
    return any(known.get(key, counter) != counter for key, counter in now[2])
