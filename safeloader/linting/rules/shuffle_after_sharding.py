"""The only shuffle comes after the sharder.

Each replica then gets the same samples in every epoch and mixes only those, so samples of different shares
never meet in a batch.

Example:

    pipe = numbers.sharding_filter().shuffle()

Fix:

    pipe = numbers.shuffle().sharding_filter()

A second shuffle after the sharder is fine. The rule stays quiet if a sampler, a `flatmap` or a stage of your
own before the sharder might shuffle. Turn the rule off for data that was shuffled when it was written.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import is_shuffle, may_shuffle, reordering_steps
from safeloader.graph.plan import Plan
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    flow, sharding = plan.flow, plan.sharding
    reordering = reordering_steps(flow)
    mixed = flow.nearest_before(
        lambda step: step in reordering or is_shuffle(step) or step.spec.mixes_at_random or may_shuffle(step)
    )
    later = flow.nearest_after(lambda step: is_shuffle(step) and sharding.divided[step])
    unmixed = [step for step in sharding.divides if step not in mixed and step not in reordering]
    fixed = {later[step]: step for step in reversed(unmixed) if step in later}
    for shuffle, sharder in reversed(fixed.items()):
        fix = "pass shuffle=True to" if sharder.is_sharded_source else "add .shuffle() before"
        yield Problem(
            shuffle,
            f"nothing shuffles before {sharder.label}, so each of the "
            f"{sharding.describe(sharding.divides[sharder])} gets the same samples in every epoch",
            f"{fix} {sharder.label}",
        )
