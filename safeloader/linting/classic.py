"""A `torch.utils.data.DataLoader` as a pipeline: its arguments become stages after the user's own."""

from __future__ import annotations

from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from safeloader.plan.callables import name_of_callable
from safeloader.plan.plan import Loader, Plan
from safeloader.plan.topology import Topology
from safeloader.services.topology import default_start_method, topology_of
from safeloader.upstream.api import DATAPIPE_TYPES, MapDataPipe, iter_pipes
from safeloader.upstream.internals import unwrapped_dataset


def plan_of_classic(loader: DataLoader[Any], world_size: int | None) -> Plan | str:
    """The plan, or why there is none."""
    pipe: Any = unwrapped_dataset(loader.dataset)
    if not isinstance(pipe, DATAPIPE_TYPES):
        return f"this DataLoader reads a {type(pipe).__name__}, which is a plain Dataset and not a DataPipe"
    labels: dict[int, str] = {}

    def added(stage: Any, argument: str) -> Any:
        labels[id(stage)] = f"DataLoader({argument})"
        return stage

    # A sampler draws a MapDataPipe's indices in the main process, and the batches are dealt to the workers.
    sampled = isinstance(pipe, MapDataPipe)
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", batches)
    if sampled and not isinstance(sampler, SequentialSampler) and getattr(sampler, "shuffle", True):
        pipe = added(iter_pipes.Shuffler(pipe), "shuffle=True")
    if loader.batch_sampler is not None:
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        argument = f"batch_size={size}" if loader.batch_size else "batch_sampler"
        pipe = added(iter_pipes.Batcher(pipe, size or 1, loader.drop_last), argument)
    if sampled:
        pipe = added(iter_pipes.ShardingFilter(pipe), "sampler")
    if loader.collate_fn is not default_convert:
        # The real function stays out: building a stage with it would inspect and warn about it.
        stage = iter_pipes.Collator(pipe, collate_fn=default_collate)
        stage.fn = loader.collate_fn
        pipe = added(stage, f"collate_fn={name_of_callable(loader.collate_fn)}")

    context = loader.multiprocessing_context
    start_method = context.get_start_method() if context else default_start_method()
    topology = Topology(
        workers=loader.num_workers,
        group_size=topology_of(None, world_size).group_size,
        shards_ranks=not sampled or isinstance(sampler, DistributedSampler),
        shards_workers=True,
        start_method=start_method if loader.num_workers else None,
        hooks=("worker_init_fn",) if loader.worker_init_fn and loader.num_workers else (),
    )
    return Plan(pipe, topology, Loader.CLASSIC, loader_stages=labels)
