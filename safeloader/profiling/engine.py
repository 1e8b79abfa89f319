"""Run a loader whose stages are timed, and make the report."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from safeloader.errors import ConfigError
from safeloader.isolation.generators import generators_untouched
from safeloader.loader import SafeDataLoader2
from safeloader.plan.plan import Plan
from safeloader.profiling.advice import advise, find_bottleneck
from safeloader.profiling.clock import ITEMS
from safeloader.profiling.recording import Recorder, Recording, read_recordings
from safeloader.profiling.report import Profile, StageTime
from safeloader.profiling.totals import add_up
from safeloader.services import arguments, checks
from safeloader.services.topology import topology_of
from safeloader.upstream.api import DataPipe, ReadingServiceInterface, iter_pipes
from safeloader.upstream.internals import unsharded_pipe


def profile(
    datapipe: DataPipe,
    reading_service: ReadingServiceInterface | None = None,
    *,
    seconds: float = 5.0,
    share: Iterable[object] = (),
    max_skipped: int = 0,
    retries: int = 0,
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
    """
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ConfigError(f"seconds must be a positive number, not {seconds!r}.")
    if datapipe is None:
        raise ConfigError("profile needs a DataPipe, not None.")
    arguments.check_datapipe(datapipe)
    checks.check_service(reading_service)
    topology = topology_of(reading_service)
    options: dict[str, Any] = {"share": share, "max_skipped": max_skipped, "retries": retries}
    if topology.shards_ranks:  # Each rank stops by its own clock, so they must not wait for one another.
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
    stages = add_up(plan, recordings)
    bottleneck = find_bottleneck(stages, topology.workers)
    advice = advise(plan, stages, bottleneck, _cores())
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
