"""Whether the sides of a join were sharded in the same units, such as samples, batches or files."""

from __future__ import annotations

from safeloader.plan.flow import Step
from safeloader.plan.plan import Plan
from safeloader.stages import ENDLESS, Role


def regroupings_in(plan: Plan) -> dict[Step, tuple[float, int]]:
    """For each step: the items that it yields per item at its sharder, and how many factors are unknown."""
    found: dict[Step, tuple[float, int]] = {}
    for step in plan.flow.steps:
        source = next((each for each in step.feeds if each in found), None)
        if step in plan.sharding.divides:
            found[step] = (1, 0)
        elif source and plan.sharding.divided[step]:
            ratio, unknown = found[source]
            if step.role in (Role.BATCH, Role.UNBATCH, Role.EXPAND, Role.CYCLE, Role.CONCAT, Role.INTERLEAVE):
                if step.length and source.length and step.length != ENDLESS:
                    ratio = round(ratio * step.length / source.length, 6)
                elif size := step.setting("batch_size") if step.role is Role.BATCH else None:
                    ratio = round(ratio / size, 6)
                else:
                    unknown += 1
            found[step] = (ratio, unknown)
    return found
