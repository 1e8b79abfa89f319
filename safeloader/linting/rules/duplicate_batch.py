"""Batches are batched again.

The model gets an extra dimension. With torch's `DataLoader` this happens by default, because its
`batch_size` is 1 unless you pass `None`.

Example:

    pipe = numbers.sharding_filter().batch(4).batch(2)

Fix:

    pipe = numbers.sharding_filter().batch(8)

Batches that are taken apart again are fine. So is a `map` in between, which may pack a batch into one sample.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import has_role, passing_or
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    plainly = flow.nearest_before(has_role(Role.BATCH), through=passing_or(Role.COLLATE))
    mapped = flow.nearest_before(has_role(Role.BATCH), through=passing_or(Role.COLLATE, Role.TRANSFORM))
    undone = flow.nearest_after(has_role(Role.UNBATCH, Role.EXPAND))
    for step in flow.with_role(Role.BATCH):
        by_loader = plan.is_loader_argument(step)
        by_default = by_loader and step.setting("batch_size") == 1
        if (first := (mapped if by_default else plainly).get(step)) and step not in undone:
            yield Problem(
                step,
                f"{step.label} gathers the batches of {first.label}, so each item is a batch of batches",
                "pass batch_size=None to the DataLoader"
                if by_loader
                else "keep one of the two, with the full size",
            )
