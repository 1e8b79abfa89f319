"""Stages that decide which items are delivered, how often and where, without looking into them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from safeloader.stages.spec import ENDLESS, Role, Spec, same, share_of
from safeloader.upstream.api import iter_pipes

_spec = partial(Spec, ignores_content=True)


def _share(pipe: Any, inputs: Sequence[Any]) -> Any:
    return share_of(inputs[0], pipe.num_of_instances, pipe.instance_id)


def _limited(pipe: Any, inputs: Sequence[Any]) -> Any:
    return min(inputs[0], ENDLESS if pipe.limit is None else max(pipe.limit, 0))


def _cycled(pipe: Any, inputs: Sequence[Any]) -> Any:
    return ENDLESS if pipe.count is None else pipe.count and inputs[0] * pipe.count


def _repeated(pipe: Any, inputs: Sequence[Any]) -> Any:
    return inputs[0] * pipe.times


_passing = partial(_spec, role=Role.PASS, length=same)
_threaded = partial(_passing, reads_in_thread=True, read_ahead="buffer_size")
_SHARDER, _DISPATCHER = iter_pipes.ShardingFilter, iter_pipes.ShardingRoundRobinDispatcher

SPECS = (
    _spec(_SHARDER, "sharding_filter", Role.SHARD, _share, has_shard_groups=True, node="shard"),
    _spec(_DISPATCHER, "sharding_round_robin_dispatch", Role.DISPATCH, same, node="plain"),
    _spec(iter_pipes.Header, "header", Role.LIMIT, _limited, node="header"),
    _spec(iter_pipes.Cycler, "cycle", Role.CYCLE, _cycled, node="cycle"),
    _spec(iter_pipes.Repeater, "repeat", Role.EXPAND, _repeated, wraps_items=True, node="repeat"),
    _passing(iter_pipes.LengthSetter, "set_length", stated_length=lambda pipe: pipe.length, node="plain"),
    _threaded(iter_pipes.Prefetcher, "prefetch", node="prefetch"),
    _threaded(iter_pipes.PinMemory, "pin_memory"),
    _passing(iter_pipes.FullSync, "fullsync", syncs_ranks=True),
)
