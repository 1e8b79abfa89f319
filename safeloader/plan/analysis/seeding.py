"""Find orders that will differ between ranks, from one process and before anything runs."""

from __future__ import annotations

import os
import random
from functools import cache
from itertools import islice
from typing import Any

_WORDS = 624
_MASK = 0xFFFFFFFF


def was_seeded(generator: random.Random) -> bool | None:
    """Tell a `Random(seed)` from a `Random()`. None once it has been drawn from.

    SampleMultiplexer does not keep its `seed` argument, so the generator's state is the only evidence.
    The Mersenne Twister mixes its key into its state in two passes, and both can be undone. A seed is a
    short key, repeated to fill the state. Without a seed, the key is 624 words from the operating system.
    """
    *state, position = generator.getstate()[1]
    if position != _WORDS or state[0] != 0x80000000:
        return None
    mixed = {i: ((state[i] + i) ^ _spread(state[i - 1], 1566083941)) & _MASK for i in range(3, _WORDS)}
    start = _initial_state()
    key = {(mixed[i] - (start[i] ^ _spread(mixed[i - 1], 1664525))) & _MASK for i in range(4, _WORDS)}
    return len(key) < _WORDS // 2


def _spread(word: int, factor: int) -> int:
    return ((word ^ (word >> 30)) * factor) & _MASK


@cache
def _initial_state() -> list[int]:
    state = [19650218]
    for i in range(1, _WORDS):
        state.append((_spread(state[-1], 1812433253) + i) & _MASK)
    return state


def is_ordered_by_salted_hash(items: Any) -> bool:
    """Whether `items` is a set of strings or paths, which each new interpreter orders differently."""
    if (
        type(items) not in (set, frozenset)
        or len(items) < 2
        or os.environ.get("PYTHONHASHSEED", "").isdigit()
    ):
        return False
    parts = (part for item in islice(items, 64) for part in (item if type(item) is tuple else (item,)))
    return any(issubclass(type(part), str | bytes | os.PathLike) for part in parts)
