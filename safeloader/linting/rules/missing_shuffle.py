"""Nothing shuffles the samples.

Every epoch has the same order, which suits evaluation and harms training.

Example:

    pipe = numbers.sharding_filter()

Fix:

    pipe = numbers.shuffle().sharding_filter()

A shuffle that `Shuffle(False)` has turned off counts as a decision, and gets no advice.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.linting.findings import Problem
from safeloader.plan.analysis.order import shuffles_inside
from safeloader.plan.plan import Plan
from safeloader.stages import Role

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    if flow.with_role(Role.SHUFFLE) or any(stage.spec.self_seeding for stage in plan.graph.stages):
        return
    if any(map(shuffles_inside, flow.steps)):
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
