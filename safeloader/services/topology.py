"""Read the topology, the hooks and the overrides off a reading service."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from safeloader.plan.topology import Topology
from safeloader.services.groups import RankGroup, members_of
from safeloader.services.groups import has_process_group as has_process_group
from safeloader.upstream.api import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from safeloader.upstream.services import arguments_of
from safeloader.upstream.stages import is_upstream

INIT_HOOKS = ("worker_init_fn", "init_fn")
RESET_HOOKS = ("worker_reset_fn", "reset_fn")


def topology_of(service: object, world_size: int | None = None, group: RankGroup | None = None) -> Topology:
    """`world_size` stands in for the process group, so that a laptop can check a cluster's setup."""
    parts = list(leaves(service))
    pools = [arguments_of(part) for part in parts if workers_of(part)]
    return Topology(
        workers=pools[0]["num_workers"] if pools else 0,
        group_size=world_size or len(members_of(group)),
        shards_ranks=any(isinstance(part, DistributedReadingService) for part in parts),
        shards_workers=any(
            isinstance(part, MultiProcessingReadingService | InProcessReadingService) for part in parts
        ),
        start_method=(pools[0]["multiprocessing_context"] or default_start_method()) if pools else None,
        hooks=tuple(
            name for part in parts for name in INIT_HOOKS + RESET_HOOKS if arguments_of(part).get(name)
        ),
        custom_services=tuple(
            type(part).__name__ for part in all_services(service) if overrides(part, "initialize")
        ),
    )


def as_streams(topology: Topology, num_streams: int | None) -> Topology:
    """Under `num_streams`, the pipeline is divided as by one rank with that many workers."""
    if not num_streams:
        return topology
    # Ranks that no service divides the data among are still copies of one another.
    group_size = 1 if topology.shards_ranks else topology.group_size
    return replace(
        topology,
        workers=int(num_streams),
        group_size=group_size,
        shards_ranks=False,
        shards_workers=True,
        unit="streams",
    )


def all_services(service: Any) -> Iterator[Any]:
    """`service` and every service nested in it, in the order in which they start."""
    if service is not None:
        yield service
    if isinstance(service, SequentialReadingService):
        for part in service.reading_services:
            yield from all_services(part)


def leaves(service: object) -> Iterator[Any]:
    return (part for part in all_services(service) if not isinstance(part, SequentialReadingService))


def workers_of(service: Any) -> int:
    return service.num_workers if isinstance(service, MultiProcessingReadingService) else 0


def overrides(service: object, method: str) -> bool:
    """Whether the user wrote this method of the service."""
    return any(
        method in vars(cls) and not is_upstream(cls) and not cls.__module__.startswith("safeloader.")
        for cls in type(service).__mro__
    )


def restores_itself(service: object) -> bool:
    """Whether a service of the user's saves and restores the position."""
    return any(overrides(part, "checkpoint") and overrides(part, "restore") for part in all_services(service))


def default_start_method() -> str:
    # Asking without `allow_none` would fix the method for the whole program.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
