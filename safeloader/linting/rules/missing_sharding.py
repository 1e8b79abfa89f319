"""Several workers or ranks read the same samples.

Every worker and every rank runs its own copy of the pipeline, and only a sharder makes the copies differ.
Each source needs one on every path to the output. A sharder does not count if its group leaves out the
workers or the ranks, or if it comes after a non-replicable stage and so stays in the main process.
Round-robin dispatch divides among the workers of one rank only.

Example:

    pipe = numbers.shuffle().batch(4)

Fix:

    pipe = numbers.shuffle().sharding_filter().batch(4)

The table of `zip_with_map`, the reference of `zip_with_iter` and a repeated constant in a `zip` need no
sharder. Neither does a pipe that a custom stage holds beside a sharded one, unless that stage yields from it.
It is a warning where a custom stage, a `worker_init_fn` or a custom service might shard by hand.
A stage that calls `get_worker_info()` is trusted to, where the loader provides that information.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence

from safeloader.graph.analysis import (
    constant_steps,
    endless_steps,
    is_filled_cache,
    is_in_memory,
    is_shuffle,
    known_count,
    may_unpack,
    reordering_steps,
)
from safeloader.graph.callables import iterable_of
from safeloader.graph.flow import Step, has_role
from safeloader.graph.placement import Process
from safeloader.graph.plan import Axis, Loader, Plan, asks_about
from safeloader.graph.spec import Role
from safeloader.linting.analysis import yielded_inputs
from safeloader.linting.findings import Problem
from safeloader.upstream.api import MapDataPipe

SEVERITY = "error"
# A sharder that is put before one of these changes what it does.
_NEED_ALL_ITEMS = (Role.LIMIT, Role.NUMBER, Role.INDEX)


def check(plan: Plan) -> Iterator[Problem]:
    flow, sharding = plan.flow, plan.sharding
    lacking = _lacking_axes(plan)
    # Maps each step that no sharder precedes to its source. Each run of such steps gets one finding.
    unsharded: dict[Step, Step] = {}
    for step in flow.steps:
        if lacking[step] and not step.feeds:
            unsharded[step] = step
        elif lacking[step] and not _ends_region(step, plan) and all(each in unsharded for each in step.feeds):
            unsharded[step] = unsharded[step.feeds[0]]
    opaque = flow.nearest_before(_might_shard)
    opaque_later = flow.nearest_after(
        lambda step: _might_shard(step) and lacking[step] & ~sharding.divided[step]
    )
    holder = flow.nearest_after(_holds_several)
    endless, reordering = endless_steps(flow), reordering_steps(flow)
    shuffled = flow.nearest_before(reordering.__contains__)
    reported: set[Step] = set()
    for last, source in unsharded.items():
        exits = [
            each
            for each in last.consumers
            if each not in unsharded and (lacking[each] or _after_workers(each, plan))
        ]
        if source in reported or last.length == 0 or not (exits or last is flow.output):
            continue
        reported.add(source)
        axes = lacking[last]
        custom = last if _might_shard(last) else opaque.get(last) or opaque_later.get(last)
        unless = custom.label if custom else plan.graph_editor
        unless = unless and f"{unless} shards by hand"
        if last in holder:
            unless = unless or f"{holder[last].label} uses it only as a table"
        if last in endless and (last in shuffled or last in reordering or flow.output not in endless):
            unless = unless or "each is meant to draw from all of it"
        elif _is_read_by_one_only(last):
            unless = unless or "the other side of the join ends first"
        yield Problem(
            source,
            f"each of the {sharding.describe(axes)} reads all of {source.label}, so "
            f"{_harm(exits, axes, plan)}",
            _fix(last, exits, axes, plan),
            unless,
        )
    yield from _overwritten_shares(plan)


def _lacking_axes(plan: Plan) -> dict[Step, Axis]:
    """The axes on which some path from each step reaches the output without being divided."""
    flow, sharding = plan.flow, plan.sharding
    constant = constant_steps(flow)
    by_hand = _trusted_axes(plan)
    lacking = dict.fromkeys(flow.steps, Axis.NONE)
    lacking[flow.output] = sharding.replicated[flow.output]
    for step in reversed(flow.steps):
        if step.process is Process.WORKER and any(each.process is Process.MAIN for each in step.consumers):
            lacking[step] |= sharding.replicated[step] & Axis.WORKERS
        if lacking[step]:
            lacking[step] &= ~(sharding.divides.get(step, Axis.NONE) | (asks_about(step) & by_hand))
        feeds = _sample_feeds(step, plan)
        for feed in [each for each in feeds if not (each in constant and _outlasts(each, step))] or feeds:
            lacking[feed] |= lacking[step]
    return lacking


def _holds_several(step: Step) -> bool:
    """Whether the user's code decides how the step uses its several inputs."""
    return len(step.feeds) > 1 and (step.opaque or step.role not in (Role.CONCAT, Role.ZIP, Role.INTERLEAVE))


def _sample_feeds(step: Step, plan: Plan) -> Sequence[Step]:
    """Beside a sharded input, a custom stage's other inputs are tables, unless it yields from them."""
    if not _holds_several(step):
        return step.feeds
    sharded = [each for each in step.feeds if plan.sharding.divided[each] or each in plan.sharding.divides]
    return [*sharded, *yielded_inputs(step)] if sharded else step.feeds


def _outlasts(side: Step, join: Step) -> bool:
    """Whether `join` is a zip that ends before `side` does."""
    if join.role is not Role.ZIP or not join.spec.ends_with_shortest:
        return False
    return side.length is None or any(
        (each.length or 0) <= side.length for each in join.feeds if each is not side
    )


def _trusted_axes(plan: Plan) -> Axis:
    """The axes on which `get_worker_info()` or `get_rank()` gives a stage the right answer."""
    alone = not plan.flow.with_role(Role.SHARD, Role.DISPATCH) and "worker_init_fn" not in plan.topology.hooks
    informed = plan.loader is Loader.CLASSIC or (plan.loader is Loader.SAFE and alone)
    return Axis.RANKS | Axis.WORKERS if informed else Axis.RANKS


def _might_shard(step: Step) -> bool:
    if step.is_a(MapDataPipe):  # It answers every index, whoever asks.
        return False
    if (items := iterable_of(step.pipe)) is not None:
        return step.opaque or not is_in_memory(items)
    return step.opaque and step.role is not Role.SHARD


def _after_workers(step: Step, plan: Plan) -> bool:
    return bool(plan.topology.workers) and step.process is Process.MAIN


def _ends_region(step: Step, plan: Plan) -> bool:
    return step.role in (Role.SHARD, Role.DISPATCH) or (_after_workers(step, plan) and bool(step.feeds))


def _is_read_by_one_only(last: Step) -> bool:
    """Whether a join that stops with its shortest input may leave all but one replica with nothing."""
    return any(
        any(each.length in (0, 1) for each in join.feeds if each is not last)
        for join in last.consumers
        if join.spec.ends_with_shortest
    )


def _harm(exits: list[Step], axes: Axis, plan: Plan) -> str:
    if exits and exits[0].role is Role.ZIP:
        return f"{exits[0].label} pairs its first items with the wrong items of the sharded side"
    whose = "every sample of it" if exits and len(exits[0].feeds) > 1 else "every sample"
    return f"{whose} arrives {plan.sharding.count(axes)} times per epoch"


def _fix(last: Step, exits: list[Step], axes: Axis, plan: Plan) -> str:
    after = exits[0] if exits else None
    if after and after.role is Role.SHARD and after.setting("sharding_group_filter") is not None:
        return "write .sharding_filter() with no group, so that it divides among both ranks and workers"
    if after and _after_workers(after, plan):
        later = plan.flow.nearest_after(has_role(Role.SHARD)).get(last)
        verb = "move" if later else "add"
        return f"{verb} .sharding_filter() before {after.label}, from which on all runs in the main process"
    if after and after.role is Role.DISPATCH and plan.loader is not Loader.CLASSIC:
        return f"add .sharding_filter() before {after.label}, which divides only among one rank's workers"
    site = _best_site(last, plan.sharding.count(axes))
    if plan.is_loader_argument(site):
        return "give the DataLoader a DistributedSampler"
    conversion = ".to_iter_datapipe()" if site.is_a(MapDataPipe) else ""
    ambiguous = site.inputs and sum(step.label == site.label for step in plan.flow.steps) > 1
    place = f"{site.inputs[0].label} > {site.label}" if ambiguous else site.label
    return f"add {conversion}.sharding_filter() after {place}"


def _best_site(last: Step, replicas: int) -> Step:
    """Where to add the sharder: after the first shuffle, and otherwise as early as possible."""
    line = [last]
    while len(line[-1].feeds) == 1 and line[-1].role not in (*_NEED_ALL_ITEMS, Role.BRANCH):
        if is_filled_cache(line[-1]) or line[-1].feeds[0].is_a(MapDataPipe):
            break
        line.append(line[-1].feeds[0])
    line.reverse()
    first = next((place for place, step in enumerate(line) if is_shuffle(step)), 0)
    # The items of a group, such as the files of a webdataset sample, have to stay together.
    grouped = next((place for place, step in enumerate(line) if step.role is Role.GROUP), -1)
    for place, step in enumerate(line[first:], first):
        count = known_count(step, replicas)
        splits_samples = place < grouped and (
            any(each.role is Role.EXPAND for each in line[: place + 1])
            or not any(map(may_unpack, line[place + 1 : grouped]))
        )
        if (count is None or count >= replicas) and not splits_samples:
            return step
    return line[first]


def _overwritten_shares(plan: Plan) -> Iterator[Problem]:
    """The services call apply_sharding once for ranks and once for workers."""
    for step, axes in plan.sharding.divides.items():
        twice = axes == Axis.WORKERS | Axis.RANKS and plan.loader is not Loader.CLASSIC
        if (
            twice
            and step.role is Role.SHARD
            and len(inspect.signature(step.pipe.apply_sharding).parameters) < 3
        ):
            yield Problem(
                step,
                f"{step.label}.apply_sharding takes no sharding_group, so the worker's share replaces the "
                f"rank's and every sample arrives {plan.topology.ranks} times per epoch",
                "give it a third parameter, sharding_group, and combine the shares; or use "
                ".sharding_filter()",
                "it combines the two calls",
            )
