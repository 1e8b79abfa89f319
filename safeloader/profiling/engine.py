"""`profile()`: run a loader whose stages are timed, add up the times, and say what to try."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from time import perf_counter
from typing import Any

from safeloader.errors import ConfigError
from safeloader.graph.callables import location_of
from safeloader.graph.flow import Step, has_role
from safeloader.graph.model import Stage
from safeloader.graph.placement import Process
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.loader import SafeDataLoader2
from safeloader.profiling.recording import (
    CHANNEL_ROWS,
    CPU,
    IN_OTHER_THREAD,
    ITEMS,
    POOL_CPU,
    POOL_SECONDS,
    WAITING,
    Recorder,
    Recording,
    StageRow,
    channel_row,
    label_of,
    read_recordings,
)
from safeloader.profiling.report import Profile, StageTime
from safeloader.rng import generators_untouched
from safeloader.services import arguments
from safeloader.services.topology import as_streams, leaves, topology_of
from safeloader.upstream.api import (
    DataPipe,
    DistributedReadingService,
    IterDataPipe,
    ReadingServiceInterface,
    SequentialReadingService,
    iter_pipes,
)
from safeloader.upstream.internals import unsharded_pipe

_PROCESSES = {"dispatcher": Process.DISPATCHER, "worker": Process.WORKER, "main": Process.MAIN}
_NOTABLE_SHARE = 0.2
_CLEARLY_BUSIER = 1.5


def profile(
    datapipe: DataPipe,
    reading_service: ReadingServiceInterface | None = None,
    *,
    seconds: float = 5.0,
    share: Iterable[object] = (),
    max_skipped: int = 0,
    retries: int = 0,
    num_streams: int | None = None,
) -> Profile:
    """Run a copy of the pipeline as `SafeDataLoader2` would, and time each stage.

    Example:
        report = profile(pipe, MultiProcessingReadingService(2))
        print(report)
        report.bottleneck.name  # "map(decode)"

    Args:
        datapipe: The pipeline.
        reading_service: The service that training uses. With a distributed one, call this on every rank.
        seconds: How long to read, once the workers have started. The end of the epoch also ends the run.
        share: Objects that the copy refers to and does not duplicate.
        max_skipped: Bad samples that may be left out, as in the loader.
        retries: Further attempts after an I/O error, as in the loader.
        num_streams: As in the loader. Each rank runs all the streams, and their times are summed.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ConfigError(f"seconds must be a positive number, not {seconds!r}.")
    if datapipe is None:
        raise ConfigError("profile needs a DataPipe, not None.")
    arguments.check_datapipe(datapipe)
    arguments.check_service(reading_service)
    options: dict[str, Any] = {"share": share, "max_skipped": max_skipped, "retries": retries}
    # Each rank stops by its own clock, so they must not wait for one another.
    if num_streams is not None:  # Streams always keep the ranks in step, so each rank runs all of them alone.
        parts = [each for each in leaves(reading_service) if not isinstance(each, DistributedReadingService)]
        if topology_of(reading_service).shards_ranks:
            reading_service = SequentialReadingService(*parts) if parts else None
        options["num_streams"] = num_streams
    topology = topology_of(reading_service)
    if topology.shards_ranks:
        options["uneven_ranks"] = "keep"
    with tempfile.TemporaryDirectory(prefix="safeloader-profile-") as folder, generators_untouched():
        recorder = Recorder(folder, float(seconds), os.getpid())
        loader: Any = SafeDataLoader2(datapipe, None, reading_service, strictness="off", **options)
        with loader:
            loader._options = dataclasses.replace(loader._options, probe=recorder)
            plan, iterator = Plan(unsharded_pipe(loader), topology), iter(loader)
            started = perf_counter()
            items = recorder.read(iterator)
            elapsed = perf_counter() - started
        recordings = read_recordings(folder)
    if not any(recording.table[each.row + ITEMS] for recording in recordings for each in recording.stages):
        raise ConfigError(
            "No stage gave an item, so there is nothing to profile. The source is empty, or it needs more "
            f"than seconds={seconds}, or a service of yours runs the stages by itself."
            if items == 0
            else "The stages could not be timed: a service of yours, or torch's profiler, runs them."
        )
    stages = _add_up(plan, recordings)
    bottleneck = _find_bottleneck(stages, topology.workers)
    advice = _advise(plan, stages, bottleneck, _cores(), num_streams)
    notes = _notes(plan, stages, recordings, items)
    return Profile(stages, bottleneck, tuple(advice), tuple(notes), items, elapsed, plan)


def _notes(
    plan: Plan, stages: Sequence[StageTime], recordings: Sequence[Recording], items: int
) -> Iterator[str]:
    if not items:
        yield (
            "No item reached the end of the pipeline, so later stages have not been measured. A shuffle "
            "buffer may still have been filling: profile for more seconds."
        )
    overhead = sum(
        2 * recording.overhead * recording.table[each.row + ITEMS]
        for recording in recordings
        for each in recording.stages
    )
    if overhead > sum(stage.seconds for stage in stages):
        yield (
            "The stages are so light that timing them took longer than running them. That cost has been "
            "taken off, but the shares are rough, and a loader delivers more items than this run did."
        )
    if any(step.is_a(iter_pipes.Prefetcher) for step in plan.flow.steps):
        yield (
            "prefetch ran without its thread, so that each stage was timed alone. In a loader, the stages "
            "before it overlap with those after it."
        )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class _Sum:
    name: str
    process: str
    location: str | None = None
    step: int | None = None
    cpu: float = 0.0
    waiting: float = 0.0
    items_in: float = 0
    items: float = 0


def _add_up(plan: Plan, recordings: Sequence[Recording]) -> tuple[StageTime, ...]:
    """In the order in which items flow: each process's steps, what hooks added there, and its channel."""
    names = {process: name for name, process in _PROCESSES.items()}
    sums: dict[object, _Sum] = {
        step: _Sum(step.label, names[step.process], location_of(step.pipe), step.index)
        for step in plan.flow.steps
    }
    for recording in recordings:
        _add_stages(sums, plan, recording)
        if plan.topology.workers:
            _add_channel(sums, recording)
    for step in plan.flow.with_role(Role.BRANCH):
        _credit_parent(sums[step], sums[step.inputs[0]])

    def place(each: _Sum) -> tuple[int, int]:
        stands = 0 if each.name == "deserialising" else 2 if each.name in CHANNEL_ROWS else 1
        return list(_PROCESSES).index(each.process), 1 if each.step is not None else stands

    whole = sum(max(each.cpu, 0) + each.waiting for each in sums.values()) or 1.0
    return tuple(
        StageTime(
            name=each.name,
            process=each.process,
            location=each.location,
            items_in=round(each.items_in),
            items=round(each.items),
            cpu=max(each.cpu, 0.0),
            waiting=each.waiting,
            share=(max(each.cpu, 0) + each.waiting) / whole,
            step=each.step,
        )
        for each in sorted(sums.values(), key=place)
    )


def _add_stages(sums: dict[object, _Sum], plan: Plan, recording: Recording) -> None:
    table, repeats = recording.table, defaultdict[str, int](int)
    planned = _match(plan, recording)
    for stage in recording.stages:
        if stage.is_loaders:
            continue
        step: Step | None = plan.flow.step_of[planned[stage.row]] if stage.row in planned else None
        if step is None:  # A hook or a service added it.
            repeats[stage.label] += 1
            key = recording.process, stage.label, repeats[stage.label]
            total = sums.setdefault(key, _Sum(stage.label, recording.process, stage.location))
        else:
            total = sums[step]
        cpu, waiting = _own_time(stage, table)
        total.cpu += cpu
        total.waiting += waiting
        if step is None or planned[stage.row] is step.members[0]:
            total.items_in += sum(table[each + ITEMS] for each in set(stage.inputs))
        if step is None or planned[stage.row] is step.members[-1]:
            total.items += table[stage.row + ITEMS]


def _own_time(stage: StageRow, table: Sequence[float]) -> tuple[float, float]:
    cpu, waiting = table[stage.row + CPU], table[stage.row + WAITING]
    if any(table[each + IN_OTHER_THREAD] for each in stage.inputs):
        waiting = 0.0  # It waited for a thread that read its input, whose time has been charged there.
    if in_pool := table[stage.row + POOL_SECONDS]:
        # Its threads also work while later stages do, so the wait for their results can be shorter.
        seconds = max(cpu + waiting, in_pool)
        cpu += table[stage.row + POOL_CPU]
        waiting = max(seconds - cpu, 0.0)
    return cpu, waiting


def _add_channel(sums: dict[object, _Sum], recording: Recording) -> None:
    """Only its CPU time counts: a process that waits on the channel waits for another one's stages."""
    table, process = recording.table, recording.process
    received = [each.row for each in recording.stages if each.is_loaders and not each.inputs]
    # If the main process runs no stage, it has received just what the loader delivered.
    items_in = sum(table[row + ITEMS] for row in received or [channel_row("channel")])
    skipped = {"main": "serialising"}.get(process) or (None if received else "deserialising")
    items_out = table[channel_row("serialising") + ITEMS]
    counts = {"serialising": items_out, "channel": items_out or items_in, "deserialising": items_in}
    for name, count in counts.items():
        if name == skipped:
            continue
        total = sums.setdefault((process, name), _Sum(name, process))
        total.cpu += sum(table[row + CPU] for row in [channel_row(name), *(received * (name == "channel"))])
        total.items_in += count
        total.items += count


def _credit_parent(branch: _Sum, parent: _Sum) -> None:
    """The work of a fork or a demux is done inside the `next()` of whichever child is read."""
    parent.cpu += branch.cpu
    parent.waiting += branch.waiting
    parent.items += branch.items
    branch.cpu = branch.waiting = 0.0
    branch.items_in = branch.items


def _match(plan: Plan, recording: Recording) -> dict[int, Stage]:
    """The plan's stage for each row. A process runs a copy of its part, which hooks may have changed."""
    process = _PROCESSES[recording.process]
    planned = [stage for stage in plan.graph.stages if plan.processes[stage] is process]
    ran = [stage for stage in recording.stages if not stage.is_loaders]
    ours, theirs = list(map(label_of, planned)), [stage.label for stage in ran]
    blocks: Iterable[tuple[int, int, int]] = [(0, 0, len(ours))]
    if ours != theirs:
        blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return {ran[at + each].row: planned[start + each] for start, at, size in blocks for each in range(size)}


def _find_bottleneck(stages: Sequence[StageTime], workers: int) -> StageTime:
    """The slowest stage, unless the dispatcher or the main process is clearly busier than each worker."""
    loads: dict[str, float] = {}
    for stage in stages:
        copies = workers if stage.process == "worker" else 1
        loads[stage.process] = loads.get(stage.process, 0.0) + stage.seconds / copies
    slowest, busiest = max(stages, key=lambda stage: stage.seconds), max(loads, key=loads.__getitem__)
    if loads[busiest] <= _CLEARLY_BUSIER * loads[slowest.process]:
        return slowest
    return max((stage for stage in stages if stage.process == busiest), key=lambda stage: stage.seconds)


def _advise(
    plan: Plan, stages: Sequence[StageTime], bottleneck: StageTime, cores: int, num_streams: int | None
) -> list[str]:
    """For the bottleneck first, and then for any other stage that takes a large share."""
    others = [each for each in stages if each.share >= _NOTABLE_SHARE and each is not bottleneck]
    divided = Plan(plan.datapipe, as_streams(plan.topology, num_streams))
    advice: list[str] = []
    for stage in bottleneck, *sorted(others, key=lambda each: -each.share):
        step = None if stage.step is None else plan.flow.steps[stage.step]
        specific = [*_for_channel(stage), *_for_repeated_work(divided, stage), *_for_waiting(stage, step)]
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


def _for_repeated_work(plan: Plan, stage: StageTime) -> Iterator[str]:
    step = None if stage.step is None else plan.flow.steps[stage.step]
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
