"""Which steps yield open streams."""

from __future__ import annotations

from io import IOBase
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from safeloader.plan.flow import Flow, Step
from safeloader.stages import Role


def stream_origins(flow: Flow) -> dict[Step, Step]:
    """For each step whose items surely hold open streams, the step that opened them."""
    before = flow.nearest_before(_opens, through=passes_streams)
    return {
        step: step if _opens(step) else before[step]
        for step in flow.steps
        if _opens(step) or (step in before and passes_streams(step))
    }


def reads_streams(step: Step) -> bool:
    return not step.opaque and (step.spec.reads_streams or step.name == "end_caching")


def passes_streams(step: Step) -> bool:
    if step.opaque:
        return False
    if (
        step.spec.function and step.role is Role.TRANSFORM
    ):  # Of a (name, stream) pair, it changes only the name.
        return step.setting("input_col") == 0 and step.setting("output_col") is None and _gets_pairs(step)
    if step.role is Role.BRANCH and step.name == "unzip":
        column = step.inputs[0].setting("instance_ids")[step.setting("instance_id")]
        return column == 1 and _gets_pairs(step.inputs[0])
    if step.role is Role.LOOKUP:
        return step.setting("merge_fn") is None
    regroups = step.role in (Role.BATCH, Role.UNBATCH, Role.NUMBER, Role.ZIP) or step.spec.wraps_items
    return step.role.passes_items or regroups


def _gets_pairs(step: Step) -> bool:
    source = step.inputs[0]
    while source.role.passes_items and len(source.inputs) == 1:
        source = source.inputs[0]
    return source.spec.opens_streams


def _opens(step: Step) -> bool:
    items = step.setting("iterable") if step.role is Role.SOURCE else None
    if type(items) in (list, tuple) and items:
        return _is_stream(items[0])
    return step.spec.opens_streams and not step.opaque


def _is_stream(item: Any) -> bool:
    parts = item[:8] if type(item) in (list, tuple) else [item]
    return any(issubclass(type(part), IOBase | StreamWrapper) for part in parts)
