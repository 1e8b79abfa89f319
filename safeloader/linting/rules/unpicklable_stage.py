"""A stage cannot be sent to a worker that is not forked.

Under `spawn` and `forkserver` the pipeline travels as a pickle. Lambdas and closures make it, but thread
locks, open connections and generators do not.

Example:

    service = MultiProcessingReadingService(2, multiprocessing_context="spawn")
    lock = threading.Lock()
    pipe = numbers.sharding_filter().map(lambda x: lock.locked())

Fix:

    service = MultiProcessingReadingService(2, multiprocessing_context="spawn")
    pipe = numbers.sharding_filter().map(lambda x: threading.Lock().locked())
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.placement import Process
from safeloader.graph.plan import Plan
from safeloader.isolation.pickling import unpicklable_part
from safeloader.linting.findings import Problem

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    method = plan.topology.start_method
    if method in (None, "fork"):
        return
    reported: set[int] = set()
    for step in plan.flow.steps:
        parts = (unpicklable_part(stage.pipe) for stage in step.members if step.process is not Process.MAIN)
        if (found := next(filter(None, parts), None)) and id(found[1]) not in reported:
            path, culprit = found
            reported.add(id(culprit))
            yield Problem(
                step,
                f"{step.name}{path} is a {type(culprit).__name__}, which cannot be pickled, so no worker can "
                f"start under {method}",
                'create it on first use or in __iter__, or pass multiprocessing_context="fork"',
            )
