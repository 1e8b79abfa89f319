"""Nothing shuffles the samples.

Every epoch has the same order, which suits evaluation and harms training.

Example:

    pipe = numbers.sharding_filter()

Fix:

    pipe = numbers.shuffle().sharding_filter()

There is no advice if `Shuffle(False)` has turned a shuffle off, or if a sampler, a `flatmap` or a stage of
your own might shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import may_shuffle, shuffles_inside
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    if flow.with_role(Role.SHUFFLE) or any(stage.spec.self_seeding for stage in plan.graph.stages):
        return
    if any(shuffles_inside(step) or may_shuffle(step) for step in flow.steps):
        return
    sharders = [
        step for step in flow.with_role(Role.SHARD, Role.DISPATCH) if not plan.is_loader_argument(step)
    ]
    step = sharders[0] if sharders else flow.steps[0]
    added = f"add .shuffle() {'before' if sharders else 'after'}"
    yield Problem(
        step,
        "nothing shuffles the samples, so every epoch has the same order",
        f"for training, {'pass shuffle=True to' if step.is_sharded_source else added} {step.label}",
    )
