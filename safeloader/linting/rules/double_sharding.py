"""A sample passes two sharders, or a sharder was set up by hand before the service sets it up.

The service refuses a second sharder on a path, even one for another group, and inside a worker that
refusal hangs upstream's loader. One `sharding_filter()` divides among both ranks and workers. A share that
was set with `apply_sharding` either clashes with the service's or is silently replaced by it.

Example:

    pipe = numbers.sharding_filter().map(str).sharding_filter()

Fix:

    pipe = numbers.sharding_filter().map(str)

One sharder on each branch of a join is right. So is a share set by hand for the `DISTRIBUTED` group, with a
service that has only workers.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import Step
from safeloader.graph.plan import GROUPS, Axis, Loader, Plan, asks_about
from safeloader.linting.findings import Problem
from safeloader.upstream.api import SHARDING_PRIORITIES

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    told = {step: axes for step, axes in plan.sharding.told.items() if axes}
    # The service follows every input, the table of a lookup too.
    earlier: dict[Step, Step] = {}
    for step in plan.flow.steps:
        first = next((earlier[each] for each in step.inputs if each in earlier), None)
        if step in told and first and not plan.is_loader_argument(step):
            yield Problem(
                step,
                f"its items have passed {first.label} already, and the loader fails on a second sharder",
                f"remove this {step.label}, and give the first no group: it then serves ranks and workers",
            )
        elif step in told and (harm := _clash(step, told[step], plan)):
            yield Problem(
                step,
                f"apply_sharding has been called on it already, and {harm}",
                "leave sharding to the loader: drop that call, or build a new pipe for this loader",
            )
        if latest := step if step in told else first:
            earlier[step] = latest
    if plan.loader is Loader.CLASSIC:
        yield from _sharded_by_hand_too(plan)


def _clash(step: Step, axes: Axis, plan: Plan) -> str | None:
    groups = step.setting("groups") if step.spec.has_shard_groups else None
    if not groups:
        return None
    classic = plan.loader is Loader.CLASSIC
    if (SHARDING_PRIORITIES.DEFAULT in groups) != classic:
        return "the loader fails when it adds a share of another group"
    counts = {group: plan.sharding.count(axis) or 1 for axis, group in GROUPS.items() if axis in axes}
    if classic:
        counts = {SHARDING_PRIORITIES.DEFAULT: plan.topology.replicas}
    for group, count in counts.items():
        shares = groups.get(group, (1, 0))[0]
        # torch's DataLoader leaves its own share on the pipe when it runs without workers.
        if shares > 1 and not (classic and shares == count > 1 and not plan.topology.workers):
            return f"the loader replaces that share of 1 in {shares}, so all the data arrives"
    return None


def _sharded_by_hand_too(plan: Plan) -> Iterator[Problem]:
    by_hand = plan.flow.nearest_before(lambda step: not step.feeds and Axis.WORKERS in asks_about(step))
    for step, axes in plan.sharding.divides.items():
        if step in by_hand and Axis.WORKERS in axes and not plan.is_loader_argument(step):
            yield Problem(
                step,
                f"{by_hand[step].label} calls get_worker_info(), so the data is divided twice "
                "and most is lost",
                f"remove {step.label}, or the sharding in {by_hand[step].label}",
                "it does not shard with what it learns",
            )
