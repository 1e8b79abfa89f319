"""The streams that an epoch is made of, and whether a loader on another topology can go on with them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

from safeloader.datasets.ranks import own_ranks
from safeloader.datasets.streams import Stream
from safeloader.errors import StateError
from safeloader.options import Options
from safeloader.plan.callables import function_behind, names_in, reachable_functions
from safeloader.plan.plan import Plan
from safeloader.plan.sharding import Axis, asks_about
from safeloader.services.topology import INIT_HOOKS, RESET_HOOKS, all_services, leaves, overrides, workers_of
from safeloader.stages import Role
from safeloader.upstream.api import DistributedReadingService
from safeloader.upstream.services import arguments_of

DISTRIBUTED, WORKERS, IN_PROCESS = "distributed", "workers", "in process"
_SERVICE_METHODS = ("initialize", "initialize_iteration", "finalize_iteration", "restore")
_RANK_NAMES = frozenset({"rank", "world_size", "global_rank", "dp_rank"})
_SHARDING_NAMES = _RANK_NAMES | {"apply_sharding", "get_rank", "get_world_size", "num_workers"}


@dataclass(frozen=True)
class Streams:
    """The topology that began an epoch, and so decides its items. Each of its ranks has one stream."""

    ranks: int
    workers: int
    services: list[str]  # The kind of each, in order. Each of them draws seeds.
    hooks: list[str]  # "init", "reset" or both.
    is_custom: bool  # A service has code of the user's.
    in_step: bool  # False where each of several ranks reads to its own end.
    balanced: bool
    epoch_length: int | None
    # `delivered` steps have used `delivered * dealt_to + offset` items of the global sequence.
    dealt_to: int
    offset: int = 0
    lengths: list[int | None] = field(default_factory=list)  # Empty until another topology has taken over.

    def __str__(self) -> str:
        each = " each" if self.ranks > 1 else ""
        return f"{_counted(self.ranks, 'rank')} with {_counted(self.workers, 'worker')}{each}"

    def runs_as(self, now: Streams, *, seeded: bool) -> bool:
        """Whether a loader that would begin an epoch as `now` makes these streams, and deals them alike."""
        # With a seed, no service at all seeds the stages as an in-process one does.
        none = [IN_PROCESS] if seeded else []
        same_seeding = (self.services or none) == (now.services or none)
        return (
            (self.ranks, self.workers) == (now.ranks, now.workers)
            and (DISTRIBUTED in self.services) == (DISTRIBUTED in now.services)
            and (same_seeding or (seeded and (self.is_custom or now.is_custom)))
            and (now.balanced or not self.balanced)
            and not self.lengths
        )


def streams_of(service: Any, options: Options, ranks: int) -> Streams:
    parts = list(leaves(service))
    return Streams(
        ranks,
        int(sum(map(workers_of, parts))),
        [
            DISTRIBUTED
            if isinstance(part, DistributedReadingService)
            else WORKERS
            if workers_of(part)
            else IN_PROCESS
            for part in parts
        ],
        sorted(hooks_of(service)),
        any(overrides(part, method) for part in all_services(service) for method in _SERVICE_METHODS),
        in_step=ranks == 1 or options.uneven_ranks != "keep",
        balanced=ranks > 1 and options.uneven_ranks == "balance",
        epoch_length=options.epoch_length and int(options.epoch_length),
        dealt_to=ranks,
    )


def hooks_of(service: Any) -> dict[str, Any]:
    """The hooks of the services that run the pipeline, by their kind."""
    return {
        kind: hook
        for part in leaves(service)
        for kind, names in (("init", INIT_HOOKS), ("reset", RESET_HOOKS))
        for hook in filter(None, map(arguments_of(part).get, names))
    }


def check_resharding(saved: Streams, now: Streams, plan: Plan, service: Any, *, ranks_alike: bool) -> None:
    """Raise a StateError unless a loader that runs as `now` can finish an epoch of the saved streams."""
    for obstacle in _obstacles(saved, now, plan, service, ranks_alike):
        raise StateError(
            f"The state was saved in mid-epoch on {saved}, and this loader has {now}. It cannot finish that "
            f"epoch, because {obstacle}. Resume as it was saved, or start a new epoch without this state."
        )


def _obstacles(saved: Streams, now: Streams, plan: Plan, service: Any, ranks_alike: bool) -> Iterator[str]:
    if saved.is_custom or now.is_custom:
        yield "a reading service of your own may change the pipeline for each topology"
    if saved.hooks != now.hooks:
        yield "the two do not have the same init and reset hooks"
    if now.hooks and max(map(len, (set(each.services) - {DISTRIBUTED} for each in (saved, now)))) > 1:
        yield "it is not certain which of several services had the hooks"
    for kind, hook in hooks_of(service).items():
        if names := _SHARDING_NAMES & _names_used_by(hook):
            yield f"the {kind} hook may shard by hand: it uses {min(names)}"
    if saved.in_step != now.in_step or (not saved.in_step and saved.ranks != now.ranks):
        yield 'with uneven_ranks="keep" each rank has a position of its own, which no other rank knows'
    if saved.ranks == now.ranks:
        return
    if not ranks_alike:
        yield "each rank gave the pipeline arguments of its own, such as its files"
    for step in plan.flow.steps:
        if step.spec.syncs_ranks and not (step is plan.flow.output and DISTRIBUTED in saved.services):
            yield f"{step.label} waits for every rank"
        if isinstance(step.pipe, Stream) and own_ranks(step.pipe.handle.dataset) > 1:
            yield f"the dataset of {step.label} divides itself among the ranks"
        picks = step.opaque or step.role in (Role.SOURCE, Role.FILTER, Role.EXPAND, Role.DEMUX)
        captured = (_captured_by(each) for each in reachable_functions(step.pipe)) if picks else ()
        if Axis.RANKS in asks_about(step) or any(_RANK_NAMES & names for names in captured):
            yield f"{step.label} may shard by hand: it looks up its rank"


def _names_used_by(hook: Any) -> set[str]:
    function = function_behind(hook)
    return {*(names_in(function) if function else ()), *(hook.keywords if isinstance(hook, partial) else ())}


def _captured_by(function: FunctionType) -> set[str]:
    """Not attributes, which may be what a service has passed to `apply_sharding`."""
    return {*function.__code__.co_freevars, *(names_in(function) & function.__globals__.keys())}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
