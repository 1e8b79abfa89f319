"""The list of rules. A rule is a module: its docstring is its page, and `check` finds its problems."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

from safeloader.linting.findings import Problem, Severity
from safeloader.linting.rules import (
    concurrent_fork,
    double_sharding,
    duplicate_batch,
    duplicate_collate,
    duplicate_shuffle,
    empty_source,
    filter_in_cache,
    forked_mutation,
    forked_stream,
    large_datapipe,
    misaligned_zip,
    missing_batch,
    missing_collate,
    missing_dependency,
    missing_sharding,
    missing_shuffle,
    one_shot_source,
    partially_consumed,
    per_shard_drop_last,
    per_shard_operation,
    ranks_not_sharded,
    serial_before_join,
    shared_datapipe,
    shuffle_after_sharding,
    shuffle_before_cache,
    split_after_shuffle,
    stale_cache,
    too_few_shards,
    unpicklable_stage,
    unreachable_child,
    unseeded_generator,
    unshared_shuffle,
    unsupported_placement,
    unsynced_randomness,
)
from safeloader.plan.plan import Plan

_TOPICS = {
    "Sharding": (
        missing_sharding,
        double_sharding,
        unsynced_randomness,
        ranks_not_sharded,
        unshared_shuffle,
        per_shard_operation,
        per_shard_drop_last,
        too_few_shards,
        serial_before_join,
    ),
    "Shuffling and batching": (
        shuffle_after_sharding,
        missing_shuffle,
        missing_batch,
        missing_collate,
        duplicate_shuffle,
        duplicate_batch,
        duplicate_collate,
        misaligned_zip,
        split_after_shuffle,
        shuffle_before_cache,
        unseeded_generator,
    ),
    "Graph": (
        shared_datapipe,
        unreachable_child,
        forked_stream,
        forked_mutation,
        concurrent_fork,
        filter_in_cache,
        unsupported_placement,
    ),
    "State and environment": (
        partially_consumed,
        one_shot_source,
        stale_cache,
        unpicklable_stage,
        missing_dependency,
        large_datapipe,
        empty_source,
    ),
}


@dataclass(frozen=True)
class Rule:
    name: str
    topic: str
    severity: Severity
    check: Callable[[Plan], Iterator[Problem]]
    page: str

    @property
    def summary(self) -> str:
        return self.page.partition("\n")[0]


def _rule(topic: str, module: ModuleType) -> Rule:
    name = module.__name__.rpartition(".")[2].replace("_", "-")
    return Rule(name, topic, module.SEVERITY, module.check, inspect.getdoc(module) or "")


RULES = {
    rule.name: rule for topic, modules in _TOPICS.items() for rule in (_rule(topic, each) for each in modules)
}
