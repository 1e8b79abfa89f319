"""Save a state in mid-epoch, resume from it in new processes, and compare what follows."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import replace

from safeloader.auditing.report import ResumeReport
from safeloader.auditing.running.passes import Passes
from safeloader.auditing.running.records import Epoch, Parallelism, PassConfig, PassFailed, Pipeline
from safeloader.execution.state.declared import declared_by
from safeloader.linting import lint
from safeloader.plan.callables import entry_functions
from safeloader.resume.progress import RankProgress
from safeloader.resume.state import read_state


def try_resume(passes: Passes, run: PassConfig, first: Epoch) -> ResumeReport | None:
    """None if an epoch is too short to have a middle. `first` is an epoch of the pipeline as written."""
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
    if not slow and (slow := next(_reasons_to_replay(passes.pipeline, later), None)):  # The seek went wrong.
        slow += f" ({stages})" if (stages := _stages_with_a_state(passes.pipeline)) else ""
    for before, after in zip(saved, resumed, strict=True):
        rest = before.digests[sum(before.sizes[: items // 2]) :]
        if after.digests[: len(rest) if before.limited else None] != rest:
            return ResumeReport(*at, exact=False, stage=_inexact_stage(passes, unedited), slow_because=slow)
    return ResumeReport(*at, exact=True, slow_because=slow)


def _reasons_to_replay(pipeline: Pipeline, states: tuple[bytes, ...]) -> Iterator[str]:
    """Those that the run met, and then those that only the graph shows."""
    for state in states:
        position = read_state(pickle.loads(state)[0]).position
        if position.carried:
            yield f"{position.carried} depends on the earlier epochs, which are read again too"
        for progress in map(RankProgress.from_text, position.progress):
            yield from (mark.slow_because for mark in progress.marks if mark and mark.slow_because)
    if pipeline.options.resume == "replay":
        yield 'resume="replay" asks for that'
    for finding in lint(pipeline.pipe, pipeline.service, world_size=pipeline.world_size).findings:
        if finding.rule == "slow-resume":
            yield finding.message.partition(", so ")[0]


def _inexact_stage(passes: Passes, run: PassConfig) -> str | None:
    """The first stage that gives other items in a second run, or else those that save their own state."""
    flow = passes.pipeline.flow
    for step in flow.steps:
        if entry_functions(step.pipe) or step.spec.mixes_at_random or not step.inputs:
            tapped = run if step is flow.output else replace(run, taps=frozenset({step.index}))
            with contextlib.suppress(PassFailed):
                once, again = (passes.run(replace(tapped, rebuilt=each)).epochs for each in (False, True))
                if any(map(_differ, once, again)):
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
