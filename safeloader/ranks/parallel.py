"""Give the same batches to ranks at the same place in parallel groups, such as tensor-parallel peers.

Ranks outside a loader's group may have no loader at all, so no group can wait for another. They agree
through the job's store: the first group to begin an epoch leaves its seed there, and the others take it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import socket
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist

from safeloader.engine.digests import quick_digest
from safeloader.errors import Checks, LintError, LintWarning, RankError, warn_user
from safeloader.ranks.group import Ranks
from safeloader.ranks.rendezvous import JobStore

_COMPARED_ITEMS = 4
_AGREEING = "was agreeing with parallel groups"


@dataclass(frozen=True)
class Start:
    """How one group means to begin an epoch."""

    seeds: Any  # As JSON.
    number: int
    delivered: int
    digest: str  # Of the pipeline and its arguments.
    resumed: bool
    seeded: bool  # By `loader.seed`.
    has_service: bool


def agree_with_parallel_groups(ranks: Ranks, shape: str, start: Start) -> Any:
    """The seeds to use. Groups are parallel if they are of one size, and read one pipeline.

    Without a seed, the pipelines need only have the same `shape`, since any seed will do for them.
    """
    if not ranks.has_outsiders:
        return start.seeds
    attempt, both = _attempt(), None
    epoch, occasion = attempt.begin(f"{ranks.size}/{start.digest}", start.number)
    ranks.occasion = occasion
    if ranks.rank == 0:
        if not (start.seeded or start.resumed):
            drawn = attempt.store.claim(f"{ranks.size}/{shape}/{epoch}", json.dumps(start.seeds))
            start = replace(start, seeds=json.loads(drawn))
        proposal = json.dumps([dist.get_rank(), vars(start)])
        both = proposal, attempt.store.claim(occasion, proposal)
    (_, own), (leader, first) = map(json.loads, ranks.exchange(_AGREEING, both)[0])
    ours, theirs = Start(**own), Start(**first)
    other_seeds = theirs.seeds != ours.seeds
    if (theirs.number, theirs.delivered) != (ours.number, ours.delivered) or (ours.resumed and other_seeds):
        raise RankError(
            f"Rank {dist.get_rank()} and rank {leader} are in parallel groups with the same pipeline, but "
            "they start this epoch from different states, so their batches would differ. Load the same "
            "state on every rank."
        )
    if other_seeds and ours.seeded and ranks.rank == 0:
        warn_user(
            f"Rank {leader}, in a parallel group, began this epoch first and with another seed, which rank "
            f"{dist.get_rank()} has taken so that their batches are the same. To make the run repeatable, "
            "give loader.seed() the same number on every rank."
        )
    return theirs.seeds


def compared_with_peers(items: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    """The epoch's items. Agreed seeds cannot reach a generator of the user's, but the first items show it."""
    occasion, ranks.occasion = ranks.occasion, None
    if occasion is None or ranks.is_outdated:
        return items

    store, rank = _attempt().store, dist.get_rank()

    def first_items() -> Iterator[Any]:
        for index, item in enumerate(islice(items, _COMPARED_ITEMS)):
            ours = theirs = str(quick_digest(item))
            with contextlib.suppress(RuntimeError, ValueError):  # The store goes when rank 0 does.
                key = f"{occasion}/{ranks.rank}/{index}"
                peer, theirs = store.claim(key, f"{rank} {ours}").split()
            if theirs != ours:
                warn_user(
                    f"Rank {rank} and rank {peer} are at the same place in parallel groups, but "
                    f"item {index} of this epoch differs between them. A stage has an unseeded generator of "
                    "its own, or draws random numbers in a prefetching thread of the main process. Give that "
                    "stage a set_seed(seed) method, or use workers."
                )
            yield item
            if theirs != ours:
                return

    return chain(first_items(), items)


def compare_unshared_seeds(shape: str, start: Start, checks: Checks) -> None:
    """For a pipeline that shuffles and then shards by hand. The ranks that come later do the comparing."""
    attempt = _attempt()
    _, occasion = attempt.begin(f"by hand/{shape}", start.number)
    # Without a seed or a service, shufflers draw from torch's generator.
    drawn_from = (
        None if start.seeded or start.resumed or start.has_service else torch.get_rng_state().tolist()
    )
    ours = hashlib.sha256(repr((start.seeds, drawn_from)).encode()).hexdigest()
    first, theirs = attempt.store.claim(occasion, f"{dist.get_rank()} {ours}").split()
    action = checks.action("streams-disagree") if theirs != ours else "ignore"
    message = (
        f"Ranks {first} and {dist.get_rank()} shuffle with different seeds, and then each takes its share by "
        "hand, so some samples would arrive twice and as many never. Let a DistributedReadingService shard, "
        "or call loader.seed() with the same number on every rank. "
        'Intended? rules={"streams-disagree": "off"}'
    )
    if action == "raise":
        raise LintError(message)
    if action == "warn":
        warn_user(message, LintWarning)


@dataclass
class _Attempt:
    """The part of the store that belongs to one `init_process_group`. torchrun keeps it over a restart."""

    store: JobStore
    begun: Counter[str] = field(default_factory=Counter)  # By this process.

    def begin(self, pipeline: str, number: int) -> tuple[str, str]:
        """Names for this epoch, alone and with its pipeline, that an extra loader on some ranks leaves alone.

        A pipeline's first epoch has one name whatever its number, so that different states meet.
        """
        self.begun.update([pipeline, f"{pipeline}/{number}"])
        epoch = f"{number}/{self.begun[f'{pipeline}/{number}']}"
        return epoch, f"{pipeline}/{'first' if self.begun[pipeline] == 1 else epoch}"


_attempts: weakref.WeakKeyDictionary[Any, _Attempt] = weakref.WeakKeyDictionary()


def _attempt() -> _Attempt:
    """An attempt is an old one if another process has been this rank in it, or torchrun has restarted."""
    world = dist.group.WORLD
    if world in _attempts:
        return _attempts[world]
    store = JobStore(f"safeloader/parallel/{dist.get_world_size()}/")
    agent = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}"
    claims = {
        f"agent/{agent}": os.environ.get("TORCHELASTIC_RESTART_COUNT") or "0",
        f"rank/{dist.get_rank()}": secrets.token_hex(8),
    }
    number = store.claim("attempt", "0")
    while any(store.claim(f"{number}/{key}", value) != value for key, value in claims.items()):
        number = store.replace("attempt", number, str(int(number) + 1))
    return _attempts.setdefault(world, _Attempt(JobStore(f"{store.prefix}{number}/")))
