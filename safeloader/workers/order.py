"""The merge order: one item from each worker in turn, passing over those that have finished."""

from __future__ import annotations

from collections.abc import Sequence


def shares(count: int, lengths: Sequence[float]) -> list[int]:
    """How many of the first `count` merged items each worker supplied. A length may be infinite."""
    rounds, rest = divmod(count, len(lengths))
    if min(lengths) > rounds:
        return [rounds + (worker < rest) for worker in range(len(lengths))]
    low, high = 0, count
    while low < high:  # The number of complete rounds.
        middle = (low + high + 1) // 2
        if sum(min(length, middle) for length in lengths) <= count:
            low = middle
        else:
            high = middle - 1
    taken = [int(min(length, low)) for length in lengths]
    unfinished = [worker for worker, length in enumerate(lengths) if length > low]
    for worker in unfinished[: count - sum(taken)]:
        taken[worker] += 1
    return taken


def turn_order(taken: Sequence[int]) -> list[int]:
    """The workers, from the one whose turn it is after they have supplied `taken`."""
    return sorted(range(len(taken)), key=taken.__getitem__)
