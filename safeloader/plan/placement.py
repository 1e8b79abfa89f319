"""Which process runs each stage, as upstream's multiprocessing service splits the graph."""

from __future__ import annotations

from enum import Enum

from safeloader.plan.model import Graph, Stage
from safeloader.stages import Role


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
