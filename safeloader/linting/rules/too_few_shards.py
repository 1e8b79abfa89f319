"""There are fewer items at the sharder than replicas to take them.

Some workers then stay idle. If a whole rank gets nothing, no rank can take a step.

Example:

    pipe = IterableWrapper([range(24)]).sharding_filter().flatmap(list)

Fix:

    pipe = IterableWrapper([range(24)]).flatmap(list).sharding_filter()

The rule needs a known length. It counts the files of a local `FileLister`.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import known_count
from safeloader.graph.plan import Plan
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    sharding = plan.sharding
    for step, axes in sharding.divides.items():
        replicas = sharding.count(axes)
        dealt = step if step is plan.dispatch else next(iter(step.inputs), None)
        count = dealt and known_count(dealt, replicas)
        if count and count < replicas and not plan.is_loader_argument(step):
            yield Problem(
                step,
                f"{step.label} has {count} {'item' if count == 1 else 'items'} for "
                f"{sharding.describe(axes)}, "
                f"so {replicas - count} of them will get nothing",
                f"shard later, where there are more items; make {replicas} or more files or batches; "
                "or use fewer workers or streams",
            )
