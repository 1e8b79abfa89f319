"""The pipe has been read part-way before it was given to the loader.

Stages that keep their position carry on from there, so the epoch lacks its first samples. Every stage of
the original is inspected, also below fresh stages and through the other children of a `fork`.

| The pipe | Result |
|---|---|
| Untouched; only `len`, `repr` or traversed; used by another `SafeDataLoader2` | Accepted |
| Read to its end, and able to start again | Accepted |
| Stopped part-way, known from its length or a live iterator; or used up for good | Error |
| Read, and it cannot be told how far | Warning |

Example:

    pipe = numbers.sharding_filter()
    first = next(iter(pipe))

Fix:

    pipe = numbers.sharding_filter()
    first = next(iter(copy.deepcopy(pipe)))

With the rule off, the loader starts from the beginning wherever the stages can.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.linting.analysis.progress import READS_TO_THE_END, Progress, progress_in
from safeloader.linting.findings import Problem
from safeloader.plan.analysis.order import is_filled_cache
from safeloader.plan.analysis.sources import is_one_shot
from safeloader.plan.flow import Flow, Step
from safeloader.plan.lengths import Hidden
from safeloader.plan.model import Stage
from safeloader.plan.plan import Plan
from safeloader.stages import ENDLESS, Role
from safeloader.upstream.internals import has_live_iterator, is_loaded_map, items_yielded
from safeloader.upstream.stages import was_read

SEVERITY = "error"
_HINT = "peek at a copy, next(iter(copy.deepcopy(pipe))), or at a loader; or build a new pipe for this loader"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    if not any(was_read(stage.pipe) for stage in flow.graph.stages):
        return
    progress = progress_in(flow)
    step_of = {stage: step for step in flow.steps for stage in step.members}
    used_up = [each for each in flow.graph.stages if items_yielded(each.pipe) and is_one_shot(each.pipe)]
    spent = [stage for stage in used_up if not _is_replayed(step_of[stage], flow)]
    for stage in spent:
        step, count = step_of[stage], items_yielded(stage.pipe)
        yield Problem(step, f"{step.label} has yielded {count} of its items and cannot start again", _HINT)
    # A finding, or a reader that is free to stop early, accounts for these.
    explained = {*spent, *flow.graph.after(*spent)}
    for stage in reversed(flow.graph.stages):
        state = progress[stage]
        problem = None
        if stage not in explained and state is not Progress.UNREAD:
            last_read = all(progress[each] is Progress.UNREAD for each in flow.graph.readers[stage])
            problem = _judge(stage, step_of[stage], state, flow, last_read=last_read)
        if problem:
            yield problem
        stops_early = state is not Progress.UNREAD and stage.spec.role not in READS_TO_THE_END
        if problem or stops_early or stage in explained or is_loaded_map(stage.pipe):
            explained.update(stage.inputs)


def _is_replayed(source: Step, flow: Flow) -> bool:
    return source in flow.nearest_after(lambda step: is_filled_cache(step) or is_loaded_map(step.pipe))


def _judge(stage: Stage, step: Step, state: Progress, flow: Flow, *, last_read: bool) -> Problem | None:
    if state is Progress.FINISHED or (state is Progress.UNKNOWN and not last_read):
        return None
    count, length = vars(stage.pipe).get("leading_ptr", items_yielded(stage.pipe)), flow.lengths[stage]
    known = not isinstance(length, Hidden) and count < length < ENDLESS
    read = f"{count} of its {length} items" if known else f"{count} {'item' if count == 1 else 'items'}"
    if stage.spec.role in (Role.DEMUX, Role.SPLIT):
        read = f"{items_yielded(stage.inputs[0].pipe)} of its input's items"
    if state is Progress.PART_WAY or has_live_iterator(stage.pipe):
        return Problem(step, f"{step.label} was read part-way and stopped after {read}", _HINT)
    message = f"{step.label} has already yielded {read}, so it may have been left part-way"
    return Problem(step, message, _HINT, "that pass reached the end")
