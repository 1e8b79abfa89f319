"""The processes and ranks that run a pipeline, and which of them upstream's service gives each stage."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from safeloader.graph.model import Graph, Stage
from safeloader.graph.spec import Role


@dataclass(frozen=True)
class Topology:
    """What a reading service will do to a pipeline. `services.topology.topology_of` reads it off one."""

    workers: int = 0  # Worker processes on each rank.
    group_size: int = 1  # Data-parallel ranks, whether or not the service shards for them.
    shards_ranks: bool = False  # A DistributedReadingService takes part.
    shards_workers: bool = False  # Sharders get a MULTIPROCESSING share, if only 1 of 1.
    start_method: str | None = None  # None without workers.
    hooks: tuple[str, ...] = ()  # Arguments, such as "worker_init_fn", whose code may change the graph.
    custom_services: tuple[str, ...] = ()  # Classes of the user's whose code may change the graph.
    unit: str = "workers"  # What messages call them: "streams" under `num_streams`.

    @property
    def ranks(self) -> int:
        """The ranks that the data is divided among."""
        return self.group_size if self.shards_ranks else 1

    @property
    def replicas(self) -> int:
        return self.ranks * max(self.workers, 1)


class Process(Enum):
    """The kinds of process on one rank."""

    DISPATCHER = "dispatching process"
    WORKER = "worker process"
    MAIN = "main process"


def place(graph: Graph, workers: int) -> dict[Stage, Process]:
    if not workers:
        return dict.fromkeys(graph.stages, Process.MAIN)
    last = dispatch_point(graph)
    dispatched = {last, *graph.before(last)} if last else set()
    placed: dict[Stage, Process] = {}
    for stage in graph.stages:
        if stage in dispatched:
            placed[stage] = Process.DISPATCHER
        elif not is_replicable(stage) or any(placed[each] is Process.MAIN for each in stage.inputs):
            placed[stage] = Process.MAIN
        else:
            placed[stage] = Process.WORKER
    return placed


def is_replicable(stage: Stage) -> bool:
    if not hasattr(type(stage.pipe), "is_replicable") and "is_replicable" not in vars(stage.pipe):
        return True
    return bool(stage.pipe.is_replicable())


def dispatch_point(graph: Graph) -> Stage | None:
    """The stage whose items are dealt to the workers: where all that feeds a dispatcher has joined."""
    dispatchers = [stage for stage in graph.stages if stage.spec.role is Role.DISPATCH]
    serial = {*dispatchers, *graph.before(*dispatchers)}
    joined: dict[Stage, Stage] = {}
    for stage in graph.stages:
        below = {joined[each] for each in stage.inputs if each in joined}
        if stage in serial or len(below) > 1:
            joined[stage] = stage
        elif below:
            joined[stage] = below.pop()
    return joined.get(graph.output)
