"""A check for the test suites of datasets and transforms. It needs no test framework."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data.graph import traverse_dps

from safeloader.auditing import engine
from safeloader.auditing.evaluation import compare, tapped
from safeloader.auditing.passes import Passes, PassFailed, RankProcesses, without_internals
from safeloader.auditing.reading import (
    Parallelism,
    PassConfig,
    Pipeline,
    can_tap,
)
from safeloader.auditing.report import AuditReport
from safeloader.graph.flow import Step
from safeloader.isolation.copying import isolate
from safeloader.isolation.pickling import SourcesFirst, dumps, explain_unpicklable
from safeloader.linting import lint
from safeloader.options import Options
from safeloader.services.arguments import check_options, check_seconds, shared_from
from safeloader.upstream.api import DataPipe, MultiProcessingReadingService

__all__ = ["assert_loadable"]

_WORKER_COUNTS = (0, 1, 2)


def assert_loadable(
    datapipe: DataPipe,
    *,
    key: Callable[[Any], Any] | None = None,
    limit: int | None = None,
    timeout: float = 100,
    rules: Mapping[str, str] | None = None,
    share: Iterable[object] = (),
    num_streams: int | None = None,
) -> None:
    """Raise an AssertionError, which names the check and the stage, unless any loader can run the pipe.

    The pipe must survive being traversed, deep-copied and pickled, and lint without an error for 2 workers.
    With 0, 1 and 2 workers, in SafeDataLoader2 and in torch's DataLoader, it must give the samples of a
    serial pass, and give them again in a second epoch. A pipe with no samples fails.

    Args:
        datapipe: The pipeline, sharder included. It is left untouched.
        key: Gives what identifies one sample. Without it, samples with random content are only counted.
        limit: Stop each epoch after this many samples. An endless or huge pipeline needs it.
        timeout: Seconds for all the checks together.
        rules: A severity, or "off", for lint rules by name.
        share: Objects that need not be copied.
        num_streams: As SafeDataLoader2 will be given it. The lint then checks that many, and not 2 workers.
    """
    __tracebackhide__ = True
    engine.check_pipe(datapipe)
    engine.check_key(key)
    check_seconds("timeout", timeout)
    pipeline = Pipeline(datapipe, None, 1, key, timeout, Options(num_streams=num_streams), shared_from(share))
    check_options(pipeline.options, pipeline.topology)
    run = PassConfig(Parallelism.FULL, 0, engine.limit_for(pipeline, limit), epochs=2)
    passes = Passes(pipeline, deadline=time.monotonic() + timeout)

    _check_handling(pipeline, passes.deadline)
    report = lint(
        datapipe, MultiProcessingReadingService(2, "fork"), world_size=1, rules=rules, num_streams=num_streams
    )
    if errors := [finding for finding in report.findings if finding.severity == "error"]:
        raise _failure("lint", errors[0].stage, "\n\n".join(map(str, errors)))
    for name, variant in _variants(pipeline):
        passes = passes.for_pipeline(variant)
        outcome = _outcome(passes, run, must_end=limit is None)
        if not outcome.ok:
            later = bool(outcome.epochs) and not outcome.epochs[0].faults and outcome.outcome == "failed"
            check = f"{'second epoch' if later else 'same samples'} in {name}"
            stage = outcome.failed_stage or outcome.stage or pipeline.flow.output.label
            raise _failure(check, stage, str(outcome))
        if not outcome.epochs[0].samples:
            raise _failure("any samples", _first_empty_step(passes, run).label, str(outcome))


def _failure(check: str, stage: str, detail: str) -> AssertionError:
    return AssertionError(f'The check "{check}" failed at {stage}:\n{detail}')


def _check_handling(pipeline: Pipeline, deadline: float) -> None:
    """In another process, since each of these runs code of the user's, which may hang or change the pipe."""
    checks: dict[str, Callable[[Any], object]] = {
        "traverse": traverse_dps,
        "deep copy": lambda pipe: isolate(pipe, pipeline.share),
        "pickle": _through_pickle,
    }

    def attempts(rank: int, cleanup: contextlib.ExitStack) -> Iterator[tuple[str, str]]:
        for name, check in checks.items():
            yield name, pipeline.flow.output.label
            try:
                check(pipeline.pipe)
            except Exception:
                for step in pipeline.flow.steps:  # The first to fail is the one at fault.
                    yield name, step.label
                    check(step.members[-1].pipe)
                raise

    begun = [("traverse", pipeline.flow.output.label)]
    with tempfile.TemporaryDirectory(prefix="safeloader-audit-") as folder:
        processes = RankProcesses(attempts, 1, Path(folder), grouped=False)
        try:
            processes.run(lambda rank, attempt: begun.append(attempt), pipeline.timeout, deadline)
        except PassFailed as failure:
            raise _failure(*begun[-1], without_internals(str(failure))) from None


def _through_pickle(pipe: DataPipe) -> None:
    try:
        pickled = dumps(SourcesFirst(pipe))
    except Exception as error:
        raise pickle.PicklingError(f"Cannot pickle {explain_unpicklable(pipe) or 'it'}: {error}") from None
    pickle.loads(pickled)


def _variants(pipeline: Pipeline) -> Iterator[tuple[str, Pipeline]]:
    for count in _WORKER_COUNTS:
        service = MultiProcessingReadingService(count, "fork") if count else None
        yield f"SafeDataLoader2 with num_workers={count}", replace(pipeline, service=service)
    for count in _WORKER_COUNTS:
        yield (
            f"torch's DataLoader with num_workers={count}",
            replace(pipeline, classic_workers=count, options=Options()),
        )


def _outcome(passes: Passes, run: PassConfig, *, must_end: bool) -> AuditReport:
    try:
        if must_end:
            engine.check_ended(passes, run)
        return compare(passes, run)
    except PassFailed as failure:
        return AuditReport(failure=str(failure), failed_stage=failure.stage)


def _first_empty_step(passes: Passes, run: PassConfig) -> Step:
    flow = passes.pipeline.flow
    empty = (step for step in filter(can_tap, flow.steps) if not len(passes.digests(tapped(run, [step]))))
    with contextlib.suppress(PassFailed):
        return next(empty, flow.output)
    return flow.output
