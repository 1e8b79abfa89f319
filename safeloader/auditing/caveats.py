"""What a report says beside its counts: what could not be checked, and where to look for a fault."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from safeloader.auditing.reference import Reference
from safeloader.auditing.regrouping import Verdict
from safeloader.auditing.running.digests import digest_of
from safeloader.auditing.running.records import PassConfig, Pipeline
from safeloader.errors import ConfigError


def check_key_results(serial: Tensor, pipeline: Pipeline) -> None:
    if pipeline.key is not None and len(serial) and bool((serial == digest_of(None)).all()):
        raise ConfigError(
            "key= gives None for every sample, so it tells none apart. Have it return an id or a path."
        )


def for_lack_of_variety(serial: Tensor, pipeline: Pipeline) -> Iterator[str]:
    if not len(serial):
        yield "any sample, because a serial pass has none. Check the source's path and the filters"
    elif pipeline.key is not None and len(serial) > 1 and bool((serial == serial[0]).all()):
        yield "which samples arrive. key= gives the same value for all of them, so they were only counted"


def for_randomness(reference: Reference, pipeline: Pipeline) -> Iterator[str]:
    if not reference.random:
        return
    if reference.limited:
        outcome = "so two copies of one sample can look different"
    elif len(set(reference.counts)) == 1:
        outcome = "so they were only counted"
    else:
        outcome = "and in number, so only a gross miscount shows"
    fix = (
        "Pass key=, a function that gives what identifies a sample, such as its id or path"
        if pipeline.key is None
        else "Pass a key= that nothing random changes, and give a random choice of samples a seed"
    )
    yield f"which samples arrive. Their content can differ from one pass to the next, {outcome}. {fix}"


def for_the_limit(reference: Reference, reached: bool, run: PassConfig) -> Iterator[str]:
    if reached or reference.limited:
        yield f"whether samples are missing or dropped, and all that comes after limit={run.limit}"
    if reference.limited and not reference.most_copies:
        yield "whether samples are duplicated. A serial pass repeats some too, and the limit hides how often"


def hints(verdict: Verdict) -> Iterator[str]:
    first, *later = verdict.comparison.epochs
    if not first.faults and any(epoch.faults for epoch in later):
        yield "the first epoch is right and a later one is not: look for a stage that keeps state"
    if verdict.stage is None or not verdict.comparison.has_faults:
        return
    label = verdict.stage.label
    if verdict.comparison.config.taps and any(epoch.examples for epoch in (first, *later)):
        yield f"the samples that are read for {label} are wrong: look at that stage and those before it"
    else:
        yield f"every sample goes into {label} as it should, and what comes out differs: look at that stage"
    if first.missing and first.unexpected and not verdict.unchecked:
        yield (
            f"if {label} batches or packs samples, each share gets other batches than a serial pass, "
            "which is no fault: audit the pipe before that stage, or add .unbatch() after it"
        )
