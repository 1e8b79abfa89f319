"""Which of the template's large data a working copy may share, because a run cannot change it."""

from __future__ import annotations

from typing import Any

from safeloader.plan.model import Graph, Stage
from safeloader.plan.placement import Process, place
from safeloader.plan.topology import Topology
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.stages import is_upstream


def unchanging_data(graph: Graph, large_data: dict[int, list[object]], topology: Topology) -> list[object]:
    """The parts of the template's `Copy.large_data` that no code in the main process gets to change.

    A stage that runs here may change its own data, and so may whoever gets its rows: a `map`, or the training
    loop. A worker changes only its own process's copy.
    """
    if topology.custom_services or (topology.hooks and not topology.workers):
        return []  # The user's code is given the whole graph in this process.
    safe: dict[int, object] = {}
    exposed: set[int] = set()
    for stage, process in place(graph, topology.workers).items():
        parts = {id(each): each for each in large_data.get(id(stage.pipe), ())}
        if process is Process.MAIN:
            is_safe = _yields_copies(stage.pipe) and all(map(_is_built_in, graph.readers[stage]))
        else:  # A rank's share is applied here, before the workers start.
            is_safe = _is_built_in(stage) or not (
                topology.shards_ranks and hasattr(stage.pipe, "apply_sharding")
            )
        if is_safe:
            safe |= parts
        else:
            exposed.update(parts)
    return [each for key, each in safe.items() if key not in exposed]


def _yields_copies(pipe: Any) -> bool:
    return type(pipe) is iter_pipes.IterableWrapper and bool(pipe.deepcopy)


def _is_built_in(stage: Stage) -> bool:
    return is_upstream(type(stage.pipe))
