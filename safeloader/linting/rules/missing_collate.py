"""Nothing turns the batches into tensors.

`batch` makes a list of samples. Unlike torch's `DataLoader`, a `DataLoader2` does not collate it.

Example:

    pipe = numbers.sharding_filter().batch(4)

Fix:

    pipe = numbers.sharding_filter().batch(4).collate()

A `map` over the batches is taken to be your own collation.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import has_role
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    batched = flow.nearest_before(has_role(Role.BATCH), through=lambda step: step.role is not Role.UNBATCH)
    mapped = any(step in batched for step in flow.with_role(Role.TRANSFORM, Role.UNKNOWN))
    if not mapped and not flow.with_role(Role.COLLATE):
        yield Problem(
            flow.output,
            "nothing collates, so the loader yields samples as they are and not stacked into tensors",
            f"add .collate() after {flow.output.label}"
            if flow.with_role(Role.BATCH)
            else "add .batch(32).collate()",
        )
