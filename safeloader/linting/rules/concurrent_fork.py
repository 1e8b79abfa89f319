"""Two threads read the children of one `fork`.

`prefetch` reads in a thread of its own, and `fork`, `demux` and `unzip` are not thread-safe. The pass
fails with "generator already executing", or skips items.

Example:

    left, right = numbers.sharding_filter().fork(2)
    pipe = left.prefetch(4).zip(right.prefetch(4))

Fix:

    left, right = numbers.sharding_filter().fork(2)
    pipe = left.zip(right).prefetch(4)

It is a warning if only a later child is prefetched, since its thread then races with the reader.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import diamonds_in
from safeloader.linting.findings import Problem

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    reported: set[Step] = set()
    for diamond in diamonds_in(plan.flow):
        fork, thread = diamond.origin, diamond.second.thread
        if fork.role in (Role.FORK, Role.DEMUX) and diamond.at_once and thread and fork not in reported:
            reported.add(fork)
            yield Problem(
                thread,
                f"two threads read the children of {fork.label}, so the pass fails with "
                '"generator already executing"',
                f"prefetch once, after {diamond.join.label} or before {fork.label}",
                None if diamond.first.thread else "the prefetching thread always stays ahead",
            )
