"""A stage sits where the processes cannot run it.

- The workers run one branch. A non-replicable stage (`fullsync`, `pin_memory`, or one whose `is_replicable()`
  is false) on one side of a join leaves them two, and as the source it leaves them none.
- A filter after `fullsync` gives the ranks unequal counts again, and they wait for one another.
- An open stream cannot be sent from one process to another.

Example:

    pipe = FileLister("data", "*.txt").sharding_filter().open_files()

Fix:

    pipe = FileLister("data", "*.txt").sharding_filter().open_files().readlines()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import Step
from safeloader.graph.placement import Process, is_replicable
from safeloader.graph.plan import Loader, Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import stream_origins
from safeloader.linting.findings import Problem

SEVERITY = "error"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    if plan.topology.workers:
        yield from _streams_between_processes(plan)
    if plan.topology.workers and plan.loader is not Loader.CLASSIC:
        yield from _worker_branches(plan)
    if plan.topology.group_size > 1:
        for step, sync in flow.nearest_before(lambda step: step.spec.syncs_ranks).items():
            if step.role is Role.FILTER:
                yield Problem(
                    step,
                    f"{step.label} drops items after {sync.label} has evened them out, so the "
                    f"{plan.topology.group_size} ranks fall out of step and wait for one another",
                    f"move {sync.label} to the end of the pipeline",
                )
    if plan.topology.shards_workers or plan.topology.shards_ranks:
        for step in flow.steps:
            # The services probe every stage like this, so a __getattr__ that raises has to be reported.
            hasattr(step.pipe, "apply_sharding")


def _worker_branches(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    pinned = [
        step for step in flow.steps if not is_replicable(step.members[-1]) and step.process is Process.MAIN
    ]
    if not pinned:
        return

    def hands_over(step: Step) -> bool:
        return step.process is not Process.MAIN and any(each.process is Process.MAIN for each in step.readers)

    nested = flow.nearest_before(hands_over)
    branches = [step for step in flow.steps if hands_over(step) and step not in nested]
    culprit = pinned[0]
    if len(branches) > 1:
        join = flow.nearest_after(lambda step: len(step.inputs) > 1).get(culprit, culprit)
        yield Problem(
            culprit,
            f"{culprit.label} stays in the main process, which leaves {len(branches)} separate branches for "
            "the workers, and they can run only one",
            "join the branches before it" if join is culprit else f"move {culprit.label} after {join.label}",
        )
    elif not branches:
        yield Problem(
            culprit,
            f"{culprit.label} stays in the main process, which leaves nothing for the workers to run",
            f"add .sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING) after {culprit.label}",
        )


def _streams_between_processes(plan: Plan) -> Iterator[Problem]:
    for step, opener in stream_origins(plan.flow).items():
        leaves = not step.readers or any(each.process is not step.process for each in step.readers)
        if (
            leaves
            and step.process is not Process.MAIN
            and opener.spec.opens_streams
            and not opener.spec.picklable_streams
        ):
            yield Problem(
                opener,
                f"the open streams of {opener.label} would have to leave the {step.process.value}, "
                "and they cannot be pickled",
                f"dispatch the names, before {opener.label}"
                if step.process is Process.DISPATCHER
                else "read them in the pipeline, with .read_from_stream(), .readlines() or .map(decode)",
                plan.graph_editor and f"{plan.graph_editor} adds a stage that reads them",
            )
