"""Which sharder comes after each step. All replicas have to reach a sharder in the same order."""

from __future__ import annotations

from safeloader.plan.analysis.order import keeps_order, reordering_steps
from safeloader.plan.flow import Step
from safeloader.plan.plan import Plan
from safeloader.plan.sharding import Axis, asks_about
from safeloader.stages import Role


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
