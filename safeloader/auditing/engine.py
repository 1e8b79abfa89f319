"""`audit()`: check its arguments, turn whatever happens into a report, and try a resume."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from safeloader.auditing.evaluation import as_written, evaluate, tapped
from safeloader.auditing.passes import Passes, PassFailed
from safeloader.auditing.reading import (
    Parallelism,
    PassConfig,
    Pipeline,
    can_tap,
)
from safeloader.auditing.report import AuditReport, ResumeReport
from safeloader.auditing.samples import Epoch
from safeloader.checkpoint.progress import RankProgress
from safeloader.checkpoint.state import read_state
from safeloader.engine.declared import declared_by
from safeloader.errors import ConfigError
from safeloader.graph.analysis import endless_steps
from safeloader.linting import lint
from safeloader.linting.strictness import checked_rules
from safeloader.options import BALANCE, Options, Resume, UnevenRanks
from safeloader.services import arguments
from safeloader.services.topology import size_of
from safeloader.upstream.api import DataLoader2, DataPipe, ReadingServiceInterface

MOST_WITHOUT_LIMIT = 2_000_000


def audit(
    datapipe: DataPipe,
    reading_service: ReadingServiceInterface | None = None,
    *,
    world_size: int = 1,
    epochs: int = 2,
    key: Callable[[Any], Any] | None = None,
    limit: int | None = None,
    timeout: float = 60,
    seed: int = 0,
    uneven_ranks: UnevenRanks = BALANCE,
    share: Iterable[object] = (),
    progress: bool | None = None,
    process_group: Any = None,
    max_skipped: int = 0,
    retries: int = 0,
    optimize: bool = True,
    resume: Resume | None = "auto",
    rules: Mapping[str, str] | None = None,
    num_streams: int | None = None,
) -> AuditReport:
    """Run a pipeline with real workers and ranks, and compare what arrives with a plain serial pass.

    Nothing is linted, and the pipe and the service are left untouched. A crash or a hang is reported.

    Args:
        datapipe: The pipeline.
        reading_service: The service that will run it.
        world_size: The ranks to start on this machine.
        epochs: How many to compare.
        key: Gives what identifies one sample. By default that is its whole content.
        limit: Stop each epoch after this many samples. An endless or huge pipeline needs it.
        timeout: Seconds without an item after which the pipeline counts as hung.
        seed: For the loader and the global generators.
        uneven_ranks: As the loader will be given it.
        share: As the loader will be given it.
        progress: Whether to show a bar. By default, in a terminal or a notebook.
        process_group: The data-parallel ranks, in place of `world_size`. As many are started.
        max_skipped: As the loader will be given it. The report lists what is skipped.
        retries: As the loader will be given it.
        optimize: As the loader will be given it.
        resume: As the loader will be given it, for a trial of a resume. None leaves that trial out.
        rules: As the loader will be given it. Only the rules that are checked at run time matter here.
        num_streams: As the loader will be given it.
    """
    check_pipe(datapipe)
    arguments.check_service(reading_service)
    arguments.check_unused(reading_service)
    arguments.check_count("world_size", world_size, least=1)
    world_size = size_of(process_group, None if world_size == 1 else world_size) or 1
    arguments.check_count("epochs", epochs, least=1)
    arguments.check_seconds("timeout", timeout)
    check_key(key)
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    elif not isinstance(progress, bool):
        raise ConfigError(f"progress must be True, False or None, not {progress!r}.")
    options = Options(
        uneven_ranks=uneven_ranks,
        optimize=optimize,
        resume="auto" if resume is None else resume,
        max_skipped=max_skipped,
        retries=retries,
        num_streams=num_streams,
    )
    shared = arguments.shared_from(share)
    pipeline = Pipeline(
        datapipe, reading_service, int(world_size), key, timeout, options, shared, checked_rules(rules)
    )
    arguments.check_options(options, pipeline.topology)
    arguments.check_against_graph(pipeline.flow.graph, options, pipeline.topology)
    run = PassConfig(
        Parallelism.FULL, arguments.check_seed(seed), limit_for(pipeline, limit), int(epochs), observed=True
    )
    passes = Passes(pipeline, progress=progress)
    try:
        stop = passes.run_checked(as_written(run))
        if limit is None:
            check_ended(passes, as_written(run))
        report = evaluate(passes, run)
    except PassFailed as failure:
        return AuditReport(failure=str(failure), failed_stage=failure.stage)
    if stop and report.outcome == "failed":
        return replace(report, hints=(*report.hints, "in training, the loader would stop with a LintError"))
    if stop:  # Random content can hide from the counts what the loader's own comparison sees.
        return replace(report, failure=str(stop))
    if resume is None or report.outcome == "failed":
        return report
    return replace(report, resume=_try_resume(passes, run, passes.run(as_written(run)).epochs[0]))


def check_pipe(datapipe: Any) -> None:
    if datapipe is None or isinstance(datapipe, DataLoader2):
        given = "None" if datapipe is None else "a loader"
        raise ConfigError(f"datapipe must be a DataPipe, not {given}. Pass what you would give the loader.")
    arguments.check_datapipe(datapipe)


def check_key(key: Any) -> None:
    try:
        if key is not None:
            inspect.signature(key).bind("sample")
    except ValueError:  # Some built-in functions have no signature to check.
        return
    except TypeError:
        raise ConfigError(
            f'key must be a function of one sample, not {key!r}. Write key=lambda sample: sample["id"].'
        ) from None


def limit_for(pipeline: Pipeline, limit: int | None) -> int:
    if limit is not None:
        arguments.check_count("limit", limit, least=1, example=10_000)
        return int(limit)
    flow = pipeline.flow
    if flow.output in endless_steps(flow):
        raise ConfigError("This pipeline is endless, so it needs a limit. Write limit=10000.")
    if (flow.output.length or 0) > MOST_WITHOUT_LIMIT:
        raise _too_long()
    return MOST_WITHOUT_LIMIT


def check_ended(passes: Passes, config: PassConfig) -> None:
    """Refuse a pipeline without a limit that has turned out to be huge."""
    if any(delivery.limited for delivery in passes.run(config).epochs[0]):
        raise _too_long()


def _too_long() -> ConfigError:
    return ConfigError(
        f"This pipeline yields more than {MOST_WITHOUT_LIMIT:,} samples, so it needs a limit. Write "
        "limit=10000 to check its start, or a limit above its length to check all of it."
    )


def _try_resume(passes: Passes, run: PassConfig, first: Epoch) -> ResumeReport | None:
    """Save a state in mid-epoch, resume from it in new processes, and compare what follows.

    Returns None if `first`, an epoch of the pipeline as written, is too short to have a middle.
    """
    items = min(len(delivery.sizes) for delivery in first)
    if items < 2:
        return None
    # A later epoch shows what stages keep from the one before.
    unedited = PassConfig(
        Parallelism.FULL, run.seed, run.limit, min(run.epochs, 2), lockstep=True, unedited=True
    )
    at = (unedited.epochs, items // 2)
    try:
        saved = passes.run(replace(unedited, save_at=items // 2)).epochs[-1]
        if any(delivery.state is None for delivery in saved):
            return None
        states = tuple(delivery.state for delivery in saved if delivery.state)
        resumed = passes.run(replace(unedited, epochs=1, states=states, rebuilt=True, save_at=1)).epochs[0]
    except PassFailed as failure:
        return ResumeReport(
            *at, exact=False, stage=failure.stage or _inexact_stage(passes, unedited), failure=str(failure)
        )
    slow = next(_reasons_to_replay(passes.pipeline, states), None)
    later = tuple(delivery.state for delivery in resumed if delivery.state)
    if not slow and (slow := next(_reasons_to_replay(passes.pipeline, later), None)):  # It failed to seek.
        slow += f" ({stages})" if (stages := _stages_with_a_state(passes.pipeline)) else ""
    for before, after in zip(saved, resumed, strict=True):
        rest = before.digests[sum(before.sizes[: items // 2]) :]
        if after.digests[: len(rest) if before.limited else None] != rest:
            return ResumeReport(*at, exact=False, stage=_inexact_stage(passes, unedited), slow_because=slow)
    return ResumeReport(*at, exact=True, slow_because=slow)


def _reasons_to_replay(pipeline: Pipeline, states: tuple[bytes, ...]) -> Iterator[str]:
    """Why a resume cannot seek: first what the saved states say, and then what the lint says."""
    for state in states:
        position = read_state(pickle.loads(state)[0]).position
        if position.carried:
            yield f"{position.carried} depends on the earlier epochs, which are read again too"
        for progress in map(RankProgress.from_text, position.progress):
            yield from (mark.slow_because for mark in progress.marks if mark and mark.slow_because)
    if pipeline.options.resume == "replay":
        yield 'resume="replay" asks for that'
    streams = pipeline.options.num_streams
    for finding in lint(
        pipeline.pipe, pipeline.service, world_size=pipeline.world_size, num_streams=streams
    ).findings:
        if finding.rule == "slow-resume":
            yield finding.message.partition(", so ")[0]


def _inexact_stage(passes: Passes, run: PassConfig) -> str | None:
    """The first stage that gives other items in a second run, or else those that save their own state."""
    with contextlib.suppress(PassFailed):
        for step in filter(can_tap, passes.pipeline.flow.steps):
            once, again = (passes.run(replace(tapped(run, [step]), rebuilt=each)) for each in (False, True))
            if any(map(_differ, once.epochs, again.epochs)):
                return step.label
    return _stages_with_a_state(passes.pipeline)


def _stages_with_a_state(pipeline: Pipeline) -> str | None:
    steps = (
        step for step in pipeline.flow.steps if any(declared_by(each) is not None for each in step.members)
    )
    return " or ".join(step.label for step in steps) or None


def _differ(one: Epoch, other: Epoch) -> bool:
    """Under a limit, workers read different amounts ahead, so only each one's first items count."""
    for first, second in zip(one, other, strict=True):
        for worker in {*first.workers, *second.workers}:
            mine, theirs = (
                [digest for digest, maker in zip(each.digests, each.workers, strict=True) if maker == worker]
                for each in (first, second)
            )
            count = min(len(mine), len(theirs)) if first.limited else None
            if mine[:count] != theirs[:count]:
                return True
    return False
