"""`fork` gives one open stream to several readers.

The children get the same object, so the first reader uses it up, and the second gets nothing or a closed
file.

Example:

    left, right = FileLister("data", "*.txt").sharding_filter().open_files().fork(2)
    pipe = left.readlines().zip(right.readlines())

Fix:

    left, right = FileLister("data", "*.txt").sharding_filter().fork(2)
    pipe = left.open_files().readlines().zip(right.open_files().readlines())

It is a warning where a child goes to your own code, which may use only the name.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import has_role
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import passes_streams, reads_streams, stream_origins
from safeloader.linting.findings import Problem
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.internals import fork_copies

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    forks = [step for step in flow.with_role(Role.FORK) if step.name != "unzip" and len(step.readers) > 1]
    if not forks:
        return
    origins = stream_origins(flow)
    user = flow.nearest_after(lambda step: not passes_streams(step), through=passes_streams)
    filtered = flow.nearest_after(has_role(Role.FILTER, Role.DEMUX), through=passes_streams)
    for fork in forks:
        opener = origins.get(fork)
        if opener is None or (opener.role is Role.SOURCE and fork_copies(fork.pipe)):
            continue
        users = [user.get(child) for child in fork.readers]
        users = [each for each in users if not (each and each.is_a(iter_pipes.Dropper, iter_pipes.Slicer))]
        if len(users) > 1:
            sure = [child for child in fork.readers if child in user and reads_streams(user[child])]
            yield Problem(
                fork,
                f"its {len(fork.readers)} children get the same open streams from {opener.label}, so the "
                "first reader leaves nothing for the next",
                f"fork before {opener.label} and open in each child, or read the content before the fork",
                None
                if sum(child not in filtered for child in sure) > 1
                else "only one child reads each stream",
            )
