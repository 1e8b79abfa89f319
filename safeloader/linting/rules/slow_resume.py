"""A resume in mid-epoch has to read the epoch again up to the saved position.

A resume normally seeks, and takes seconds at any position. It is still exact where it cannot seek, but then
it replays, which takes longer the later the state was saved. It replays:

- a stage that cannot save its position, and all before it. That is a custom stage or iterable without
  `state_dict()` and `load_state_dict()`, and a few built-in stages;
- a stage with several readers, as before a `fork` or `demux`, and all up to where their paths join;
- everything, under round-robin dispatch, or if a stage other than `pin_memory`, `prefetch` or `fullsync`
  runs in the main process after the workers.

Example:

    class Doubled(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            for item in self.source:
                yield 2 * item

    pipe = Doubled(numbers.sharding_filter())

Fix:

    class Doubled(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            for item in self.source:
                yield 2 * item

        def state_dict(self):
            return {}  # It holds nothing between two items, and the loader positions its input.

        def load_state_dict(self, state):
            pass

    pipe = Doubled(numbers.sharding_filter())

The rule stays quiet where the replay runs no code of yours and reads only file names, or fewer than 100,000
items from memory. Other causes, such as a function that remembers something between calls, show only in a
run. The audit names them.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.datasets.indexed import SamplerIndices
from safeloader.engine.declared import declared_by
from safeloader.engine.nodes import form_of
from safeloader.graph.analysis import causes_of_replay, is_in_memory, is_ours
from safeloader.graph.caches import graph_to_run
from safeloader.graph.callables import callables_of, data_of
from safeloader.graph.flow import Flow, Step
from safeloader.graph.placement import Process
from safeloader.graph.plan import Loader, Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem

SEVERITY = "advice"
_INSTANT = 100_000
_METHODS = "state_dict() and load_state_dict()"


def check(plan: Plan) -> Iterator[Problem]:
    if plan.loader is not Loader.SAFE:
        return
    flow = plan.flow
    costly = _costly_steps(flow)
    if flow.output not in costly:
        return
    if step := plan.dispatch:
        yield _problem(
            step, "deals items from one process", "divide the data with .sharding_filter() instead"
        )
        return
    after_workers = [each for each in flow.steps if plan.topology.workers and each.process is Process.MAIN]
    if step := next((each for each in after_workers if not each.spec.only_passes_on), None):
        yield _problem(step, "runs after the workers", "do that work in the workers, or in the training loop")
        return
    graph = (
        graph_to_run(plan.datapipe) if any(each.name == "end_caching" for each in flow.steps) else plan.graph
    )
    causes = causes_of_replay(graph, lambda each: form_of(each) is not None or declared_by(each) is each.pipe)
    step_of = {id(stage.pipe): step for stage, step in flow.step_of.items()}
    reported = set(after_workers)
    for stage, (culprit, _) in causes.items():
        blamed = step_of[id(culprit.pipe)]
        blamed = blamed.inputs[0] if blamed.role is Role.BRANCH and culprit is stage else blamed
        if isinstance(stage.pipe, SamplerIndices):  # Only its indices are read again.
            continue
        if step_of[id(stage.pipe)] in costly and blamed not in reported:
            reported.add(blamed)
            yield _problem(blamed, *_cause_and_fix(blamed, is_shared=culprit is not stage))


def _problem(step: Step, cause: str, fix: str) -> Problem:
    return Problem(
        step, f"{step.label} {cause}, so a resume reads the epoch again up to the saved position", fix
    )


def _cause_and_fix(step: Step, *, is_shared: bool) -> tuple[str, str]:
    if step.role is Role.INDEX:
        return "reads all its input into a table", "build the table once, and give it to SequenceWrapper"
    if is_shared and len(step.readers) > 1:
        return (
            "is read along several paths",
            "do the work of the paths in one map, or give each its own source",
        )
    cause = "cannot save its position"
    if step.spec.data or is_ours(step):
        return cause, f"give the dataset that it reads {_METHODS}"
    if step.spec.syncs_ranks:
        return cause, "remove it, since the loader keeps the ranks in step by itself"
    if step.opaque:
        return cause, f"give {step.label} {_METHODS}, or use built-in stages such as map"
    return cause, f"do the slow work after it, or replace it with a stage of your own that has {_METHODS}"


def _costly_steps(flow: Flow) -> set[Step]:
    """The steps that take noticeable time to read again."""
    costly: set[Step] = set()
    for step in flow.steps:
        data = data_of(step.pipe)
        runs_code = step.opaque or callables_of(step.pipe) or not is_in_memory(data)
        unbounded = step.role in (Role.SOURCE, Role.EXPAND) and not step.spec.lists_files
        large = unbounded if step.length is None else step.length >= _INSTANT
        if runs_code or large or step.spec.opens_streams or not costly.isdisjoint(step.inputs):
            costly.add(step)
    return costly
