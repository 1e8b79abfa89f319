"""The only shuffle comes before `in_memory_cache`.

The cache replays the first epoch, order and all, and never reads the shuffle again.

Example:

    pipe = numbers.shuffle().sharding_filter().in_memory_cache()

Fix:

    pipe = numbers.shuffle().sharding_filter().in_memory_cache().shuffle()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import reordering_steps
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    reordering = reordering_steps(flow)
    before = flow.nearest_before(
        reordering.__contains__, through=lambda step: step.role not in (Role.CACHE, Role.INDEX)
    )
    after = flow.nearest_after(reordering.__contains__)
    for step in flow.with_role(Role.CACHE):
        if step in before and step not in after:
            yield Problem(
                step,
                f"{step.label} keeps the order that {before[step].label} gave the first "
                "epoch, for all epochs",
                f"add .shuffle() after {step.label}",
            )
