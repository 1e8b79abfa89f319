"""Find the generators before a sharder whose copies have fallen out of step, as they do after a `break`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from safeloader.checkpoint.position import Epoch
from safeloader.engine.memory import SharedGenerator
from safeloader.errors import StateError, warn_user


class _Copies(NamedTuple):
    """What one rank says of its copies of a generator."""

    workers_differ: bool
    digests: list[int] | None  # None unless the other ranks must have the same.
    of_mixture: bool
    was_seeded: bool
    after_break: bool


def generators_to_reseed(
    agree: Callable[[Any], list[Any]],
    generators: list[SharedGenerator],
    epoch: Epoch,
    last: Epoch | None,
    *,
    after_break: bool,
    is_fixed: bool,
) -> list[str]:
    """Their keys, which are also noted in `epoch`. Copies that agree keep upstream's order.

    `agree` exchanges a message among the ranks. With `is_fixed`, the workers are spread over the ranks.
    """
    by_key: dict[str, list[SharedGenerator]] = {}
    for generator in generators:
        by_key.setdefault(generator.key, []).append(generator)
    answers = agree({key: _copies_of(each, after_break, is_fixed) for key, each in by_key.items()})
    keys, alike = [], []
    for key in answers[0]:
        first, *_ = said = [_Copies(*answer[key]) for answer in answers if key in answer]
        differ = any(each.workers_differ or each.digests != first.digests for each in said)
        should_agree = last is not None and epoch.number > 0 and (first.of_mixture or key in last.alike)
        is_users = any(each.was_seeded for each in said)  # A hook that seeds it keeps it in step.
        # After a break, a mixture's copies agree only if they happened to read equally far ahead.
        by_luck = first.of_mixture and all(each.after_break for each in said)
        if should_agree and not is_users and (differ or by_luck):
            keys.append(key)
        if key in keys or not differ:
            alike.append(key)
    if keys and epoch.delivered:
        message = (
            "Reading the earlier epochs again did not bring a generator before the sharder back to where it "
            "was, so the rest of this epoch may repeat or miss samples. For an exact resume, shard before "
            "the stage that holds it."
        )
        if epoch.is_current:
            raise StateError(f"{message} To start a new epoch instead, call seed() with another seed.")
        warn_user(message)  # The release that saved the state would have loaded it.
    epoch.alike, epoch.reseeds = alike, keys or epoch.reseeds
    return keys


def _copies_of(generators: list[SharedGenerator], after_break: bool, is_fixed: bool) -> _Copies:
    first, digests = generators[0], sorted({each.digest for each in generators})
    return _Copies(
        workers_differ=first.across_workers and len(digests) > 1,
        digests=digests if first.across_ranks or is_fixed else None,
        of_mixture=first.of_mixture,
        was_seeded=any(each.was_seeded for each in generators),
        after_break=after_break,
    )
