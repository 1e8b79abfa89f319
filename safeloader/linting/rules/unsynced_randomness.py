"""The replicas reach a sharder with their samples in different orders.

A sharder keeps every n-th item, which covers the data only if all replicas see one order. Otherwise some
samples arrive twice and as many never. The order differs with:

- a shuffle before a subclass of `ShardingFilter` or a custom sharder, since only the exact class gets a
  shared seed;
- under upstream's or torch's loader, a shuffle that is read twice in an epoch (`cycle`, or concatenated
  twice), since their shared seed lasts one pass. `SafeDataLoader2` shares a new seed for each pass;
- under those loaders, one of torch's random samplers. `SafeDataLoader2` shares the generator that they use;
- a `SampleMultiplexer` that is read again once a `header`, `zip` or `mux` after the sharder has stopped
  the replicas at different draws. `SafeDataLoader2` mends this between epochs, but not within one;
- `random_split(seed=None)`;
- a `set` of strings as the source, under `spawn` or across ranks.

Example:

    pipe = numbers.random_split({"train": 3, "valid": 1}, seed=None, target="train").sharding_filter()

Fix:

    pipe = numbers.random_split({"train": 3, "valid": 1}, seed=0, target="train").sharding_filter()

It is a warning where a custom stage might restore the order or shard by content. The linter cannot see a
generator that has no seed, as in a `SampleMultiplexer` without `seed=`. `streams-disagree` catches that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from safeloader.graph.analysis import (
    is_ordered_by_salted_hash,
    may_unpack,
    reads_again,
    reordering_steps,
    sharded_mixtures,
    sharders_after,
)
from safeloader.graph.flow import Flow, Step, has_role
from safeloader.graph.placement import Process
from safeloader.graph.plan import Axis, Loader, Plan
from safeloader.graph.spec import Role
from safeloader.graph.table import has_method
from safeloader.linting.findings import Problem
from safeloader.upstream.stages import seed_of

SEVERITY = "error"


@dataclass(frozen=True)
class _Mismatch:
    axes: Axis
    cause: str
    hint: str
    unless: str | None = None


_BOTH = Axis.WORKERS | Axis.RANKS


def check(plan: Plan) -> Iterator[Problem]:
    flow, sharding = plan.flow, plan.sharding
    sharders = sharders_after(plan)
    if not any(sharders.values()):
        return
    custom_later = flow.nearest_after(
        lambda step: step.opaque, through=lambda step: step.role is not Role.SHARD
    )
    shuffles, mixtures = dict(_shuffles_out_of_step(plan)), dict(_mixtures_cut_short(plan))
    for step in flow.steps:
        before = [axis for axis in sharders if step in sharders[axis] and axis in sharding.replicated[step]]
        causes = (shuffles.get(step), _own_mismatch(step, plan), mixtures.get(step)) if before else ()
        mismatch = next((each for each in causes if each and any(axis in each.axes for axis in before)), None)
        if mismatch is None:
            continue
        hit = [axis for axis in before if axis in mismatch.axes]
        custom = custom_later.get(step)
        yield Problem(
            step,
            f"{mismatch.cause}, so the {sharding.describe(hit[0] | hit[-1])} reach "
            f"{sharders[hit[0]][step].label} in different orders: some samples arrive twice and others never",
            mismatch.hint,
            mismatch.unless or (custom and f"{custom.label} makes the order irrelevant") or None,
        )


def _shuffles_out_of_step(plan: Plan) -> Iterator[tuple[Step, _Mismatch]]:
    flow = plan.flow
    exact = flow.nearest_after(lambda step: step.spec.has_shard_groups and type(step.pipe) is step.spec.cls)
    cut_short = flow.nearest_after(has_role(Role.LIMIT, Role.ZIP, Role.INTERLEAVE))
    grown = flow.nearest_after(lambda step: step.role is Role.CONCAT or may_unpack(step))
    reordering, repeated = reordering_steps(flow), _read_again(flow)
    for step in flow.steps:
        custom = step.opaque and has_method(step.pipe, "set_seed")
        # All that the dispatching process runs has the same seeds on every rank.
        if not (step in reordering or custom) or step.process is Process.DISPATCHER:
            continue
        if step not in exact and plan.loader is not Loader.CLASSIC:
            cause = f"{step.label} gets a shared seed only before a plain sharding_filter"
            hint = f"use .sharding_filter() itself, or move {step.label} after the sharder"
            yield step, _Mismatch(_BOTH, cause, hint, f"{step.label} keeps the order" if custom else None)
        elif step in repeated and not custom and plan.loader is not Loader.SAFE:
            again = repeated[step]
            unless = None if plan.topology.workers else "their global generators are in step"
            if limit := _early_stop(step, cut_short, grown.get(step)):
                unless = f"{limit.label} stops within the first pass"
            cause = f"{again.label} reads {step.label} again, and the shared seed lasts only one pass"
            hint = f"use SafeDataLoader2, or move {step.label} and the sharder after {again.label}"
            yield step, _Mismatch(_BOTH, cause, hint, unless)


def _mixtures_cut_short(plan: Plan) -> Iterator[tuple[Step, _Mismatch]]:
    stops = plan.flow.nearest_after(lambda step: step.role is Role.LIMIT or step.spec.ends_with_shortest)
    mixtures = sharded_mixtures(plan)
    if mixtures and plan.loader is Loader.SAFE:
        again = _read_again(plan.flow)
        mixtures = {step: found for step, found in mixtures.items() if step in again}
    for step, sharders in mixtures.items():
        if stop := next((stops[each] for each in sharders.values() if each in stops), None):
            cause = f"{stop.label} leaves each copy of {step.label} at another draw for the next pass"
            hint = "shard each source before the SampleMultiplexer, and not after it"
            yield step, _Mismatch(_BOTH, cause, hint, f"{stop.label} reads it to its end")


def _early_stop(step: Step, cut_short: dict[Step, Step], grown: Step | None) -> Step | None:
    """A later step that may stop within the first pass. After `grown`, it counts other items too."""
    limit = cut_short.get(step)
    while limit and step.length and limit.length and limit.length > step.length:
        if grown and grown.index < limit.index:
            break
        limit = cut_short.get(limit)
    return limit


def _read_again(flow: Flow) -> dict[Step, Step]:
    """The steps that make more than one pass in an epoch, and the step that makes them."""
    repeated: dict[Step, Step] = {}
    joins = flow.nearest_after(lambda step: len(step.feeds) > 1)
    for step in reversed(flow.steps):
        if len(step.consumers) > 1 and step.role not in (Role.FORK, Role.DEMUX) and step in joins:
            repeated[step] = joins[step]
        for reader in step.consumers:
            if reads_again(reader):
                repeated[step] = reader
            elif reader in repeated and reader.role not in (Role.CACHE, Role.INDEX):
                repeated[step] = repeated[reader]
    return repeated


def _samples_from_global_generator(step: Step) -> bool:
    sampler = step.setting("sampler" if step.name == "Sampler" else "iterable")
    is_random = type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    return is_random and sampler.generator is None


def _own_mismatch(step: Step, plan: Plan) -> _Mismatch | None:
    if step.role is Role.SPLIT and seed_of(step.pipe) is None and len(step.setting("keys")) > 1:
        return _Mismatch(_BOTH, "random_split has seed=None", "give it a seed: random_split(..., seed=0)")
    if plan.loader is not Loader.SAFE and _samples_from_global_generator(step):
        cause = f"the sampler in {step.label} draws from torch's global generator"
        unless = None if plan.topology.workers else "their global generators are in step"
        return _Mismatch(_BOTH, cause, "use SafeDataLoader2, or .shuffle() in place of the sampler", unless)
    if step.spec.lists_files and step.setting("non_deterministic"):
        cause = f"{step.label} has non_deterministic=True"
        return _Mismatch(Axis.RANKS, cause, "leave that argument out", "all ranks list files in one order")
    if is_ordered_by_salted_hash(vars(step.members[0].pipe).get("iterable")):
        axes = _BOTH if plan.topology.start_method == "spawn" else Axis.RANKS
        cause = f"{step.label} reads a set of strings, which every interpreter orders in its own way"
        return _Mismatch(axes, cause, "pass sorted(...) in place of the set")
    return None
