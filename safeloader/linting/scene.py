"""What a rule is given, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from safeloader.linting.analysis.meetings import Meeting, meetings_in
from safeloader.linting.analysis.sharding import Sharding, sharding_of
from safeloader.plan.flow import Flow, Step, build_flow
from safeloader.plan.model import build_graph
from safeloader.plan.placement import Process, dispatch_point, place
from safeloader.services.topology import Topology
from safeloader.upstream.api import DataPipe


class Loader(Enum):
    """Which loader will run the pipeline."""

    SAFE = auto()
    UPSTREAM = auto()
    CLASSIC = auto()  # torch.utils.data.DataLoader


@dataclass(frozen=True)
class Problem:
    step: Step
    message: str
    hint: str
    unless: str | None = None  # What might make the pipeline right after all. It turns an error to a warning.
    location: str | None = None  # If more exact than the start of the step's code.


@dataclass(frozen=True, eq=False)
class Scene:
    """A pipeline and how it will be run. Facts that several rules need are worked out once."""

    datapipe: DataPipe
    topology: Topology = field(default_factory=Topology)
    loader: Loader = Loader.SAFE
    share: tuple[object, ...] = ()
    loader_stages: Mapping[int, str] = field(default_factory=dict)  # Labels of a classic loader's arguments.

    @cached_property
    def flow(self) -> Flow:
        graph = build_graph(self.datapipe)
        processes = dict.fromkeys(graph.stages, Process.WORKER if self.topology.workers else Process.MAIN)
        if self.loader is not Loader.CLASSIC:
            with suppress(Exception):  # unsupported-placement reports an is_replicable() that raises.
                processes = place(graph, self.topology.workers)
        return build_flow(graph, processes, self.loader_stages)

    @cached_property
    def dispatch(self) -> Step | None:
        """The step whose items the dispatching process deals to the workers."""
        if not self.topology.workers or self.loader is Loader.CLASSIC:
            return None
        point = dispatch_point(self.flow.graph)
        return next((step for step in self.flow.steps if point in step.members), None)

    @cached_property
    def sharding(self) -> Sharding:
        return sharding_of(self.flow, self.topology, self.dispatch, classic=self.loader is Loader.CLASSIC)

    @cached_property
    def meetings(self) -> list[Meeting]:
        return meetings_in(self.flow)

    @property
    def graph_editor(self) -> str | None:
        """Code of the user's that gets the graph after the lint, and may change it."""
        return next(iter((*self.topology.hooks, *self.topology.custom_services)), None)

    def is_loader_argument(self, step: Step) -> bool:
        return id(step.pipe) in self.loader_stages
