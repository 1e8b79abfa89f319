"""Each replica drops its own last batch.

With `drop_last=True` after a sharder, up to `batch_size - 1` samples are left out by every worker of every
rank, not once in all. That is often acceptable for training, and rarely for evaluation.

Example:

    pipe = numbers.sharding_filter().batch(5, drop_last=True)

Fix:

    pipe = numbers.batch(5, drop_last=True).sharding_filter()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    sharding = plan.sharding
    for step in plan.flow.with_role(Role.BATCH):
        if (axes := sharding.divided[step]) and step.setting("drop_last") and step.setting("batch_size") > 1:
            most = (step.setting("batch_size") - 1) * sharding.count(axes)
            yield Problem(
                step,
                f"each of the {sharding.describe(axes)} drops its own last batch: up to "
                f"{most} samples per epoch",
                f"pass drop_last=False, or batch before {sharding.sharder_before[step].label}",
            )
