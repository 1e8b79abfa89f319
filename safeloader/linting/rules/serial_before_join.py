"""Work that was meant for the workers runs in the one dispatching process.

There is a single dispatching process. With two dispatchers, it runs everything up to the stage that joins
their branches, however many workers there are.

Example:

    left = numbers.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    right = letters.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    pipe = left.map(str).zip(right)

Fix:

    pairs = numbers.zip(letters).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    pipe = pairs.map(str, input_col=0)
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import has_role
from safeloader.graph.placement import Process
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"
_WORK = (Role.TRANSFORM, Role.FILTER, Role.EXPAND, Role.COLLATE, Role.UNKNOWN)


def check(plan: Plan) -> Iterator[Problem]:
    join, flow = plan.dispatch, plan.flow
    if join is None or plan.topology.workers < 2:
        return
    before, after = flow.nearest_before(has_role(Role.DISPATCH)), flow.nearest_after(has_role(Role.DISPATCH))
    serial = [
        step
        for step in flow.with_role(*_WORK)
        if step.process is Process.DISPATCHER and step is not join and step in before and step not in after
    ]
    if serial:
        yield Problem(
            serial[0],
            f"{serial[0].label} runs in the one dispatching process and not in the {plan.topology.workers} "
            f"workers, because the dispatched branches are joined only later, by {join.label}",
            f"join the branches first, dispatch once after {join.label}, and do the work after that",
        )
