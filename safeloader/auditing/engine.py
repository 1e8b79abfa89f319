"""`audit()`: check its arguments, and turn whatever happens into a report."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from safeloader.auditing.evaluation import as_written, evaluate
from safeloader.auditing.report import AuditReport
from safeloader.auditing.resuming import try_resume
from safeloader.auditing.running.passes import Passes
from safeloader.auditing.running.records import Parallelism, PassConfig, PassFailed, Pipeline
from safeloader.errors import ConfigError
from safeloader.options import BALANCE, Options, Resume, UnevenRanks
from safeloader.plan.analysis.order import endless_steps
from safeloader.services import arguments, checks
from safeloader.services.groups import size_of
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
    """
    check_pipe(datapipe)
    checks.check_service(reading_service)
    checks.check_unused(reading_service)
    checks.check_count("world_size", world_size, least=1)
    world_size = size_of(process_group, None if world_size == 1 else world_size) or 1
    checks.check_count("epochs", epochs, least=1)
    checks.check_seconds("timeout", timeout)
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
    )
    shared = arguments.shared_from(share)
    pipeline = Pipeline(datapipe, reading_service, int(world_size), key, timeout, options, shared)
    arguments.check_options(options, pipeline.topology)
    arguments.check_against_graph(pipeline.flow.graph, options, pipeline.topology)
    run = PassConfig(
        Parallelism.FULL, arguments.check_seed(seed), limit_for(pipeline, limit), int(epochs), observed=True
    )
    passes = Passes(pipeline, progress=progress)
    try:
        if limit is None:
            check_ended(passes, as_written(run))
        report = evaluate(passes, run)
    except PassFailed as failure:
        return AuditReport(failure=str(failure), failed_stage=failure.stage)
    if resume is None or report.outcome == "failed":
        return report
    return replace(report, resume=try_resume(passes, run, passes.run(as_written(run)).epochs[0]))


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
        checks.check_count("limit", limit, least=1, example=10_000)
        return int(limit)
    flow = pipeline.flow
    if flow.output in endless_steps(flow):
        raise ConfigError("This pipeline is endless, so it needs a limit. Write limit=10000.")
    if (flow.output.length or 0) > MOST_WITHOUT_LIMIT:
        raise _too_long()
    return MOST_WITHOUT_LIMIT


def check_ended(passes: Passes, config: PassConfig) -> None:
    """For a pipeline that was given no limit, and whose length only reading it can tell."""
    if any(delivery.limited for delivery in passes.run(config).epochs[0]):
        raise _too_long()


def _too_long() -> ConfigError:
    return ConfigError(
        f"This pipeline yields more than {MOST_WITHOUT_LIMIT:,} samples, so it needs a limit. Write "
        "limit=10000 to check its start, or a limit above its length to check all of it."
    )
