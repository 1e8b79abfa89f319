"""The `process_group` argument as plain numbers, which outlive the group that they came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from safeloader.errors import ConfigError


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
