"""A child of `fork`, `demux` or `unzip` falls behind the others by more than their buffer.

Items wait in one buffer until every child has had them. If nothing reads a child, or it is read only after
its sibling has finished, a small test passes and the real data ends in a `BufferError`.

Example:

    inputs, targets = numbers.zip(letters).sharding_filter().unzip(2)
    pipe = inputs

Fix:

    (pipe,) = numbers.zip(letters).sharding_filter().unzip(2, columns_to_skip=[1])

With `buffer_size=-1` nothing overflows, and the rule stays quiet.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import Diamond, diamonds_in
from safeloader.linting.findings import Problem

SEVERITY = "warning"
_INSTEAD = {
    "fork": "fork only as many children as you read",
    "unzip": "name the unused columns in columns_to_skip=",
}


def check(plan: Plan) -> Iterator[Problem]:
    bounded = {
        step for step in plan.flow.with_role(Role.FORK, Role.DEMUX) if step.setting("buffer_size") >= 0
    }
    for step in sorted(bounded, key=lambda step: step.index):
        children, read = step.setting("num_instances"), len(step.readers)
        if read < children:
            bounded.remove(step)
            yield Problem(
                step,
                f"nothing reads {children - read} of the {children} children of {step.label}, so their items "
                f"pile up, and a BufferError follows once there are more than {step.setting('buffer_size')}",
                _INSTEAD.get(step.name, "use .filter(...) to keep the part that you read"),
            )
    for diamond in diamonds_in(plan.flow):
        step = diamond.origin
        if step in bounded and _gap(diamond, plan) > step.setting("buffer_size"):
            bounded.remove(step)
            yield Problem(
                step,
                f"{diamond.join.label} reads one child of {step.label} far ahead of another, "
                "so a BufferError "
                f"follows once more than {step.setting('buffer_size')} items wait",
                "read the children in step (zip, mux), read the source once for each, or pass buffer_size=-1",
            )


def _gap(diamond: Diamond, plan: Plan) -> float:
    """How many items may wait for the slower child."""
    origin = diamond.origin
    length = origin.inputs[0].length
    available = math.inf if length is None else length / plan.sharding.count(plan.sharding.divided[origin])
    first, second = diamond.first.lead, diamond.second.lead
    if diamond.join.role is Role.CONCAT or math.inf in (first, second):
        return available
    # A demux's children run apart by how its items are mixed, which is not known here.
    return min(available, max(first, second)) if origin.role is Role.FORK and diamond.at_once else 0
