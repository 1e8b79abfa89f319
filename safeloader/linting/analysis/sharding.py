"""Where the data is divided among workers and among ranks."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag, auto

from safeloader.plan.callables import names_in, reachable_functions
from safeloader.plan.flow import Flow, Step
from safeloader.plan.placement import Process
from safeloader.services.topology import Topology
from safeloader.stages import Role
from safeloader.upstream.api import SHARDING_PRIORITIES, iter_pipes


class Axis(Flag):
    NONE = 0
    WORKERS = auto()
    RANKS = auto()


@dataclass(frozen=True)
class Sharding:
    topology: Topology
    told: dict[Step, Axis]  # For each sharder, the axes for which the service calls its apply_sharding.
    divides: dict[Step, Axis]  # The steps that really divide their items, the dispatch point among them.
    replicated: dict[Step, Axis]  # The axes along which several copies of a step run.
    divided: dict[Step, Axis]  # Those of them along which its copies get only a share.
    sharder_before: dict[Step, Step]

    def count(self, axes: Axis) -> int:
        workers = self.topology.workers if Axis.WORKERS in axes else 1
        return workers * (self.topology.ranks if Axis.RANKS in axes else 1)

    def describe(self, axes: Axis) -> str:
        """Such as "4 workers"."""
        if Axis.WORKERS in axes and Axis.RANKS in axes:
            return f"{self.count(axes)} workers ({self.topology.ranks} ranks x {self.topology.workers})"
        return f"{self.count(axes)} {'workers' if Axis.WORKERS in axes else 'ranks'}"


def sharding_of(flow: Flow, topology: Topology, dispatch: Step | None, *, classic: bool) -> Sharding:
    ranks = Axis.RANKS if topology.ranks > 1 else Axis.NONE
    workers = Axis.WORKERS if topology.workers > 1 else Axis.NONE
    replicated = {step: ranks | workers if step.process is Process.WORKER else ranks for step in flow.steps}
    told: dict[Step, Axis] = {}
    divides: dict[Step, Axis] = {}
    divided: dict[Step, Axis] = {}
    dispatched: set[Step] = set()
    for step in flow.steps:
        if step is dispatch or not dispatched.isdisjoint(step.inputs):
            dispatched.add(step)
        own = workers if step is dispatch else Axis.NONE
        if step.role is Role.SHARD:
            in_reach = not topology.workers or (step.process is Process.WORKER and step not in dispatched)
            told[step] = Axis.RANKS if topology.shards_ranks else Axis.NONE
            told[step] |= Axis.WORKERS if topology.shards_workers and in_reach else Axis.NONE
            own |= told[step] & _obeyed(step, classic) & replicated[step]
        if own:
            divides[step] = own
        arriving = Axis.NONE
        for feed in step.feeds:
            arriving |= divided[feed] | divides.get(feed, Axis.NONE)
        divided[step] = arriving & replicated[step]
    return Sharding(topology, told, divides, replicated, divided, flow.nearest_before(divides.__contains__))


def _obeyed(sharder: Step, classic: bool) -> Axis:
    group = sharder.setting("sharding_group_filter") if sharder.is_a(iter_pipes.ShardingFilter) else None
    # torch's DataLoader shards once, for all its workers on all ranks, in the DEFAULT group.
    if group is None or (classic and group == SHARDING_PRIORITIES.DEFAULT):
        return Axis.WORKERS | Axis.RANKS
    by_group = {
        SHARDING_PRIORITIES.DISTRIBUTED: Axis.RANKS,
        SHARDING_PRIORITIES.MULTIPROCESSING: Axis.WORKERS,
    }
    return Axis.NONE if classic else by_group.get(group, Axis.NONE)


def asks_about(step: Step) -> Axis:
    """The axes on which the user's code in a step looks up its place, as it must to shard by hand."""
    can_drop = step.opaque or step.role in (Role.SOURCE, Role.FILTER, Role.EXPAND, Role.DEMUX)
    names = {name for each in reachable_functions(step.pipe) for name in names_in(each)} if can_drop else ()
    workers = Axis.WORKERS if "get_worker_info" in names else Axis.NONE
    return workers | (Axis.RANKS if "get_rank" in names else Axis.NONE)
