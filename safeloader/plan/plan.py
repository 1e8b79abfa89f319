"""The plan: a pipeline and how it will be run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from safeloader.plan.flow import Flow, Step, build_flow
from safeloader.plan.model import Graph, Stage, build_graph
from safeloader.plan.placement import Process, dispatch_point, place
from safeloader.plan.sharding import Sharding, sharding_of
from safeloader.plan.topology import Topology
from safeloader.upstream.api import DataPipe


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
