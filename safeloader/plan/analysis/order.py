"""Which steps shuffle, repeat or never end, and which sharder the order of each step reaches."""

from __future__ import annotations

import itertools

from safeloader.plan.analysis.sources import is_in_memory
from safeloader.plan.callables import callables_of, iterable_of
from safeloader.plan.flow import Flow, Step, has_role
from safeloader.plan.plan import Plan
from safeloader.plan.sharding import Axis, asks_about
from safeloader.stages import ENDLESS, Role
from safeloader.upstream.api import MapDataPipe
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


def may_shuffle(step: Step) -> bool:
    """Whether code that the lint cannot see into decides the order, as a sampler or a custom source does."""
    if step.is_a(MapDataPipe):
        return False
    expands = step.role is Role.EXPAND and (bool(callables_of(step.pipe)) or step.name == "Sampler")
    return step.opaque or expands or not is_in_memory(iterable_of(step.pipe))


def shuffles_inside(step: Step) -> bool:
    if step.is_sharded_source:
        return is_shuffling(step.members[0].pipe)
    return any(each.spec.self_seeding and is_shuffling(each.pipe) for each in step.members)


def may_unpack(step: Step) -> bool:
    """Whether the step can make several items of one, as `flatmap` and `unbatch` do."""
    return step.opaque or step.role in (Role.EXPAND, Role.UNBATCH)


def reads_again(step: Step) -> bool:
    return step.role is Role.CYCLE and step.setting("count") not in (0, 1)


def is_filled_cache(step: Step) -> bool:
    return step.role is Role.CACHE and bool(step.setting("cache"))


def keeps_order(step: Step) -> bool:
    """Whether the order in which items reach a step shows in what it yields."""
    return step.role is not Role.INDEX and not is_filled_cache(step)


def constant_steps(flow: Flow) -> set[Step]:
    """Steps that yield one item over and over, such as a constant that is zipped with the samples."""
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


def sharders_after(plan: Plan) -> dict[Axis, dict[Step, Step]]:
    """Along each axis, the sharder that each step's order reaches."""
    divides = plan.sharding.divides
    return {
        axis: plan.flow.nearest_after(
            lambda step, axis=axis: step.role is Role.SHARD and axis in divides.get(step, Axis.NONE),  # type: ignore[misc]
            through=keeps_order,
        )
        for axis in (Axis.WORKERS, Axis.RANKS)
    }


def sharded_mixtures(plan: Plan) -> dict[Step, dict[Axis, Step]]:
    """Each SampleMultiplexer whose copies must agree, with its sharder along each axis where they must."""
    found: dict[Step, dict[Axis, Step]] = {}
    for axis, sharders in sharders_after(plan).items():
        for step, sharder in sharders.items():
            mixes = step.spec.mixes_at_random and len(step.inputs) > 1
            if mixes and axis in plan.sharding.replicated[step]:
                found.setdefault(step, {})[axis] = sharder
    return found


def shards_by_hand(step: Step) -> bool:
    """Whether the user has given a step this rank's share, or it looks its rank up."""
    has_share = step.spec.has_shard_groups and step.setting("num_of_instances") != 1
    return has_share or Axis.RANKS in asks_about(step)


def unshared_shuffles(plan: Plan) -> dict[Step, Step]:
    """The shuffles that each rank seeds for itself, and the step that then takes the rank's share by hand."""
    if plan.topology.group_size < 2 or plan.topology.shards_ranks:
        return {}
    by_hand = plan.flow.nearest_after(shards_by_hand, through=keeps_order)
    divided = plan.flow.nearest_before(shards_by_hand)
    shuffles = reordering_steps(plan.flow)
    return {
        step: sharder
        for step, sharder in by_hand.items()
        if step in shuffles and step not in divided and not sharder.setting("own_data")
    }
