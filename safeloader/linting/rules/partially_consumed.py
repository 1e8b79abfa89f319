"""The pipe has been read part-way before it was given to the loader.

Stages that keep their position carry on from there, so the epoch lacks its first samples. Every stage of
the original is inspected, also below fresh stages and through the other children of a `fork`.

| The pipe | Result |
|---|---|
| Untouched; only `len`, `repr` or traversed; used by another `SafeDataLoader2` | Accepted |
| Read to its end, and able to start again | Accepted |
| Stopped part-way, known from its length or a live iterator; or used up for good | Error |
| No length, and read for one item only, or a custom stage's counter has not gone back to 0 | Warning |
| No length, and no such sign of an unfinished pass | Accepted |

Example:

    pipe = numbers.sharding_filter()
    first = next(iter(pipe))

Fix:

    pipe = numbers.sharding_filter()
    first = next(iter(copy.deepcopy(pipe)))

With the rule off, the loader starts from the beginning wherever the stages can.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from safeloader.linting.analysis.loops import holds_position
from safeloader.linting.analysis.progress import READS_TO_THE_END, Progress, progress_in
from safeloader.linting.findings import Problem
from safeloader.plan.analysis.order import is_filled_cache
from safeloader.plan.analysis.sources import is_one_shot
from safeloader.plan.flow import Flow
from safeloader.plan.lengths import Hidden
from safeloader.plan.model import Graph, Stage
from safeloader.plan.plan import Plan
from safeloader.stages import ENDLESS, Role
from safeloader.upstream.internals import ids_being_read, is_loaded_map, items_yielded
from safeloader.upstream.stages import was_read

SEVERITY = "error"
_HINT = "peek at a copy, next(iter(copy.deepcopy(pipe))), or at a loader; or build a new pipe for this loader"


def check(plan: Plan) -> Iterator[Problem]:
    flow, graph = plan.flow, plan.graph
    if not any(was_read(stage.pipe) for stage in graph.stages):
        return
    progress = progress_in(flow)
    used_up = [each for each in graph.stages if items_yielded(each.pipe) and is_one_shot(each.pipe)]
    cached = flow.nearest_after(lambda step: is_filled_cache(step) or is_loaded_map(step.pipe))
    spent = [stage for stage in used_up if flow.step_of[stage] not in cached]
    for stage in spent:
        step, count = flow.step_of[stage], items_yielded(stage.pipe)
        yield Problem(step, f"{step.label} has yielded {count} of its items and cannot start again", _HINT)
    holders = [
        each
        for each in graph.stages
        if each.spec.opaque and was_read(each.pipe) and holds_position(each.pipe)
    ]
    advanced = {*holders, *graph.after(*holders)}
    being_read = functools.cache(ids_being_read)
    # A finding, or a reader that is free to stop early, accounts for these.
    explained = {*spent, *graph.after(*spent)}
    for stage in reversed(graph.stages):
        state, role = progress[stage], stage.spec.role
        problem = None
        if stage not in explained and state is Progress.PART_WAY:
            problem = _problem(stage, flow, certain=True)
        elif stage not in explained and state is Progress.UNKNOWN and _is_read_last(stage, graph, progress):
            live = id(stage.pipe) in being_read()
            if live or items_yielded(stage.pipe) == 1 or stage in advanced:
                problem = _problem(stage, flow, certain=live)
        if problem:
            yield problem
        stops_early = state is not Progress.UNREAD and role not in READS_TO_THE_END
        if problem or stops_early or stage in explained or is_loaded_map(stage.pipe):
            explained.update(stage.inputs)
        elif role is Role.LOOKUP:
            explained.update(stage.inputs[1:])


def _is_read_last(stage: Stage, graph: Graph, progress: dict[Stage, Progress]) -> bool:
    return all(progress[each] is Progress.UNREAD for each in graph.readers[stage])


def _problem(stage: Stage, flow: Flow, *, certain: bool) -> Problem:
    step = flow.step_of[stage]
    count, length = vars(stage.pipe).get("leading_ptr", items_yielded(stage.pipe)), flow.lengths[stage]
    known = not isinstance(length, Hidden) and count < length < ENDLESS
    read = f"{count} of its {length} items" if known else f"{count} {'item' if count == 1 else 'items'}"
    if stage.spec.role in (Role.DEMUX, Role.SPLIT):
        read = f"{items_yielded(stage.inputs[0].pipe)} of its input's items"
    if certain:
        return Problem(step, f"{step.label} was read part-way and stopped after {read}", _HINT)
    message = f"{step.label} has already yielded {read}, so it may have been left part-way"
    return Problem(step, message, _HINT, "that pass reached the end")
