"""The plan: a pipeline, how it will be run, and where its data is divided among workers and ranks."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from functools import cached_property

from safeloader.graph.callables import names_in, reachable_functions
from safeloader.graph.flow import Flow, Step, build_flow
from safeloader.graph.model import Graph, Stage, build_graph
from safeloader.graph.placement import Process, Topology, dispatch_point, place
from safeloader.graph.spec import Role
from safeloader.upstream.api import SHARDING_PRIORITIES, DataPipe


class Axis(Flag):
    """The two ways in which a pipeline is replicated."""

    NONE = 0
    WORKERS = auto()
    RANKS = auto()


GROUPS = {Axis.RANKS: SHARDING_PRIORITIES.DISTRIBUTED, Axis.WORKERS: SHARDING_PRIORITIES.MULTIPROCESSING}


@dataclass(frozen=True)
class Sharding:
    """Each step's replicas, and the sharders that make them differ."""

    topology: Topology
    told: dict[Step, Axis]  # For each sharder, the axes for which the service calls its apply_sharding.
    divides: dict[Step, Axis]  # The steps that really divide their items, the dispatch point among them.
    replicated: dict[Step, Axis]  # The axes along which several copies of a step run.
    divided: dict[Step, Axis]  # Those of them along which its copies get only a share.
    sharder_before: dict[Step, Step]

    def count(self, axes: Axis) -> int:
        workers = self.topology.workers if Axis.WORKERS in axes else 1
        return workers * (self.topology.ranks if Axis.RANKS in axes else 1)

    def shard_of(self, sharder: Step, rank: int, worker: int) -> tuple[int, int]:
        """The number of shares that a `sharding_filter` makes, and the one that this replica keeps."""
        given = {Axis.RANKS: (self.topology.ranks, rank), Axis.WORKERS: (self.topology.workers or 1, worker)}
        groups = sharder.setting("groups") | {
            GROUPS[axis]: given[axis] for axis in given if axis in self.told[sharder]
        }
        shards, shard = 1, 0
        # `from_dataset` deals its batches to each rank in turn, and only then to the next worker.
        for group, (count, index) in sorted(groups.items(), reverse=bool(sharder.setting("ranks_first"))):
            if obeys(sharder, group):
                shards, shard = shards * count, shard * count + index
        return shards, shard

    def describe(self, axes: Axis) -> str:
        """Such as "4 workers"."""
        if Axis.WORKERS in axes and Axis.RANKS in axes:
            return f"{self.count(axes)} workers ({self.topology.ranks} ranks x {self.topology.workers})"
        return f"{self.count(axes)} {self.topology.unit if Axis.WORKERS in axes else 'ranks'}"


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
            own |= told[step] & _obeyed_axes(step, classic) & replicated[step]
        if own:
            divides[step] = own
        arriving = Axis.NONE
        for feed in step.feeds:
            arriving |= divided[feed] | divides.get(feed, Axis.NONE)
        divided[step] = arriving & replicated[step]
    return Sharding(topology, told, divides, replicated, divided, flow.nearest_before(divides.__contains__))


def obeys(sharder: Step, group: SHARDING_PRIORITIES) -> bool:
    """False if the sharder was limited to another group, as by `sharding_filter(DISTRIBUTED)`."""
    return not sharder.spec.has_shard_groups or sharder.setting("sharding_group_filter") in (None, group)


def _obeyed_axes(sharder: Step, classic: bool) -> Axis:
    axes = Axis.NONE
    for axis, group in GROUPS.items():
        # torch's DataLoader shards once, for all its workers on all ranks, in the DEFAULT group.
        axes |= axis if obeys(sharder, SHARDING_PRIORITIES.DEFAULT if classic else group) else Axis.NONE
    return axes


def asks_about(step: Step) -> Axis:
    """WORKERS if the step's code calls `get_worker_info`, and RANKS if it calls `get_rank`."""
    if step.spec.has_shard_groups and step.setting("own_data"):  # `from_dataset` reads a rank's own samples.
        return Axis.RANKS
    can_drop = step.opaque or step.role in (Role.SOURCE, Role.FILTER, Role.EXPAND, Role.DEMUX)
    names = {name for each in reachable_functions(step.pipe) for name in names_in(each)} if can_drop else ()
    workers = Axis.WORKERS if "get_worker_info" in names else Axis.NONE
    return workers | (Axis.RANKS if "get_rank" in names else Axis.NONE)


class Loader(Enum):
    """Which loader will run the pipeline."""

    SAFE = auto()
    UPSTREAM = auto()
    CLASSIC = auto()  # torch.utils.data.DataLoader


@dataclass(frozen=True, eq=False)
class Plan:
    """The graph with each stage's spec, process and shard. Each is worked out once, when first asked for."""

    datapipe: DataPipe
    topology: Topology = field(default_factory=Topology)
    loader: Loader = Loader.SAFE
    share: tuple[object, ...] = ()  # The objects that the loader does not copy.
    loader_stages: Mapping[int, str] = field(default_factory=dict)  # Labels of a classic loader's arguments.

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.datapipe)

    @cached_property
    def processes(self) -> Mapping[Stage, Process]:
        graph = self.graph
        if self.loader is not Loader.CLASSIC:
            with suppress(Exception):  # unsupported-placement reports an is_replicable() that raises.
                return place(graph, self.topology.workers)
        return dict.fromkeys(graph.stages, Process.WORKER if self.topology.workers else Process.MAIN)

    @cached_property
    def flow(self) -> Flow:
        return build_flow(self.graph, self.processes, self.loader_stages)

    @cached_property
    def dispatch(self) -> Step | None:
        """The step whose items the dispatching process deals to the workers."""
        dispatches = self.topology.workers and self.loader is not Loader.CLASSIC
        point = dispatch_point(self.graph) if dispatches else None
        return self.flow.step_of[point] if point else None

    @cached_property
    def sharding(self) -> Sharding:
        return sharding_of(self.flow, self.topology, self.dispatch, classic=self.loader is Loader.CLASSIC)

    @property
    def graph_editor(self) -> str | None:
        """A hook or a service of the user's that gets the graph later, and may change it."""
        return next(iter((*self.topology.hooks, *self.topology.custom_services)), None)

    def is_loader_argument(self, step: Step) -> bool:
        return id(step.pipe) in self.loader_stages
