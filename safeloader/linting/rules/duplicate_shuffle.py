"""The same items are shuffled twice in a row.

The second buffer costs memory and delays the first batch, for what one buffer does as well.

Example:

    pipe = numbers.shuffle().map(str).shuffle().sharding_filter()

Fix:

    pipe = numbers.shuffle().map(str).sharding_filter()

A second shuffle has a purpose after a sharder, a join, a cache, or a stage that changes what an item is:
files to lines, or samples to batches.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import is_shuffle
from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "warning"
_DEFAULT_BUFFER = 10000


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    earlier = flow.nearest_before(
        is_shuffle,
        through=lambda step: (
            step.role in (Role.PASS, Role.TRANSFORM, Role.FILTER, Role.COLLATE, Role.SHUFFLE)
            and not step.opaque
            and step.name != "end_caching"
        ),
    )
    for step, first in earlier.items():
        same_place = step.process is first.process
        if (
            is_shuffle(step)
            and same_place
            and not (step.opaque or first.opaque or _may_be_bucketing(step, first))
        ):
            yield Problem(
                step,
                f"these items have been through {first.label} already, so a second buffer only costs memory",
                "remove one of the two, and raise the other's buffer_size if the order is not random enough",
            )


def _may_be_bucketing(step: Step, first: Step) -> bool:
    """bucketbatch(use_in_batch_shuffle=False) begins with a plain shuffle that has a size of its own."""
    own_size = step.setting("buffer_size") not in (None, _DEFAULT_BUFFER, first.setting("buffer_size"))
    return own_size and any(each.role is Role.BATCH for each in step.readers)
