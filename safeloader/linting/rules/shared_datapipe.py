"""Two consumers read one IterDataPipe at the same time.

An IterDataPipe has a single valid iterator. The second reader invalidates the first, and the pass fails
with "This iterator has been invalidated".

Example:

    pipe = numbers.zip(numbers.map(str)).sharding_filter()

Fix:

    left, right = numbers.fork(2)
    pipe = left.zip(right.map(str)).sharding_filter()

Readers that follow one another, as in `concat`, are fine, and a MapDataPipe may have any number. It is a
warning where the first reader may be done before the second starts, as a large shuffle buffer would be,
and where `cycle` restarts one child of a `fork` or `demux` while its sibling is being read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from safeloader.graph.callables import names_in, reachable_functions
from safeloader.graph.flow import Step, passing_or
from safeloader.graph.plan import Axis, Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import Diamond, diamonds_in
from safeloader.linting.findings import Problem

SEVERITY = "error"
_LONGER_THAN_A_BATCH = 512  # Stands in for a length that is not known.
_REDUCING = (Role.BATCH, Role.COLLATE, Role.GROUP)


def check(plan: Plan) -> Iterator[Problem]:
    reported: set[Step] = set()
    for diamond in diamonds_in(plan.flow):
        origin = diamond.origin
        if (
            origin in reported
            or origin.length == 0
            or not (diamond.at_once or _iterates_by_hand(diamond.join))
        ):
            continue
        has_children = origin.role in (Role.FORK, Role.DEMUX)
        if problem := _restarted_child(diamond) if has_children else _two_readers(diamond, plan):
            reported.add(origin)
            yield problem


def _two_readers(diamond: Diamond, plan: Plan) -> Problem:
    origin = diamond.origin
    hint = f"add .fork({len(origin.readers)}) after {origin.label}, and give each reader one of the children"
    if origin.role is Role.SPLIT:
        hint = "fork the source, and split each child with the same seed and its own target="
    return Problem(
        origin,
        f"{diamond.join.label} reads {origin.label} along two paths at once, so the second iterator "
        "invalidates the first and the pass fails",
        hint,
        _doubt(diamond, plan),
    )


def _restarted_child(diamond: Diamond) -> Problem | None:
    cycle = diamond.first.cycle or diamond.second.cycle
    if cycle is None:
        return None
    return Problem(
        cycle,
        f"{cycle.label} starts {diamond.origin.label} again for all its children, which invalidates the "
        "iterator of the sibling, and the pass fails",
        f"add .in_memory_cache() before {cycle.label}, or give that branch a source of its own",
        "the sibling has ended by then",
    )


def _iterates_by_hand(join: Step) -> bool:
    functions = reachable_functions(join.pipe) if join.role is Role.UNKNOWN else []
    return any(names_in(function) & {"zip", "zip_longest", "next"} for function in functions)


def _doubt(diamond: Diamond, plan: Plan) -> str | None:
    if custom := diamond.join if diamond.join.opaque else diamond.first.opaque:
        return f"{custom.label} finishes one pass before the other starts"
    sharding = plan.sharding
    shares = sharding.count(
        sharding.divided[diamond.origin] | sharding.divides.get(diamond.origin, Axis.NONE)
    )
    either_first = diamond.join.spec.mixes_at_random
    lead = max(diamond.first.lead, diamond.second.lead if either_first else 0)
    if lead > max(_most_items(diamond.origin) / shares, 1):
        return "the first path buffers all of it before the second starts"
    return None


def _most_items(step: Step) -> float:
    """Its length if that is known, and else a guess that is no more than its source could give."""
    ceiling = math.inf
    while step.length is None and len(step.inputs) == 1 and passing_or(Role.TRANSFORM, *_REDUCING)(step):
        if step.role in _REDUCING:
            ceiling = _LONGER_THAN_A_BATCH
        step = step.inputs[0]
    return min(step.length or _LONGER_THAN_A_BATCH, ceiling)
