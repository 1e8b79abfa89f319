"""Two consumers read one IterDataPipe at the same time.

An IterDataPipe has a single valid iterator. The second reader invalidates the first, and the pass fails
with "This iterator has been invalidated".

Example:

    pipe = numbers.zip(numbers.map(str)).sharding_filter()

Fix:

    left, right = numbers.fork(2)
    pipe = left.zip(right.map(str)).sharding_filter()

Readers that follow one another, as in `concat`, are fine, and a MapDataPipe may have any number. It is a
warning where the first reader may be done before the second starts, as a large shuffle buffer would be.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.callables import names_in, reachable_functions
from safeloader.graph.flow import Step
from safeloader.graph.roles import Role
from safeloader.linting.analysis.meetings import Meeting
from safeloader.linting.scene import Problem, Scene

SEVERITY = "error"
_LONGER_THAN_A_BATCH = 512  # Stands in for a length that is not known.


def check(scene: Scene) -> Iterator[Problem]:
    reported: set[Step] = set()
    for meeting in scene.meetings:
        origin, join = meeting.origin, meeting.join
        if origin.role in (Role.FORK, Role.DEMUX) or origin in reported or origin.length == 0:
            continue
        if not meeting.at_once and not _iterates_by_hand(join):
            continue
        reported.add(origin)
        count = len(origin.readers)
        hint = f"add .fork({count}) after {origin.label}, and give each reader one of the children"
        if origin.role is Role.SPLIT:
            hint = "fork the source, and split each child with the same seed and its own target="
        yield Problem(
            origin,
            f"{join.label} reads {origin.label} along two paths at once, so the second iterator invalidates "
            "the first and the pass fails",
            hint,
            _doubt(meeting),
        )


def _iterates_by_hand(join: Step) -> bool:
    functions = reachable_functions(join.pipe) if join.role is Role.UNKNOWN else []
    return any(names_in(function) & {"zip", "zip_longest", "next"} for function in functions)


def _doubt(meeting: Meeting) -> str | None:
    first, length = meeting.first, meeting.origin.length
    if custom := meeting.join if meeting.join.opaque else first.opaque:
        return f"{custom.label} finishes one pass before the other starts"
    if first.lead > (length or _LONGER_THAN_A_BATCH):
        return "the first path buffers all of it before the second starts"
    return None
