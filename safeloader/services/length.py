"""The exact number of items that one rank gets in an epoch."""

from __future__ import annotations

from typing import Any

from safeloader.plan.callables import names_in, reachable_functions
from safeloader.plan.lengths import Hidden, Length, length_of
from safeloader.plan.model import Graph, Stage
from safeloader.plan.placement import Process, dispatch_point, place
from safeloader.services.topology import Topology
from safeloader.stages import ENDLESS
from safeloader.stages.spec import share_of
from safeloader.upstream.api import SHARDING_PRIORITIES

_RANKS, _WORKERS = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING


def epoch_length(graph: Graph, topology: Topology, rank: int, *, lockstep: bool) -> int:
    """Raises a TypeError, as `len` expects, where the number is not certain."""
    for name in (*topology.hooks, *topology.custom_services):
        raise TypeError(f"The loader has no length: {name} may change the pipeline.")
    counter = _Counter(graph, topology)
    ranks = range(topology.ranks) if lockstep else [rank]
    lengths = [counter.on_rank(each) for each in ranks]
    for length in lengths:
        if isinstance(length, Hidden):
            raise TypeError(
                f"The loader has no length: {length.by.name} {length.why}. If you know the count at a point "
                "before the sharder, declare it there with .set_length(n)."
            )
    if len(ranks) > 1 and not counter.divides_ranks:
        raise TypeError(
            "The loader has no length: no sharder divides the ranks, so each may have its own data."
        )
    shortest = min(length for length in lengths if not isinstance(length, Hidden))
    if shortest == ENDLESS:
        raise TypeError("The loader has no length: cycle never ends.")
    return int(shortest)


class _Counter:
    def __init__(self, graph: Graph, topology: Topology) -> None:
        self.divides_ranks = False
        self._graph = graph
        self._topology = topology
        self._self_sharding = set(
            filter(self._may_shard_itself, graph.stages if topology.replicas > 1 else ())
        )
        self._placed = place(graph, topology.workers)
        self._dealt = dispatch_point(graph) if topology.workers else None
        # Upstream gives a worker's share to no sharder that the dispatcher feeds.
        self._fed = graph.after(self._dealt) if self._dealt else set()

    def on_rank(self, rank: int) -> Length:
        workers = self._topology.workers
        divided: set[Stage] = set()
        dispatcher = self._count(Process.DISPATCHER, {}, divided, rank, None)
        replicas = []
        for worker in range(workers):
            known = dict(dispatcher)
            if self._dealt:
                whole = known[self._dealt]
                known[self._dealt] = whole if isinstance(whole, Hidden) else share_of(whole, workers, worker)
                if workers > 1:
                    divided.add(self._dealt)
            replicas.append(self._count(Process.WORKER, known, divided, rank, worker))
        merged = {
            stage: _total([each[stage] for each in replicas]) for stage in (replicas[0] if replicas else ())
        }
        return self._count(Process.MAIN, merged, divided, rank, None)[self._graph.output]

    def _count(
        self, process: Process, known: dict[Stage, Length], divided: set[Stage], rank: int, worker: int | None
    ) -> dict[Stage, Length]:
        for stage in self._graph.stages:
            if self._placed[stage] is not process:
                continue
            if any(each in divided for each in stage.inputs):
                divided.add(stage)
            if stage.spec.has_shard_groups and not stage.spec.opaque and stage.inputs:
                shards, shard = self._shard(stage, rank, worker)
                whole = known[stage.inputs[0]]
                known[stage] = whole if isinstance(whole, Hidden) else share_of(whole, shards, shard)
                if shards > 1:
                    divided.add(stage)
            elif stage in self._self_sharding:
                known[stage] = Hidden(stage, "may take a share of its own, which its length does not show")
            else:
                known[stage] = length_of(stage, known, divided=stage in divided)
        return known

    def _shard(self, stage: Stage, rank: int, worker: int | None) -> tuple[int, int]:
        sharder: Any = stage.pipe
        groups = dict(sharder.groups)
        if self._topology.shards_ranks:
            groups[_RANKS] = self._topology.ranks, rank
        if worker is not None and stage not in self._fed:
            groups[_WORKERS] = self._topology.workers, worker
        elif self._topology.shards_workers and not self._topology.workers:
            groups[_WORKERS] = 1, 0
        shards, shard = 1, 0
        for group in sorted(groups):
            if sharder.sharding_group_filter in (None, group):
                count, index = groups[group]
                shards, shard = shards * count, shard * count + index
                self.divides_ranks |= group == _RANKS
        return shards, shard

    @staticmethod
    def _may_shard_itself(stage: Stage) -> bool:
        if not stage.spec.opaque and stage.inputs:
            return False
        names = {name for function in reachable_functions(stage.pipe) for name in names_in(function)}
        return hasattr(type(stage.pipe), "apply_sharding") or bool(names & {"get_worker_info", "get_rank"})


def _total(lengths: list[Length]) -> Length:
    hidden = next((each for each in lengths if isinstance(each, Hidden)), None)
    return hidden or sum(each for each in lengths if not isinstance(each, Hidden))
