"""`random_split` comes after a shuffle.

The split assigns items by position. The shuffle fills those positions anew for every pass and every
loader, so validation samples are trained on.

Example:

    train, valid = numbers.shuffle().random_split({"train": 0.75, "valid": 0.25}, seed=0)
    pipe = train.sharding_filter()

Fix:

    train, valid = numbers.random_split({"train": 0.75, "valid": 0.25}, seed=0)
    pipe = train.shuffle().sharding_filter()

It is a warning where the shuffle is your own class, or a custom stage in between might restore the order.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import keeps_order, reordering_steps
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    reordering = reordering_steps(flow)
    shuffled = flow.nearest_before(reordering.__contains__, through=keeps_order)
    custom = flow.nearest_before(lambda step: step.opaque, through=lambda step: step not in reordering)
    for step in flow.with_role(Role.SPLIT):
        parts = sum(weight > 0 for weight in step.setting("norm_weights"))
        if step in shuffled and parts > 1:
            yield Problem(
                step,
                f"{shuffled[step].label} changes which items {step.label} puts in each of its {parts} parts "
                "on every pass, so the parts overlap",
                f"split first, and move {shuffled[step].label} to the part that you train on",
                f"{custom[step].label} gives the same order every time" if step in custom else None,
            )
