"""Name the stage that limits a pipeline, and what to try."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from safeloader.plan.flow import Step, has_role
from safeloader.plan.placement import Process
from safeloader.plan.plan import Plan
from safeloader.profiling.report import StageTime
from safeloader.stages import Role
from safeloader.upstream.api import IterDataPipe, iter_pipes

_NOTABLE_SHARE = 0.2
_CLEARLY_BUSIER = 1.5


def find_bottleneck(stages: Sequence[StageTime], workers: int) -> StageTime:
    """The slowest stage. But workers share their time, so a single process that is busier goes first."""
    loads: dict[str, float] = {}
    for stage in stages:
        copies = workers if stage.process == "worker" else 1
        loads[stage.process] = loads.get(stage.process, 0.0) + stage.seconds / copies
    slowest, busiest = max(stages, key=lambda stage: stage.seconds), max(loads, key=loads.__getitem__)
    if loads[busiest] <= _CLEARLY_BUSIER * loads[slowest.process]:
        return slowest
    return max((stage for stage in stages if stage.process == busiest), key=lambda stage: stage.seconds)


def advise(plan: Plan, stages: Sequence[StageTime], bottleneck: StageTime, cores: int) -> list[str]:
    """For the bottleneck first, and then for any other stage that takes a large share."""
    others = [each for each in stages if each.share >= _NOTABLE_SHARE and each is not bottleneck]
    advice: list[str] = []
    for stage in bottleneck, *sorted(others, key=lambda each: -each.share):
        step = None if stage.step is None else plan.flow.steps[stage.step]
        specific = [*_for_channel(stage), *_for_repeated_work(plan, stage, step), *_for_waiting(stage, step)]
        advice += specific
        if stage is bottleneck and not specific:
            advice.append(_for_computing(plan, stage, cores))
    return list(dict.fromkeys(advice))


def _for_channel(stage: StageTime) -> Iterator[str]:
    if stage.step is None and stage.name in ("serialising", "channel", "deserialising"):
        yield (
            "Sending items between processes is a large part of the time. Send fewer and larger ones: batch "
            "and collate them in the workers, as tensors or arrays. If the other stages are light, try no "
            "workers at all."
        )


def _for_repeated_work(plan: Plan, stage: StageTime, step: Step | None) -> Iterator[str]:
    if step is None or step not in plan.flow.nearest_after(has_role(Role.SHARD)):
        return
    sharding = plan.sharding
    if repeated := sharding.replicated[step] & ~sharding.divided[step]:
        fix = f"Put sharding_filter() before {stage.name}"
        if not step.inputs or not isinstance(step.pipe, IterDataPipe):
            fix = "Shard something cheap first, such as file names or indices, and load in a map after that"
        yield (
            f"{stage.name} comes before the sharder, so each of {sharding.describe(repeated)} repeats it for "
            f"every sample. {fix}."
        )


def _for_waiting(stage: StageTime, step: Step | None) -> Iterator[str]:
    if stage.waiting <= stage.cpu:
        return
    waits = f"{stage.name} waits for {stage.waiting / stage.seconds:.0%} of its time, as for I/O"
    if step and step.is_a(iter_pipes.ThreadPoolMapper):
        yield f"{waits}. Give it more threads: raise its max_workers, and keep scheduled_tasks above that."
    elif step and step.is_a(iter_pipes.Mapper):
        yield f"{waits}. Use threadpool_map in place of map, so that several calls wait at once."
    else:
        yield (
            f"{waits}. Move the call that waits into a threadpool_map, so that several wait at once, or use "
            "more workers, which need no core while they wait."
        )


def _for_computing(plan: Plan, stage: StageTime, cores: int) -> str:
    workers = plan.topology.workers
    if workers and stage.process != "worker":
        where, before = Process.MAIN.value, "before the first stage that has to stay in that process"
        if stage.process == "dispatcher":
            where, before = Process.DISPATCHER.value, "after sharding_round_robin_dispatch"
        return f"{stage.name} runs in the {where} alone, so more workers cannot help. Move it {before}."
    if max(workers, 1) >= cores:
        return (
            f"{stage.name} computes, and all {cores} cores are in use, so more workers will not help. Make "
            "it cheaper, do its work once ahead of training, or use a machine with more cores."
        )
    steps = plan.flow.steps
    sharded = stage.step is None or steps[stage.step] in plan.flow.nearest_before(has_role(Role.SHARD))
    return (
        f"{stage.name} computes, and this machine has {cores} cores. Use more workers, as in "
        f"MultiProcessingReadingService({min(max(2 * workers, 4), cores)})"
        f"{'' if sharded or workers > 1 else ', with sharding_filter() before this stage'}."
    )
