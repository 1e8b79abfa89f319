"""The pipe has been read part-way before it was given to the loader.

Stages that keep their position carry on from there, so the epoch lacks its first samples. Every stage of
the original is inspected, also below fresh stages and through the other children of a `fork`.

| The pipe | Result |
|---|---|
| Untouched; only `len`, `repr` or traversed; used by another `SafeDataLoader2` | Accepted |
| Read to its end, and able to start again | Accepted |
| Stopped part-way, as its length shows; or used up for good | Error |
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

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from safeloader.graph.analysis import count_files, is_filled_cache, is_one_shot
from safeloader.graph.flow import Flow
from safeloader.graph.lengths import Hidden, Length
from safeloader.graph.model import Graph, Stage
from safeloader.graph.plan import Plan
from safeloader.graph.spec import ENDLESS, Role
from safeloader.graph.table import batches
from safeloader.linting.analysis import holds_position
from safeloader.linting.findings import Problem
from safeloader.upstream.internals import is_loaded_map, items_yielded
from safeloader.upstream.stages import was_read

SEVERITY = "error"
_HINT = "peek at a copy, next(iter(copy.deepcopy(pipe))), or at a loader; or build a new pipe for this loader"
_ONE_FOR_ONE = [role for role in Role if role.one_for_one and role is not Role.CACHE]
_ENDS_WITH_INPUT = (*_ONE_FOR_ONE, Role.FILTER, Role.SHARD, Role.BATCH, Role.LOOKUP)
# A pass over one of these is not over before its input's is.
_READS_TO_THE_END = (*_ENDS_WITH_INPUT, Role.EXPAND, Role.UNBATCH, Role.GROUP, Role.CONCAT)


def check(plan: Plan) -> Iterator[Problem]:
    flow, graph = plan.flow, plan.graph
    if not any(was_read(stage.pipe) for stage in graph.stages):
        return
    progress = _progress_in(flow)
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
    # These need no finding, because a later stage has one or is free to stop early.
    explained = {*spent, *graph.after(*spent)}
    for stage in reversed(graph.stages):
        state, role = progress[stage], stage.spec.role
        problem = None
        looks_unfinished = state is Consumed.UNKNOWN and (items_yielded(stage.pipe) == 1 or stage in advanced)
        if stage not in explained and state is Consumed.PART_WAY:
            problem = _problem(stage, flow, certain=True)
        elif stage not in explained and looks_unfinished and _is_read_last(stage, graph, progress):
            problem = _problem(stage, flow, certain=False)
        if problem:
            yield problem
        stops_early = state is not Consumed.UNREAD and role not in _READS_TO_THE_END
        if problem or stops_early or stage in explained or is_loaded_map(stage.pipe):
            explained.update(stage.inputs)
        elif role is Role.LOOKUP:
            explained.update(stage.inputs[1:])


def _is_read_last(stage: Stage, graph: Graph, progress: dict[Stage, Consumed]) -> bool:
    return all(progress[each] is Consumed.UNREAD for each in graph.readers[stage])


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


class Consumed(Enum):
    """How far a stage got."""

    UNREAD = auto()
    PART_WAY = auto()
    FINISHED = auto()
    UNKNOWN = auto()


def _progress_in(flow: Flow) -> dict[Stage, Consumed]:
    """How far each stage was read in its latest pass, by the counters that torch keeps."""
    progress: dict[Stage, Consumed] = {}
    estimated: set[Stage] = set()  # Their lengths come from a `__len__` that may count too many.
    for stage in flow.graph.stages:
        inputs_ended = {progress[each] for each in stage.inputs} == {Consumed.FINISHED}
        if (stage.spec.opaque and inputs_ended and items_yielded(stage.pipe) > 1) or estimated & {
            *stage.inputs
        }:
            estimated.add(stage)
        length = Hidden(stage) if stage in estimated else flow.lengths[stage]
        # The children of a split read its source directly, and leave no mark on it.
        read = was_read(stage.pipe) or (
            stage.spec.role is Role.SPLIT and any(was_read(each.pipe) for each in flow.graph.readers[stage])
        )
        progress[stage] = _judge(stage, length, progress) if read else Consumed.UNREAD
    return progress


def _judge(stage: Stage, length: Length, known: dict[Stage, Consumed]) -> Consumed:
    pipe: Any = stage.pipe
    role, count = stage.spec.role, items_yielded(pipe)
    inputs = [known[each] for each in stage.inputs]
    if role is Role.FORK:
        return _finished_if(pipe.end_ptr is not None or pipe.leading_ptr in (0, length))
    if role is Role.DEMUX:
        return Consumed.FINISHED if pipe.main_datapipe_exhausted else inputs[0]
    if role is Role.SPLIT:
        return inputs[0]
    if role is Role.BRANCH and stage.inputs[0].spec.role is not Role.SPLIT:
        return _child_progress(stage, length, inputs[0])
    if not isinstance(length, Hidden):
        return _finished_if(count >= length or (count == 0 and Consumed.PART_WAY not in inputs))
    if (files := count_files(pipe, count + 1)) is not None:
        return _finished_if(count >= files)
    if stage.spec.opaque or not inputs:
        return Consumed.UNKNOWN
    return _from_inputs(stage, role, count, inputs)


def _child_progress(child: Stage, length: object, container: Consumed) -> Consumed:
    """A child's own count runs on from pass to pass, so ask its fork or demux."""
    settings, place = vars(child.inputs[0].pipe), vars(child.pipe)["instance_id"]
    if container is not Consumed.FINISHED:
        return container
    if "child_pointers" in settings:
        return _finished_if(settings["child_pointers"][place] in (0, length, settings["end_ptr"]))
    return _finished_if(not settings["child_buffers"][place])


def _from_inputs(stage: Stage, role: Role, count: int, inputs: list[Consumed]) -> Consumed:
    if role is Role.LIMIT:
        return Consumed.FINISHED if count == vars(stage.pipe)["limit"] else inputs[0]
    if role is Role.CACHE:
        return (
            Consumed.UNKNOWN
            if not (cache := vars(stage.pipe)["cache"])
            else _finished_if(count >= len(cache))
        )
    if role in _ONE_FOR_ONE and stage.inputs[0].spec.role is not Role.BRANCH:
        skips = vars(stage.pipe).get("skip_on_error")
        if count < items_yielded(stage.inputs[0].pipe) and not skips:
            return Consumed.PART_WAY
    size = vars(stage.pipe).get("batch_size", 1) if stage.spec.length is batches else 0
    if size and inputs[0] is Consumed.UNKNOWN and items_yielded(stage.inputs[0].pipe) % size:
        return Consumed.FINISHED  # Only the last batch is short.
    if role in (*_ENDS_WITH_INPUT, Role.BRANCH):
        return Consumed.UNKNOWN if inputs[0] is Consumed.UNREAD else inputs[0]
    if all(each is Consumed.FINISHED for each in inputs) and role in (Role.CONCAT, Role.ZIP, Role.INTERLEAVE):
        return Consumed.FINISHED
    if stage.spec.ends_with_shortest:
        if Consumed.FINISHED in inputs:
            return Consumed.FINISHED
        return Consumed.PART_WAY if set(inputs) == {Consumed.PART_WAY} else Consumed.UNKNOWN
    stopped = Consumed.PART_WAY in inputs or (role is Role.CONCAT and Consumed.UNREAD in inputs)
    return Consumed.PART_WAY if stopped else Consumed.UNKNOWN


def _finished_if(finished: bool) -> Consumed:
    return Consumed.FINISHED if finished else Consumed.PART_WAY
