"""A source can be read only once.

An iterator carries on where it stopped, so the second epoch is empty.

Example:

    pipe = IterableWrapper(iter(range(24)), deepcopy=False).sharding_filter()

Fix:

    pipe = IterableWrapper(range(24), deepcopy=False).sharding_filter()

A stage with `__next__` is fine if it has a `reset` method, or its `__iter__` rewinds it.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import is_one_shot
from safeloader.graph.flow import has_role
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    cached = plan.flow.nearest_after(has_role(Role.CACHE, Role.INDEX))
    for step in plan.flow.steps:
        pipe = step.members[0].pipe
        if step not in cached and is_one_shot(pipe):
            yield Problem(
                step,
                f"{step.label} cannot start again once it is read, so the second epoch is empty",
                "wrap a list, or an object whose __iter__ starts anew, in place of the iterator"
                if step.members[0].spec.data
                else "give it a reset(self) method that rewinds it, or write __iter__ as a generator",
            )
