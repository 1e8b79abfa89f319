"""Read the topology, the process group, the hooks and the overrides off a reading service."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from safeloader.errors import ConfigError
from safeloader.graph.placement import Topology
from safeloader.options import Options
from safeloader.upstream.api import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from safeloader.upstream.services import ServiceAttributes, arguments_of
from safeloader.upstream.stages import is_upstream


@dataclass(frozen=True)
class RankGroup:
    """The data-parallel ranks, by their numbers in a job of `world_size` ranks."""

    members: tuple[int, ...]
    world_size: int


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def checked_group(value: Any) -> RankGroup | None:
    """The ranks of a ProcessGroup or a one-dimensional DeviceMesh."""
    if value is None or isinstance(value, RankGroup):
        return value
    outside = ConfigError(
        "This rank is not in process_group. Make the loader only on the ranks of the group, or give each "
        "rank the group that it is in."
    )
    if has_process_group():
        from torch.distributed.device_mesh import DeviceMesh

        if isinstance(value, DeviceMesh):
            if value.ndim != 1:
                raise ConfigError(
                    f"process_group is a mesh of {value.ndim} dimensions, {value.mesh_dim_names or ''}. "
                    'Pass the data-parallel one, such as mesh["dp"].'
                )
            if value.get_coordinate() is None:
                raise outside
            value = value.get_group()
        if type(value) is int and value == dist.GroupMember.NON_GROUP_MEMBER:
            raise outside
    if not (dist.is_available() and isinstance(value, dist.ProcessGroup)):
        raise ConfigError(
            "process_group must be a ProcessGroup or a one-dimensional DeviceMesh, not an object of type "
            f'{type(value).__name__}. Write process_group=mesh["dp"], or dist.new_group(ranks).'
        )
    try:
        return RankGroup(tuple(dist.get_process_group_ranks(value)), dist.get_world_size())
    except (KeyError, ValueError):
        raise ConfigError(
            "process_group has been destroyed. Pass a group that was made after the last init_process_group."
        ) from None


def members_of(group: RankGroup | None) -> Sequence[int]:
    """The data-parallel ranks now. If the job's process group was made again, they are the same ranks."""
    if not has_process_group():
        return group.members if group else [0]
    size = dist.get_world_size()
    if group is None or group.members == tuple(range(group.world_size)):
        return range(size)
    if size != group.world_size or dist.get_rank() not in group.members:
        raise ConfigError(
            f"process_group was made for a job of {group.world_size} ranks, in which this process was one of "
            f"{list(group.members)}. It is now rank {dist.get_rank()} of {size}. Make a new loader with the "
            "new group, and load this one's state into it."
        )
    return group.members


def rank_in(group: RankGroup | None) -> int:
    return members_of(group).index(dist.get_rank()) if has_process_group() else 0


def size_of(process_group: Any, world_size: int | None) -> int | None:
    """The number of ranks that a check should assume, given either of these arguments."""
    if process_group is None:
        return world_size
    size = len(members_of(checked_group(process_group)))
    if world_size not in (None, size):
        raise ConfigError(f"world_size is {world_size}, but process_group has {size} ranks. Leave one out.")
    return size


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


class Layer(ServiceAttributes):
    """Its names start with `safe_`, to stay clear of those that a subclass has chosen."""

    safe_base: Any
    safe_options: Options
    safe_pid: int
    safe_has_workers = False  # Whether any service in its chain starts some.
    safe_is_finalizing = staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        # A forked process must not stop its parent's workers or group. At exit, modules may be empty.
        if not self.safe_is_finalizing() and self.safe_pid == os.getpid():
            self.safe_base.__del__(self)
