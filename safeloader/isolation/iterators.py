"""Pickling recipes for the `itertools` objects that stages keep, which Python 3.14 no longer has."""

from __future__ import annotations

import ast
import gc
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

_KNOWN = frozenset({itertools.count, itertools.repeat, itertools.cycle, itertools.chain, itertools.starmap})


def reduce_iterator(value: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` would return, for an iterator in the same position. None for any other object."""
    cls = type(value)
    if cls not in _KNOWN:
        return None
    # They show nothing as attributes, but list what they hold to the garbage collector.
    parts = gc.get_referents(value)
    if parts and parts[0] is cls:
        del parts[0]
    if cls is itertools.count:
        # A plain integer count is held in C, and only `repr` shows it.
        return cls, tuple(parts) if len(parts) == 2 else (ast.literal_eval(repr(value)[len("count") :]),)
    if cls is itertools.repeat:
        try:
            return cls, (parts[0], value.__length_hint__())
        except TypeError:
            return cls, (parts[0],)
    if cls is itertools.starmap:
        return cls, (parts[1], parts[0])
    if cls is itertools.chain:
        return _chain, tuple(parts)
    if len(parts) == 2:  # A cycle in its first round.
        return _cycle, tuple(parts)
    return cls, (list(itertools.islice(value, len(parts[0]))),)  # A whole round leaves it where it was.


def _chain(iterables: Any = (), current: Any = ()) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.chain([current], iterables))


def _cycle(unseen: Iterator[Any], seen: list[Any]) -> Iterator[Any]:
    cycle = itertools.cycle(itertools.chain(list(seen), unseen))
    deque(itertools.islice(cycle, len(seen)), maxlen=0)
    return cycle
