"""The streams that an epoch is made of, how their items are dealt, and where else they can run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

from safeloader.errors import ConfigError, StateError
from safeloader.graph.callables import function_behind, names_in, reachable_functions
from safeloader.graph.placement import Process
from safeloader.graph.plan import Axis, Plan, asks_about
from safeloader.graph.spec import Role
from safeloader.options import Options
from safeloader.ranks import dealing
from safeloader.services.topology import INIT_HOOKS, RESET_HOOKS, all_services, leaves, overrides, workers_of
from safeloader.upstream.api import DistributedReadingService
from safeloader.upstream.services import arguments_of

DISTRIBUTED, WORKERS, IN_PROCESS = "distributed", "workers", "in process"
_SERVICE_METHODS = ("initialize", "initialize_iteration", "finalize_iteration", "restore")
_RANK_NAMES = frozenset({"rank", "world_size", "global_rank", "dp_rank"})
_SHARDING_NAMES = _RANK_NAMES | {"apply_sharding", "get_rank", "get_world_size", "num_workers"}


@dataclass(frozen=True)
class Streams:
    """The ranks and workers as which an epoch is sharded and seeded, whichever processes run it.

    Its items come in sequences, which are dealt to the ranks in turn. A sequence is one of these ranks, with
    its workers' items merged. Under `num_streams` there is one rank, and each worker is a sequence.
    """

    ranks: int
    workers: int
    services: list[str]  # The kind of each, in order. Each of them draws seeds.
    hooks: list[str]  # "init", "reset" or both.
    is_custom: bool  # A service has code of the user's.
    in_step: bool  # False where each of several ranks reads to its own end.
    is_fixed: bool = False  # By `num_streams`.

    def __str__(self) -> str:
        if self.is_fixed:
            return f"num_streams={self.workers}"
        each = " each" if self.ranks > 1 else ""
        return f"{_counted(self.ranks, 'rank')} with {_counted(self.workers, 'worker')}{each}"

    @property
    def sequences(self) -> int:
        """How many of them one position covers."""
        return self.workers if self.is_fixed else self.ranks if self.in_step else 1

    def matches(self, now: Streams, *, seeded: bool) -> bool:
        """Whether a loader that would begin an epoch as `now` makes these very streams."""
        # With a seed, no service at all seeds the stages as an in-process one does.
        none = [IN_PROCESS] if seeded else []
        same_seeding = (self.services or none) == (now.services or none)
        return (
            (self.ranks, self.workers, self.in_step, self.is_fixed)
            == (now.ranks, now.workers, now.in_step, now.is_fixed)
            and (DISTRIBUTED in self.services) == (DISTRIBUTED in now.services)
            and (same_seeding or (seeded and (self.is_custom or now.is_custom)))
        )


@dataclass
class Dealt:
    """Which items of an epoch's global sequence each step uses. A step gives one item to each rank."""

    ranks: int = 1
    balanced: bool = False  # The sequence goes on until all have run out, and not only until one has.
    lengths: list[int | None] = field(default_factory=lambda: [None])  # Of the sequences that have run out.
    start: int = 0  # The items that earlier epochs took from an endless pipeline.
    offset: int = 0  # Those that were delivered on another number of ranks, and fill no step here.
    end: int | None = None  # Where `epoch_length` ends the epoch.
    has_moved: bool = False  # Another topology has taken over.

    def used(self, steps: int) -> int:
        return max(self.start + self.offset + steps * self.ranks, 0)

    def taken(self, steps: int) -> list[int]:
        """How many items of each sequence the epoch's first steps have used."""
        return dealing.taken(self.used(steps), self.lengths)

    def taken_from(self, sequences: Sequence[int], steps: int) -> int:
        """The same, for some of the sequences together."""
        if len(sequences) == len(self.lengths):
            return self.used(steps)
        taken = self.taken(steps)
        return sum(taken[each] for each in sequences)

    @property
    def steps(self) -> int | None:
        """In the whole epoch, if `epoch_length` has fixed that."""
        return None if self.end is None else (self.end - self.start - self.offset) // self.ranks


def streams_of(service: Any, options: Options, ranks: int) -> Streams:
    parts, hooks = list(leaves(service)), sorted(hooks_of(service))
    is_custom = any(overrides(part, method) for part in all_services(service) for method in _SERVICE_METHODS)
    if options.num_streams:
        return Streams(1, int(options.num_streams), [WORKERS], hooks, is_custom, in_step=True, is_fixed=True)
    in_step = ranks == 1 or options.uneven_ranks != "keep"
    return Streams(
        ranks, int(sum(map(workers_of, parts))), list(map(_kind_of, parts)), hooks, is_custom, in_step
    )


def _kind_of(service: Any) -> str:
    if isinstance(service, DistributedReadingService):
        return DISTRIBUTED
    return WORKERS if workers_of(service) else IN_PROCESS


def hooks_of(service: Any) -> dict[str, Any]:
    """The hooks of the services that run the pipeline, by their kind."""
    return {
        kind: hook
        for part in leaves(service)
        for kind, names in (("init", INIT_HOOKS), ("reset", RESET_HOOKS))
        for hook in filter(None, map(arguments_of(part).get, names))
    }


def check_fixed_streams(plan: Plan, service: Any, options: Options) -> None:
    """Raise a ConfigError unless the pipeline can be cut into `num_streams` independent streams."""
    for obstacle in _obstacles_to_fixing(plan, service, options):
        raise ConfigError(
            "num_streams needs copies of the pipeline that can run on any worker of any rank, but "
            f"{obstacle}, or leave num_streams out."
        )


def _obstacles_to_fixing(plan: Plan, service: Any, options: Options) -> Iterator[str]:
    for part in all_services(service):
        if any(overrides(part, method) for method in _SERVICE_METHODS):
            yield f"{type(part).__name__} may change the pipeline on each rank. Use the built-in services"
    if options.uneven_ranks != "balance":
        yield f'uneven_ranks="{options.uneven_ranks}" would make the items depend on the ranks. Remove it'
    for step in plan.flow.steps:
        if step.role is Role.DISPATCH:
            yield f"{step.label} feeds them all from one process. Use .sharding_filter() in its place"
        if step.process is Process.MAIN and not step.spec.only_passes_on:
            yield f"{step.label} runs in the main process, on the items of them all. Make it replicable"
        if step.spec.syncs_ranks and step is not plan.flow.output:
            yield f"{step.label} waits for every rank. Remove it"
        if step.spec.reads_in_thread and step.process is Process.WORKER and not options.optimize:
            yield f"under optimize=False, {step.label} runs a thread beside the other streams. Remove it"
        if step.setting("own_data"):
            yield "from_dataset has other samples on each rank. Give every rank the whole dataset"
        if Axis.RANKS in asks_about(step):
            yield f"{step.label} looks up its rank. Leave the division to .sharding_filter()"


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
    for kind, hook in {} if saved.is_fixed else hooks_of(service).items():
        if names := _SHARDING_NAMES & _names_used_by(hook):
            yield f"the {kind} hook may shard by hand: it uses {min(names)}"
    if saved.in_step != now.in_step or (not saved.in_step and saved.ranks != now.ranks):
        yield 'with uneven_ranks="keep" each rank has a position of its own, which no other rank knows'
    if saved.is_fixed or (saved.ranks == now.ranks and not now.is_fixed):
        return
    if not ranks_alike:
        yield "each rank gave the pipeline arguments of its own, such as its files"
    for step in plan.flow.steps:
        if step.spec.syncs_ranks and not (step is plan.flow.output and DISTRIBUTED in saved.services):
            yield f"{step.label} waits for every rank"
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
