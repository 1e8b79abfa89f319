"""The job has several ranks, but the loader does not divide the data among them.

Only `DistributedReadingService` tells a sharder about the ranks. Without it every rank trains on the same
samples, and more GPUs buy nothing.

Example:

    world_size = 2
    pipe = numbers.shuffle().sharding_filter()

Fix:

    world_size = 2
    service = SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(2))
    pipe = numbers.shuffle().sharding_filter()

Turn the rule off for tensor parallelism, or if you give each rank its own files. It stays quiet if a
sharder has a share set by hand, or a stage calls `get_rank()`.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.linting.findings import Problem
from safeloader.plan.flow import Step
from safeloader.plan.plan import Loader, Plan
from safeloader.plan.sharding import Axis, asks_about
from safeloader.stages import Role
from safeloader.upstream.api import iter_pipes

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    topology, flow = plan.topology, plan.flow
    if topology.group_size < 2 or topology.shards_ranks or any(map(_shards_by_hand, flow.steps)):
        return
    service = "DistributedReadingService()"
    if topology.shards_workers:
        service = f"SequentialReadingService({service}, <your service>)"
    classic = plan.loader is Loader.CLASSIC
    yield Problem(
        flow.steps[0] if classic else next(iter(flow.with_role(Role.SHARD)), flow.steps[0]),
        f"nothing divides the data among the {topology.group_size} ranks, so each of them gets every sample",
        "give the DataLoader a DistributedSampler" if classic else f"use reading_service={service}",
        plan.graph_editor and f"{plan.graph_editor} shards by hand",
    )


def _shards_by_hand(step: Step) -> bool:
    has_share = step.is_a(iter_pipes.ShardingFilter) and step.setting("num_of_instances") != 1
    return has_share or Axis.RANKS in asks_about(step)
