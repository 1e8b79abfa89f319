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


SPECS = (
    _spec(
        iter_pipes.ShardingFilter, "sharding_filter", Role.SHARD, _share, has_shard_groups=True, node="shard"
    ),
    _spec(
        iter_pipes.ShardingRoundRobinDispatcher,
        "sharding_round_robin_dispatch",
        Role.DISPATCH,
        same,
        node="plain",
    ),
    _spec(iter_pipes.Header, "header", Role.LIMIT, _limited, node="header"),
    _spec(iter_pipes.Cycler, "cycle", Role.CYCLE, _cycled, node="cycle"),
    _spec(
        iter_pipes.Repeater,
        "repeat",
        Role.EXPAND,
        lambda pipe, n: n[0] * pipe.times,
        wraps_items=True,
        node="repeat",
    ),
    _spec(
        iter_pipes.LengthSetter,
        "set_length",
        Role.PASS,
        same,
        stated_length=lambda pipe: pipe.length,
        node="plain",
    ),
    _spec(
        iter_pipes.Prefetcher,
        "prefetch",
        Role.PASS,
        same,
        reads_in_thread=True,
        read_ahead="buffer_size",
        node="prefetch",
    ),
    _spec(
        iter_pipes.PinMemory, "pin_memory", Role.PASS, same, reads_in_thread=True, read_ahead="buffer_size"
    ),
    _spec(iter_pipes.FullSync, "fullsync", Role.PASS, same, syncs_ranks=True),
)
