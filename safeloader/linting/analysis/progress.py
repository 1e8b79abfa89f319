"""How far each stage was read in its latest pass, from the marks that torch leaves."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from safeloader.plan.analysis.sources import count_files
from safeloader.plan.flow import Flow
from safeloader.plan.lengths import Hidden, Length
from safeloader.plan.model import Stage
from safeloader.stages import Role
from safeloader.stages.batching import batches
from safeloader.upstream.internals import items_yielded
from safeloader.upstream.stages import was_read


class Progress(Enum):
    """How far a stage got."""

    UNREAD = auto()
    PART_WAY = auto()
    FINISHED = auto()
    UNKNOWN = auto()


_ONE_FOR_ONE = [role for role in Role if role.one_for_one and role is not Role.CACHE]
_ENDS_WITH_INPUT = (*_ONE_FOR_ONE, Role.FILTER, Role.SHARD, Role.BATCH, Role.LOOKUP)
# A pass over one of these is not over before its input's is.
READS_TO_THE_END = (*_ENDS_WITH_INPUT, Role.EXPAND, Role.UNBATCH, Role.GROUP, Role.CONCAT)


def progress_in(flow: Flow) -> dict[Stage, Progress]:
    progress: dict[Stage, Progress] = {}
    estimated: set[Stage] = set()  # Their lengths come from a `__len__` that may count too many.
    for stage in flow.graph.stages:
        inputs_ended = {progress[each] for each in stage.inputs} == {Progress.FINISHED}
        if (stage.spec.opaque and inputs_ended and items_yielded(stage.pipe) > 1) or estimated & {
            *stage.inputs
        }:
            estimated.add(stage)
        length = Hidden(stage) if stage in estimated else flow.lengths[stage]
        # The children of a split read its source directly, and leave no mark on it.
        read = was_read(stage.pipe) or (
            stage.spec.role is Role.SPLIT and any(was_read(each.pipe) for each in flow.graph.readers[stage])
        )
        progress[stage] = _judge(stage, length, progress) if read else Progress.UNREAD
    return progress


def _judge(stage: Stage, length: Length, known: dict[Stage, Progress]) -> Progress:
    pipe: Any = stage.pipe
    role, count = stage.spec.role, items_yielded(pipe)
    inputs = [known[each] for each in stage.inputs]
    if role is Role.FORK:
        return _finished_if(pipe.end_ptr is not None or pipe.leading_ptr in (0, length))
    if role is Role.DEMUX:
        return Progress.FINISHED if pipe.main_datapipe_exhausted else inputs[0]
    if role is Role.SPLIT:
        return inputs[0]
    if role is Role.BRANCH and stage.inputs[0].spec.role is not Role.SPLIT:
        return _child_progress(stage, length, inputs[0])
    if not isinstance(length, Hidden):
        return _finished_if(count >= length or (count == 0 and Progress.PART_WAY not in inputs))
    if (files := count_files(pipe, count + 1)) is not None:
        return _finished_if(count >= files)
    if stage.spec.opaque or not inputs:
        return Progress.UNKNOWN
    return _from_inputs(stage, role, count, inputs)


def _child_progress(child: Stage, length: object, container: Progress) -> Progress:
    """A child's own count runs on from pass to pass, so ask its fork or demux."""
    settings, place = vars(child.inputs[0].pipe), vars(child.pipe)["instance_id"]
    if container is not Progress.FINISHED:
        return container
    if "child_pointers" in settings:
        return _finished_if(settings["child_pointers"][place] in (0, length, settings["end_ptr"]))
    return _finished_if(not settings["child_buffers"][place])


def _from_inputs(stage: Stage, role: Role, count: int, inputs: list[Progress]) -> Progress:
    if role is Role.LIMIT:
        return Progress.FINISHED if count == vars(stage.pipe)["limit"] else inputs[0]
    if role is Role.CACHE:
        return (
            Progress.UNKNOWN
            if not (cache := vars(stage.pipe)["cache"])
            else _finished_if(count >= len(cache))
        )
    if role in _ONE_FOR_ONE and stage.inputs[0].spec.role is not Role.BRANCH:
        skips = vars(stage.pipe).get("skip_on_error")
        if count < items_yielded(stage.inputs[0].pipe) and not skips:
            return Progress.PART_WAY
    size = vars(stage.pipe).get("batch_size", 1) if stage.spec.length is batches else 0
    if size and inputs[0] is Progress.UNKNOWN and items_yielded(stage.inputs[0].pipe) % size:
        return Progress.FINISHED  # Only the last batch is short.
    if role in (*_ENDS_WITH_INPUT, Role.BRANCH):
        return Progress.UNKNOWN if inputs[0] is Progress.UNREAD else inputs[0]
    if all(each is Progress.FINISHED for each in inputs) and role in (Role.CONCAT, Role.ZIP, Role.INTERLEAVE):
        return Progress.FINISHED
    if stage.spec.ends_with_shortest:
        if Progress.FINISHED in inputs:
            return Progress.FINISHED
        return Progress.PART_WAY if set(inputs) == {Progress.PART_WAY} else Progress.UNKNOWN
    stopped = Progress.PART_WAY in inputs or (role is Role.CONCAT and Progress.UNREAD in inputs)
    return Progress.PART_WAY if stopped else Progress.UNKNOWN


def _finished_if(finished: bool) -> Progress:
    return Progress.FINISHED if finished else Progress.PART_WAY
