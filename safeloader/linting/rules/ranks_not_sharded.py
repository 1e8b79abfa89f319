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

With tensor or pipeline parallelism, or for a loader that only some ranks read, also pass the data-parallel
ranks as `process_group`. Turn the rule off only if you give each rank its own files. It stays quiet if a
sharder has a share set by hand, or a stage calls `get_rank()`; `unshared-shuffle` covers those.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import shards_by_hand
from safeloader.graph.plan import Loader, Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    topology, flow = plan.topology, plan.flow
    if topology.group_size < 2 or topology.shards_ranks or any(map(shards_by_hand, flow.steps)):
        return
    service = "DistributedReadingService()"
    if topology.shards_workers:
        service = f"SequentialReadingService({service}, <your service>)"
    hint = f"use reading_service={service}"
    if plan.loader is Loader.SAFE:
        hint += ', and process_group=mesh["dp"] if only some of the ranks are data-parallel'
    classic = plan.loader is Loader.CLASSIC
    yield Problem(
        flow.steps[0] if classic else next(iter(flow.with_role(Role.SHARD)), flow.steps[0]),
        f"nothing divides the data among the {topology.group_size} ranks, so each of them gets every sample",
        "give the DataLoader a DistributedSampler" if classic else hint,
        plan.graph_editor and f"{plan.graph_editor} shards by hand",
    )
