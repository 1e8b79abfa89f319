"""The exact number of items that one rank gets in an epoch."""

from __future__ import annotations

from safeloader.graph.lengths import Hidden, Length, length_of
from safeloader.graph.model import Graph, Stage
from safeloader.graph.placement import Process, Topology
from safeloader.graph.plan import Axis, Plan, asks_about
from safeloader.graph.spec import ENDLESS, Role, share_of

_HINT = "To make each epoch exactly n items on each rank, pass epoch_length=n to the loader."


def epoch_length(
    graph: Graph, topology: Topology, rank: int, *, lockstep: bool, balanced: bool = False
) -> int:
    """Raises a TypeError, as `len` expects, where the number is not certain."""
    for name in (*topology.hooks, *topology.custom_services):
        raise TypeError(f"The loader has no length: {name} may change the pipeline. {_HINT}")
    counter = _Counter(Plan(graph.output.pipe, topology))
    ranks = range(topology.ranks) if lockstep else [rank]
    lengths = [counter.on_rank(each) for each in ranks]
    for length in lengths:
        if isinstance(length, Hidden):
            raise TypeError(f"The loader has no length: {length.by.shown_name} {length.why}. {_HINT}")
    if len(ranks) > 1 and not counter.divides_ranks:
        raise TypeError(
            f"The loader has no length: no sharder divides the ranks, so each may have its own data. {_HINT}"
        )
    known = [length for length in lengths if not isinstance(length, Hidden)]
    total = sum(known) if balanced else min(known)
    if total == ENDLESS:
        raise TypeError(f"The loader has no length: cycle never ends. {_HINT}")
    return int(total) // (len(known) if balanced else 1)


class _Counter:
    """Works out every stage's length in each process of a rank, as the plan divides the items."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sharders = {
            step for step in plan.sharding.told if step.spec.has_shard_groups and not step.opaque
        }
        self._self_sharding = {
            step.members[-1]
            for step in (plan.flow.steps if plan.topology.replicas > 1 else ())
            if not step.is_sharded_source
            and (step.opaque or not step.inputs)
            and (step.role is Role.SHARD or asks_about(step))
        }
        self.divides_ranks = any(  # Or a DistributedSampler does, which gives the ranks equal shares.
            Axis.RANKS in plan.sharding.divides.get(each, Axis.NONE) or each.setting("own_data") == "equal"
            for each in self._sharders
        )

    def on_rank(self, rank: int) -> Length:
        workers, dispatch = self._plan.topology.workers, self._plan.dispatch
        divided: set[Stage] = set()
        dispatcher = self._count(Process.DISPATCHER, {}, divided, rank)
        replicas = []
        for worker in range(workers):
            known = dict(dispatcher)
            if dispatch:
                dealt = dispatch.members[-1]
                known[dealt] = _share(known[dealt], workers, worker)
                if workers > 1:
                    divided.add(dealt)
            replicas.append(self._count(Process.WORKER, known, divided, rank, worker))
        merged = {
            stage: _total([each[stage] for each in replicas]) for stage in (replicas[0] if replicas else ())
        }
        return self._count(Process.MAIN, merged, divided, rank)[self._plan.graph.output]

    def _count(
        self, process: Process, known: dict[Stage, Length], divided: set[Stage], rank: int, worker: int = 0
    ) -> dict[Stage, Length]:
        plan = self._plan
        for stage in plan.graph.stages:
            if plan.processes[stage] is not process:
                continue
            if any(each in divided for each in stage.inputs):
                divided.add(stage)
            step = plan.flow.step_of[stage]
            if step in self._sharders and stage.pipe is step.pipe and stage.inputs:
                shards, shard = plan.sharding.shard_of(step, rank, worker)
                known[stage] = _share(known[stage.inputs[0]], shards, shard)
                if shards > 1:
                    divided.add(stage)
            elif stage in self._self_sharding:
                known[stage] = Hidden(stage, "may take a share of its own, which its length does not show")
            else:
                known[stage] = length_of(stage, known, divided=stage in divided)
        return known


def _share(whole: Length, shards: int, shard: int) -> Length:
    return whole if isinstance(whole, Hidden) else share_of(whole, shards, shard)


def _total(lengths: list[Length]) -> Length:
    hidden = next((each for each in lengths if isinstance(each, Hidden)), None)
    return hidden or sum(each for each in lengths if not isinstance(each, Hidden))
