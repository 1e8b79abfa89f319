"""Decide which passes an audit needs, and draw the report from them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from safeloader.auditing import caveats
from safeloader.auditing.batches import unreadable_batches
from safeloader.auditing.comparison import judge, shares_of, surplus_of
from safeloader.auditing.multisets import digests_in, same_samples
from safeloader.auditing.passes import Passes
from safeloader.auditing.preparation import dropping_steps
from safeloader.auditing.records import Epoch, Parallelism, PassConfig, PassFailed, Pipeline
from safeloader.auditing.reference import Reference, reference_for, serial_config
from safeloader.auditing.report import AuditReport, EpochReport
from safeloader.plan.analysis.order import constant_steps, endless_steps
from safeloader.plan.analysis.sharders import sharded_mixtures
from safeloader.plan.flow import Step
from safeloader.plan.plan import Plan
from safeloader.upstream.api import MapDataPipe, iter_pipes

# Two serial passes over a few samples can agree by chance, so more are made before a fault is reported.
_FEW_SAMPLES = 1000
_TRIALS_FOR_FEW, _TRIALS_FOR_MANY = 12, 3
_MOST_ALTERED_BY_CHANCE = 3  # A rare augmentation, which none of those passes happened to show.


def as_written(run: PassConfig) -> PassConfig:
    """One epoch in which the ranks keep in step as they will in training, and nothing is observed."""
    return replace(run, epochs=1, lockstep=True, observed=False)


def evaluate(passes: Passes, run: PassConfig) -> AuditReport:
    """Raises PassFailed if the pipeline crashes or hangs."""
    again, record = passes.run(as_written(run)), passes.run(run)
    report = _delivery_report(passes, run)
    filled = [epoch for epoch in record.epochs if len(digests_in(epoch))]
    changes = [_orders(before) != _orders(after) for before, after in pairwise(filled)]
    return replace(
        report,
        order_changes=any(changes) if changes and not report.needs_key else None,
        seed_repeats=all(
            whole.digests[: len(part.digests)] == part.digests
            for whole, part in zip(record.epochs[0], again.epochs[0], strict=True)
        ),
        same_draws=record.drawn_alike,
    )


def compare(passes: Passes, run: PassConfig) -> AuditReport:
    """Only what arrives, and without the rest of `evaluate`."""
    passes.run(run)
    return _delivery_report(passes, run)


def _delivery_report(passes: Passes, run: PassConfig) -> AuditReport:
    flow = passes.pipeline.flow
    whole = replace(run, whole_batches=True, observed=False) if dropping_steps(flow) else run
    hidden = unreadable_batches(flow)
    try:
        reference, epochs = _judged(passes, whole)
    except PassFailed:
        if hidden and whole is not run:  # A stage that takes only full batches.
            return _up_to(hidden, passes, run)
        raise
    if hidden and any(epoch.faults for epoch in epochs) and _edges_matter(passes, whole):
        return _up_to(hidden, passes, run)
    delivered = passes.run(run).epochs
    serial = digests_in(passes.run(serial_config(whole)).epochs[0])
    caveats.check_key_results(serial, passes.pipeline)
    return AuditReport(
        tuple(
            _with_shares(report, epoch, passes.pipeline)
            for report, epoch in zip(_described(epochs, passes, whole, reference), delivered, strict=True)
        ),
        needs_key=reference.random,
        unchecked=(
            *caveats.for_lack_of_variety(serial, passes.pipeline),
            *caveats.for_randomness(reference, passes.pipeline),
            *caveats.for_the_limit(reference, _was_limited(delivered), run),
        ),
        hints=tuple(caveats.hints(epochs, flow)),
    )


def _judged(passes: Passes, run: PassConfig) -> tuple[Reference, list[EpochReport]]:
    def against(reference: Reference) -> tuple[Reference, list[EpochReport]]:
        return reference, [judge(*numbered, reference) for numbered in enumerate(passes.run(run).epochs)]

    reference, epochs = against(reference_for(run, passes, 1))
    serial = passes.run(serial_config(run)).epochs[0][0]
    if any(epoch.faults for epoch in epochs) and (serial.random or reference.random):
        trials = _TRIALS_FOR_FEW if len(serial.digests) < _FEW_SAMPLES else _TRIALS_FOR_MANY
        reference, epochs = against(reference_for(run, passes, trials))
        if _mixture_may_have_moved_on(reference, epochs, passes.pipeline):
            return against(reference_for(run, passes, trials, may_use_one_worker=False))
        if passes.pipeline.key is None and reference.epochs and _few_are_altered(epochs):
            return against(Reference(reference.source, None, tuple(map(len, reference.epochs)), random=True))
    return reference, epochs


def _mixture_may_have_moved_on(reference: Reference, epochs: list[EpochReport], pipeline: Pipeline) -> bool:
    """Its draws depend on where the last epoch stopped it, and one worker stops elsewhere than many."""
    first, *later = epochs
    only_later = not first.faults and any(epoch.faults for epoch in later)
    one_worker = reference.source.parallelism is Parallelism.ONE_WORKER
    return one_worker and only_later and bool(sharded_mixtures(Plan(pipeline.pipe, pipeline.topology)))


def _few_are_altered(epochs: list[EpochReport]) -> bool:
    return any(epoch.faults for epoch in epochs) and all(
        not epoch.duplicated
        and epoch.missing == epoch.unexpected <= min(_MOST_ALTERED_BY_CHANCE, epoch.samples / 4)
        for epoch in epochs
    )


def _edges_matter(passes: Passes, run: PassConfig) -> bool:
    serial = serial_config(run)
    try:
        moved = passes.run(replace(serial, moved_edges=True))
    except PassFailed:
        return True
    return not same_samples(digests_in(passes.run(serial).epochs[0]), digests_in(moved.epochs[0]))


def _up_to(hidden: list[Step], passes: Passes, run: PassConfig) -> AuditReport:
    """Compare the batches, and the branches that join them, before the stages that act on their edges."""
    pipeline, flow = passes.pipeline, passes.pipeline.flow
    behind = flow.nearest_before(hidden.__contains__)
    left_out = {*behind, *constant_steps(flow), *endless_steps(flow)} - set(hidden[:1])
    feeds = dict.fromkeys(feed for step in behind for feed in step.feeds if feed not in left_out)
    first, *others = (as_iterable(step.members[-1].pipe) for step in feeds)
    shorter = replace(pipeline, pipe=iter_pipes.Concater(first, *others) if others else first)
    why = f"what the stages after {hidden[0].label} make of it, which depends on where each batch ends"
    try:
        report = compare(Passes(shorter, progress=passes.progress, deadline=passes.deadline), run)
    except PassFailed:  # Such as the children of a fork, which have to be read together.
        epochs = (
            _with_shares(EpochReport(len(digests_in(epoch)), None), epoch, pipeline)
            for epoch in passes.run(run).epochs
        )
        return AuditReport(tuple(epochs), unchecked=(f"any sample. Audit a pipe that leaves out {why}",))
    return replace(report, unchecked=(*report.unchecked, why))


def as_iterable(pipe: Any) -> Any:
    return pipe.to_iter_datapipe() if isinstance(pipe, MapDataPipe) else pipe


def _described(
    epochs: list[EpochReport], passes: Passes, run: PassConfig, reference: Reference
) -> Iterator[EpochReport]:
    """Only digests were kept, so most examples have to be read again."""
    examples = [example for epoch in epochs for example in epoch.examples]
    for config, arrived_only in (reference.source, False), (replace(run, observed=False), True):
        labels = passes.labels()
        wanted = frozenset(
            each.digest for each in examples if each.digest not in labels and (arrived_only or each.expected)
        )
        # A rank that stopped early would be waited for, and that is no failure of the pipeline's.
        with contextlib.suppress(PassFailed):
            if wanted:
                passes.run(replace(config, wanted=wanted))
    labels = passes.labels()
    for epoch in epochs:
        described = (replace(each, sample=labels.get(each.digest, "a sample")) for each in epoch.examples)
        yield replace(epoch, examples=tuple(described))


def _with_shares(report: EpochReport, epoch: Epoch, pipeline: Pipeline) -> EpochReport:
    report = replace(report, shares=shares_of(epoch, pipeline.topology.workers))
    if _was_limited([epoch]):
        return report
    synced = any(step.is_a(iter_pipes.FullSync) for step in pipeline.flow.steps)
    cut = synced or (pipeline.topology.shards_ranks and pipeline.uneven_ranks != "keep")
    return replace(
        report,
        dropped_by_drop_last=max(report.samples - sum(share.samples for share in report.shares), 0),
        dropped_by_uneven_ranks=surplus_of(epoch) if cut else 0,
    )


def _was_limited(epochs: list[Epoch]) -> bool:
    return any(delivery.limited for epoch in epochs for delivery in epoch)


def _orders(epoch: Epoch) -> list[object]:
    return [delivery.digests for delivery in epoch]
