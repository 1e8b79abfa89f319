"""Judge a pass against serial ones, epoch by epoch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from safeloader.auditing.reference import Reference, reference_for, serial_config
from safeloader.auditing.report import EpochReport, Example, Fault, Share
from safeloader.auditing.running.multisets import Counts, as_tensor, capped, count_both, digests_in
from safeloader.auditing.running.passes import Passes
from safeloader.auditing.running.records import MAIN_PROCESS, Epoch, Parallelism, PassConfig, Pipeline
from safeloader.plan.analysis.order import sharded_mixtures
from safeloader.plan.plan import Plan

_EXAMPLES = 3
_NAMED_SUPPLIERS = 8
_SPREADS = 3  # How far a count may lie outside those of the serial passes, where they differ.
# Two serial passes over a few samples can agree by chance, so more are made before a fault is reported.
_FEW_SAMPLES = 1000
_TRIALS_FOR_FEW, _TRIALS_FOR_MANY = 12, 3
_MOST_ALTERED_BY_CHANCE = 3  # A rare augmentation, which none of those passes happened to show.


@dataclass(frozen=True)
class Comparison:
    """A pass, what it should have brought, and how each of its epochs differs from that."""

    config: PassConfig
    reference: Reference
    epochs: list[EpochReport]

    @property
    def has_faults(self) -> bool:
        return any(epoch.faults for epoch in self.epochs)

    def without_faults(self) -> Comparison:
        """Only the numbers of samples, for items that cannot be compared."""
        epochs = [EpochReport(epoch.samples, None) for epoch in self.epochs]
        return Comparison(self.config, replace(self.reference, random=False), epochs)


def compare_with_serial(passes: Passes, run: PassConfig) -> Comparison:
    def against(reference: Reference) -> Comparison:
        reference = replace(reference, skipped=len(passes.run(reference.source).epochs[0][0].skipped))
        epochs = [judge(*numbered, reference) for numbered in enumerate(passes.run(run).epochs)]
        return Comparison(run, reference, epochs)

    found = against(reference_for(run, passes, 1))
    serial = passes.run(serial_config(run)).epochs[0][0]
    if found.has_faults and (serial.random or found.reference.random):
        trials = _TRIALS_FOR_FEW if len(serial.digests) < _FEW_SAMPLES else _TRIALS_FOR_MANY
        found = against(reference := reference_for(run, passes, trials))
        if _mixture_may_have_moved_on(found, passes.pipeline):
            return against(reference_for(run, passes, trials, may_use_one_worker=False))
        if passes.pipeline.key is None and reference.epochs and _few_are_altered(found):
            return against(Reference(reference.source, None, tuple(map(len, reference.epochs)), random=True))
    return found


def _mixture_may_have_moved_on(found: Comparison, pipeline: Pipeline) -> bool:
    """Its draws depend on where the last epoch stopped it, and one worker stops elsewhere than many."""
    only_later = found.has_faults and not found.epochs[0].faults
    one_worker = found.reference.source.parallelism is Parallelism.ONE_WORKER
    return one_worker and only_later and bool(sharded_mixtures(Plan(pipeline.pipe, pipeline.topology)))


def _few_are_altered(found: Comparison) -> bool:
    return found.has_faults and all(
        not epoch.duplicated
        and epoch.missing == epoch.unexpected <= min(_MOST_ALTERED_BY_CHANCE, epoch.samples / 4)
        for epoch in found.epochs
    )


def judge(number: int, epoch: Epoch, reference: Reference) -> EpochReport:
    """The examples have their digests but no descriptions yet."""
    report = _faults_of(number, epoch, reference)
    # A sample that failed in only one of the two passes is a bad one, and not a lost or an unexpected one.
    more = sum(len(delivery.skipped) for delivery in epoch) - reference.skipped
    if 0 < report.missing <= more and not report.unexpected:
        report = replace(report, missing=0)
    elif 0 < report.unexpected <= -more and not report.missing:
        report = replace(report, unexpected=0)
    return replace(report, examples=tuple(each for each in report.examples if getattr(report, each.fault)))


def _faults_of(number: int, epoch: Epoch, reference: Reference) -> EpochReport:
    arrived = digests_in(epoch)
    finished = not any(delivery.limited for delivery in epoch)
    if reference.epochs is not None:
        expected = reference.epochs[number]
        report = _by_content(count_both(expected, arrived), epoch, finished=finished)
        return replace(report, expected=len(expected))
    allowed = capped(arrived, reference.most_copies) if reference.most_copies else arrived
    report = _by_content(count_both(allowed, arrived), epoch, finished=finished)
    if not reference.counts:
        return report
    least, most = min(reference.counts), max(reference.counts)
    slack = _SPREADS * max(most - least, math.sqrt(most)) if least < most else 0
    duplicated = max(report.duplicated, len(arrived) - most if len(arrived) > most + slack else 0)
    lacking = least - (len(arrived) - duplicated)
    return replace(
        report,
        expected=None if slack else most,
        duplicated=duplicated,
        missing=lacking if finished and lacking > slack else 0,
    )


def shares_of(epoch: Epoch, workers: int) -> tuple[Share, ...]:
    shares = []
    for rank, delivery in enumerate(epoch):
        suppliers, sizes = as_tensor(delivery.workers), as_tensor(delivery.sizes)
        for worker in range(workers) if workers and MAIN_PROCESS not in delivery.workers else [MAIN_PROCESS]:
            own = sizes[suppliers == worker]
            shares.append(Share(rank, None if worker == MAIN_PROCESS else worker, int(own.sum()), len(own)))
    return tuple(shares)


def surplus_of(epoch: Epoch) -> int:
    """The samples that the longer ranks have beyond the last item of the shortest."""
    common = min(len(delivery.sizes) for delivery in epoch)
    return sum(sum(delivery.sizes[common:]) for delivery in epoch)


def _by_content(counts: Counts, epoch: Epoch, *, finished: bool) -> EpochReport:
    faults: dict[Fault, torch.Tensor] = {"duplicated": counts.extra, "unexpected": counts.unexpected}
    if finished:
        faults["missing"] = counts.missing
    examples = []
    for fault, amounts in faults.items():
        for place in amounts.nonzero()[:_EXAMPLES].flatten().tolist():
            digest, expected, arrived = (
                int(column[place]) for column in (counts.digests, counts.expected, counts.arrived)
            )
            suppliers = tuple(dict.fromkeys(_suppliers_of(digest, epoch)))[:_NAMED_SUPPLIERS]
            examples.append(Example(fault, "", expected, arrived, suppliers, digest))
    totals = {fault: int(amounts.sum()) for fault, amounts in faults.items()}
    return EpochReport(
        samples=int(counts.arrived.sum()),
        expected=None,
        duplicated=totals["duplicated"],
        missing=totals.get("missing", 0),
        unexpected=totals["unexpected"],
        examples=tuple(examples),
    )


def _suppliers_of(digest: int, epoch: Epoch) -> Iterator[tuple[int, int | None]]:
    for rank, delivery in enumerate(epoch):
        places = (as_tensor(delivery.digests) == digest).nonzero().flatten()
        items = torch.searchsorted(as_tensor(delivery.sizes).cumsum(0), places, right=True)
        for worker in as_tensor(delivery.workers)[items].unique().tolist():
            yield rank, None if worker == MAIN_PROCESS else worker
