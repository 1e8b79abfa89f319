"""Agree among all streams on the generators before a sharder that have fallen out of step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safeloader.errors import StateError, warn_user
from safeloader.execution.memory import SharedGenerator
from safeloader.resume.position import Epoch

# Gives this rank's content to all, and returns what each rank gave.
Agree = Callable[[Any], list[Any]]


def on_generators(
    agree: Agree,
    copies: list[SharedGenerator],
    epoch: Epoch,
    last: Epoch | None,
    after_break: bool,
    is_fixed: bool,
) -> list[str]:
    """The generators before a sharder that have to be reseeded, because their copies no longer agree.

    Copies that do agree keep upstream's order. With `is_fixed`, the workers are spread over the ranks.
    """
    own: dict[str, list[Any]] = {}
    for key in dict.fromkeys(each.key for each in copies):
        first, *_ = same = [each for each in copies if each.key == key]
        digests = [each.digest for each in same]
        workers_differ = first.across_workers and len(set(digests)) > 1
        by_luck = after_break and first.of_mixture and not any(each.was_seeded for each in same)
        across_ranks = sorted(set(digests)) if first.across_ranks or is_fixed else None
        own[key] = [
            workers_differ,
            across_ranks,
            by_luck,
            first.of_mixture,
            any(each.was_seeded for each in same),
        ]
    answers, keys, alike = agree(own), [], []
    for key, (_, _, _, of_mixture, _) in answers[0].items():
        said = [answer[key] for answer in answers if key in answer]
        differ = any(each[0] for each in said) or any(each[1] != said[0][1] for each in said)
        is_ours = not any(each[4] for each in said)  # One that a hook seeds is the user's to keep in step.
        should_agree = last is not None and epoch.number > 0 and (of_mixture or key in last.alike)
        if should_agree and is_ours and (differ or all(each[2] for each in said)):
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
    epoch.alike = alike
    if keys:
        epoch.reseeds = keys
    return keys
