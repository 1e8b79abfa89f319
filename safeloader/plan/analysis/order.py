"""Which steps shuffle, which repeat one item, and which never end."""

from __future__ import annotations

import itertools

from safeloader.plan.flow import Flow, Step, has_role
from safeloader.stages import ENDLESS, Role
from safeloader.upstream.stages import is_shuffling


def is_shuffle(step: Step) -> bool:
    """A shuffle of whole items that is turned on."""
    return step.role is Role.SHUFFLE and not step.spec.within_batches and is_shuffling(step.pipe)


def reordering_steps(flow: Flow) -> set[Step]:
    """Shuffles, calls with a shuffle inside, and `in_batch_shuffle` where its batches are taken apart."""
    unbatched = flow.nearest_after(
        has_role(Role.UNBATCH, Role.EXPAND), through=has_role(Role.PASS, Role.TRANSFORM, Role.FILTER)
    )
    return {
        step
        for step in flow.steps
        if (is_shuffle(step) or shuffles_inside(step))
        and (step in unbatched or not step.spec.within_batches)
        and (step.length is None or step.length > 1 or step.spec.within_batches)
    }


def shuffles_inside(step: Step) -> bool:
    if step.is_sharded_source:
        return is_shuffling(step.members[0].pipe)
    return any(each.spec.self_seeding and is_shuffling(each.pipe) for each in step.members)


def may_unpack(step: Step) -> bool:
    """Whether one of its input items can hold a whole group of its output items."""
    return step.opaque or step.role in (Role.EXPAND, Role.UNBATCH)


def reads_again(step: Step) -> bool:
    return step.role is Role.CYCLE and step.setting("count") not in (0, 1)


def is_filled_cache(step: Step) -> bool:
    return step.role is Role.CACHE and bool(step.setting("cache"))


def keeps_order(step: Step) -> bool:
    """Whether the order in which items reach a step shows in what it yields."""
    return step.role is not Role.INDEX and not is_filled_cache(step)


def constant_steps(flow: Flow) -> set[Step]:
    """Steps that yield one item over and over, so that any of them pairs with any sample."""
    single: set[Step] = set()
    constant: set[Step] = set()
    for step in flow.steps:
        feed = step.feeds[0] if len(step.feeds) == 1 else None
        repeats = step.role is Role.CYCLE or (step.role is Role.EXPAND and step.spec.wraps_items)
        keeps = step.role.passes_items or step.role in (Role.TRANSFORM, Role.BATCH, Role.COLLATE)
        if step.length == 1:
            single.add(step)
        endless_source = type(step.setting("iterable")) is itertools.repeat
        if endless_source or (repeats and feed in single) or ((repeats or keeps) and feed in constant):
            constant.add(step)
    return constant


def is_endless(step: Step) -> bool:
    return (
        step.length == ENDLESS
        or (step.role is Role.CYCLE and step.setting("count") is None)
        or type(step.setting("iterable")) in (itertools.count, itertools.cycle)
    )


def endless_steps(flow: Flow) -> set[Step]:
    bounded = (Role.LIMIT, Role.ZIP, Role.INTERLEAVE, Role.UNKNOWN)
    behind = flow.nearest_before(is_endless, through=lambda step: step.role not in bounded)
    return {step for step in flow.steps if is_endless(step) or (step in behind and step.role not in bounded)}
