"""Nothing gathers the samples into batches.

Unlike torch's `DataLoader`, a `DataLoader2` has no `batch_size`. It yields what the pipe yields.

Example:

    pipe = numbers.sharding_filter()

Fix:

    pipe = numbers.sharding_filter().batch(4)
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    if not flow.with_role(Role.BATCH):
        collate = next(iter(flow.with_role(Role.COLLATE)), None)
        yield Problem(
            collate or flow.output,
            "nothing makes batches, so samples arrive one at a time",
            f"add .batch(32) before {collate.label}"
            if collate
            else f"add .batch(32) after {flow.output.label}",
        )
