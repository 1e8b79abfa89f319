"""An `in_memory_cache` after the sharder is already full.

It was filled by a pass that nothing divided. Every replica replays all of it and never asks the sharder.

Example:

    pipe = numbers.sharding_filter().in_memory_cache()
    warm_up = list(pipe)

Fix:

    cached = numbers.in_memory_cache()
    warm_up = list(cached)
    pipe = cached.sharding_filter()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import is_filled_cache
from safeloader.graph.plan import Axis, Plan
from safeloader.linting.findings import Problem

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    sharding = plan.sharding
    later = plan.flow.nearest_after(is_filled_cache)
    for step in plan.flow.steps:
        if is_filled_cache(step) and (axes := sharding.divided[step]) and step not in later:
            sharder, count = sharding.sharder_before[step], len(step.setting("cache"))
            had_share = axes is Axis.RANKS and sharder.setting("num_of_instances") == sharding.count(axes)
            yield Problem(
                step,
                f"{step.label} already holds {count} items, and each of the "
                f"{sharding.describe(axes)} replays "
                f"them all: {count * sharding.count(axes)} arrive",
                f"move {step.label} before {sharder.label}, or give the loader a pipe that has not been read",
                "each rank filled it with its own share" if had_share else None,
            )
