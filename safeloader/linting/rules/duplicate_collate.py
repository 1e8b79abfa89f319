"""A batch is collated twice.

The second collation takes the first one's tensors for a list of samples, and transposes them or fails.

Example:

    pipe = numbers.sharding_filter().batch(4).collate().collate()

Fix:

    pipe = numbers.sharding_filter().batch(4).collate()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.callables import callables_of
from safeloader.graph.flow import Step, has_role
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    batched = flow.nearest_before(has_role(Role.BATCH))

    def collates(step: Step) -> bool:
        return step.role is Role.COLLATE and step.spec.function is not None

    def keeps_batches(step: Step) -> bool:
        if step.role is Role.BATCH and plan.is_loader_argument(step):
            # A loader that batches batches and collates by default has one fault: duplicate-batch.
            return step not in batched or bool(callables_of(flow.output.pipe))
        return step.role.passes_items or step.role is Role.TRANSFORM

    for step, first in flow.nearest_before(collates, through=keeps_batches).items():
        if collates(step):
            yield Problem(
                step,
                f"its input has been through {first.label} already, so it takes one batch's "
                "tensors for samples",
                "collate in one place: pass batch_size=None and no collate_fn to the DataLoader"
                if plan.is_loader_argument(step)
                else "remove one of the two; use .map(...) for further work on a batch",
            )
