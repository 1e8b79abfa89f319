"""A stage or its function holds a random generator that nobody seeds.

Every worker gets a copy of it in the same state, so all of them draw the same augmentations. The loader
seeds the global generators of `random`, NumPy and torch for each worker and epoch, and any stage that has a
`set_seed` method.

Example:

    generator = random.Random(0)
    pipe = numbers.sharding_filter().map(lambda x: x + generator.random())

Fix:

    pipe = numbers.sharding_filter().map(lambda x: x + random.random())

Before the sharder, equal draws are right. The rule stays quiet if the service has a `worker_init_fn` or a
`worker_reset_fn`, or the stage's code seeds the generator itself.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.callables import callables_of, names_in, reachable_functions
from safeloader.graph.placement import Process
from safeloader.graph.plan import Axis, Plan
from safeloader.graph.table import has_method
from safeloader.linting.findings import Problem
from safeloader.rng import global_generators, is_generator

SEVERITY = "warning"
_RESEEDING = {"seed", "manual_seed", "default_rng", "Random", "RandomState", "get_worker_info"}


def check(plan: Plan) -> Iterator[Problem]:
    flow, sharding = plan.flow, plan.sharding
    if plan.topology.workers < 2 or plan.topology.hooks:
        return
    sharded_later = flow.nearest_after(
        lambda step: step in sharding.divides and not plan.is_loader_argument(step)
    )
    seen = set(global_generators())
    for step in flow.steps:
        if step.process is not Process.WORKER or step in sharded_later or has_method(step.pipe, "set_seed"):
            continue
        if not (step.opaque or callables_of(step.pipe)):
            continue
        held = next(
            (each for each in step.parts(into_functions=True, skip=seen) if is_generator(each.value)),
            None,
        )
        if held and not any(names_in(each) & _RESEEDING for each in reachable_functions(step.pipe)):
            seen.add(id(held.value))
            yield Problem(
                step,
                f"each of the {sharding.describe(Axis.WORKERS)} gets a copy of the generator at "
                f"{step.name}.{held.path}, so all of them draw the same numbers",
                "draw from the global generator (random, numpy.random or torch), or give the stage a "
                "set_seed(self, seed) method that seeds this one",
            )
