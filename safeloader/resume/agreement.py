"""What the ranks tell one another as an epoch begins. Rank 0's seeds count, so any rank can use its state."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable
from typing import Any

from safeloader.errors import RankError, warn_user
from safeloader.execution.state.cross_epoch import SharedGenerator
from safeloader.resume.position import Epoch, Leader, Position
from safeloader.resume.setup import Setup

# Gives this rank's content to all, and returns what each rank gave.
Agree = Callable[[Any], list[Any]]


def on_resuming(agree: Agree, position: Position, *, is_new_run: bool) -> None:
    """Whether the loaded position stands, and whether later seeds come from torch's generator again."""
    epoch, entropy = position.epoch, position.entropy
    if position.loaded:
        entropy.look()
    resumed = epoch.number if epoch and position.is_resuming else None
    answers = agree([position.loaded, resumed, entropy.was_restored, position.remembers])
    position.remembers = any(answer[3] for answer in answers)
    if any(answer[2] for answer in answers):
        entropy.give_up()
    if not is_new_run:
        return
    if answers[0][0]:  # `seed(s + rank)` keeps the position on all ranks if it does on rank 0.
        position.undo_reseeding()
    # A rank that had run out when the states were saved resumes that same epoch, at its end.
    if epoch and epoch.finished and position.loaded and any(epoch.number == answer[1] for answer in answers):
        delivered = epoch.delivered
        position.rewind()
        epoch.delivered = delivered


def on_epoch(agree: Agree, position: Position, epoch: Epoch, setup: Setup, carried: str | None) -> str | None:
    """Give `epoch` rank 0's seeds. Returns something that the last epoch left on any rank."""
    place = [epoch.delivered if setup.lockstep else 0, len(position.history)]
    shares_generator = setup.world_size > 1 and setup.rank == 0 and epoch.seed is None
    generator = (
        base64.b64encode(zlib.compress(position.entropy.state())).decode() if shares_generator else None
    )
    seeds = [epoch.generator, epoch.repeat, epoch.seed, generator]
    answers = agree(
        [seeds if setup.rank == 0 or setup.world_size == 1 else None, place, setup.ranks_digest, carried]
    )
    (epoch.generator, epoch.repeat, seed, generator), (delivered, earlier), digest, _ = answers[0]
    if setup.world_size > 1 and setup.rank > 0:
        position.leader = Leader(
            seed, position.seed, generator and zlib.decompress(base64.b64decode(generator))
        )
        epoch.seed = seed
    position.ranks_alike = all(answer[2] == digest for answer in answers)
    for rank, (_, theirs, *_) in enumerate(answers):
        if theirs != [delivered, earlier]:
            raise RankError(
                f"Rank 0 starts this epoch at item {delivered} (replaying {earlier} epochs) but "
                f"rank {rank} at item {theirs[0]} (replaying {theirs[1]}). Load the same state on every rank."
            )
    return next((answer[3] for answer in answers if answer[3]), None)


def on_generators(
    agree: Agree, copies: list[SharedGenerator], epoch: Epoch, last: Epoch | None, after_break: bool
) -> list[str]:
    """The generators before a sharder that have to be reseeded, because their copies no longer agree.

    Copies that do agree keep upstream's order.
    """
    own: dict[str, list[Any]] = {}
    for key in dict.fromkeys(each.key for each in copies):
        first, *_ = same = [each for each in copies if each.key == key]
        digests = [each.digest for each in same]
        workers_differ = first.across_workers and len(set(digests)) > 1
        by_luck = after_break and first.of_mixture and not any(each.was_seeded for each in same)
        across_ranks = zlib.crc32(repr(digests).encode()) if first.across_ranks else None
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
        differ = any(each[0] for each in said) or len({each[1] for each in said}) > 1
        is_ours = not any(each[4] for each in said)  # One that a hook seeds is the user's to keep in step.
        should_agree = last is not None and epoch.number > 0 and (of_mixture or key in last.alike)
        if should_agree and is_ours and (differ or all(each[2] for each in said)):
            keys.append(key)
        if key in keys or not differ:
            alike.append(key)
    if keys and epoch.delivered:
        warn_user(
            "Reading the earlier epochs again did not bring a generator before the sharder back to where it "
            "was, so the rest of this epoch may repeat or miss samples. For an exact resume, shard before "
            "the stage that holds it."
        )
    epoch.alike = alike
    if keys:
        epoch.reseeds = keys
    return keys
