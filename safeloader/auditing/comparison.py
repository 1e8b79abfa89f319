"""Work out from serial passes what each epoch should bring, and count how a pass differs from that."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from safeloader.auditing.passes import Passes
from safeloader.auditing.reading import (
    Parallelism,
    PassConfig,
    Pipeline,
)
from safeloader.auditing.report import EpochReport, Example, Fault, Share
from safeloader.auditing.samples import MAIN_PROCESS, Epoch, as_tensor, digests_in
from safeloader.graph.analysis import sharded_mixtures
from safeloader.graph.plan import Plan

_EXAMPLES = 3
_NAMED_SUPPLIERS = 8
_SPREADS = 3  # If serial passes differ in their counts, a count may be off by this many times as much.
# Two serial passes over a few samples can agree by chance, so more are made before a fault is reported.
_FEW_SAMPLES = 1000
_TRIALS_FOR_FEW, _TRIALS_FOR_MANY = 12, 3
_MOST_ALTERED_BY_CHANCE = 3  # So few may come from a rare augmentation that no serial pass showed.


@dataclass(frozen=True)
class PassComparison:
    """A pass, what it should have brought, and how each of its epochs differs from that."""

    config: PassConfig
    reference: Reference
    epochs: list[EpochReport]

    @property
    def has_faults(self) -> bool:
        return any(epoch.faults for epoch in self.epochs)

    def without_faults(self) -> PassComparison:
        """Only the numbers of samples, for items that cannot be compared."""
        epochs = [EpochReport(epoch.samples, None) for epoch in self.epochs]
        return PassComparison(self.config, replace(self.reference, random=False), epochs)


def compare_with_serial(passes: Passes, run: PassConfig, *, confirm: bool = True) -> PassComparison:
    """With `confirm`, more serial passes are made if randomness might explain a fault."""

    def against(reference: Reference) -> PassComparison:
        reference = replace(reference, skipped=len(passes.run(reference.source).epochs[0][0].skipped))
        epochs = [judge(*numbered, reference) for numbered in enumerate(passes.run(run).epochs)]
        return PassComparison(run, reference, epochs)

    found = against(_reference_for(run, passes, 1))
    serial = passes.run(serial_config(run)).epochs[0][0]
    if confirm and found.has_faults and (serial.random or found.reference.random):
        trials = _TRIALS_FOR_FEW if len(serial.digests) < _FEW_SAMPLES else _TRIALS_FOR_MANY
        found = against(reference := _reference_for(run, passes, trials))
        if _mixture_may_have_moved_on(found, passes.pipeline):
            return against(_reference_for(run, passes, trials, may_use_one_worker=False))
        if passes.pipeline.key is None and reference.epochs and _few_are_altered(found):
            return against(Reference(reference.source, None, tuple(map(len, reference.epochs)), random=True))
    return found


def _mixture_may_have_moved_on(found: PassComparison, pipeline: Pipeline) -> bool:
    """A mixture's draws depend on where the last epoch stopped it, which differs with the workers."""
    only_later = found.has_faults and not found.epochs[0].faults
    one_worker = found.reference.source.parallelism is Parallelism.ONE_WORKER
    return one_worker and only_later and bool(sharded_mixtures(Plan(pipeline.pipe, pipeline.streams)))


def _few_are_altered(found: PassComparison) -> bool:
    return found.has_faults and all(
        not epoch.duplicated
        and epoch.missing == epoch.unexpected <= min(_MOST_ALTERED_BY_CHANCE, epoch.samples / 4)
        for epoch in found.epochs
    )


def judge(number: int, epoch: Epoch, reference: Reference) -> EpochReport:
    """Count an epoch's faults. The examples have digests, but no descriptions yet."""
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
    allowed = _capped(arrived, reference.most_copies) if reference.most_copies else arrived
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


def _by_content(counts: _Counts, epoch: Epoch, *, finished: bool) -> EpochReport:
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


@dataclass(frozen=True)
class Reference:
    """What each epoch should bring."""

    source: PassConfig  # The pass that it comes from.
    epochs: list[Tensor] | None  # The samples of each epoch, if they are certain.
    counts: tuple[int, ...] = ()  # If they are not: their number in each serial pass.
    most_copies: int | None = None  # If they are not: how often a sample may come at the most.
    random: bool = False  # The serial passes differ.
    limited: bool = False  # The limit ended the serial passes.
    skipped: int = 0  # How many samples `max_skipped` left out of a serial pass.


def serial_config(run: PassConfig) -> PassConfig:
    # Reading further than the run shows whether the data begins to repeat itself near the limit.
    return PassConfig(
        Parallelism.SERIAL,
        run.seed,
        2 * run.limit,
        whole_batches=run.whole_batches,
        single_batches=run.single_batches,
        tapped=run.tapped,
        at=run.at,
    )


def _reference_for(
    run: PassConfig, passes: Passes, trials: int, *, may_use_one_worker: bool = True
) -> Reference:
    """`trials` is the number of times that each kind of randomness is varied, to see whether it matters."""
    serial = serial_config(run)
    deliveries = list(passes.run(serial).epochs[0])
    first = digests_in(deliveries)

    def differs(*, shared: bool) -> bool:
        for trial in range(1, trials + 1):
            deliveries.extend(passes.run(replace(serial, noise=trial, shared_noise=trial * shared)).epochs[0])
            if not same_samples(first, digests_in(deliveries[-1:])):
                return True
        return False

    def ceiling() -> int | None:
        return _copies_ceiling(digests_in([delivery]) for delivery in deliveries)

    if not differs(shared=True) and not deliveries[0].limited:
        return Reference(serial, [first] * run.epochs)
    if any(delivery.limited for delivery in deliveries):
        # Other shuffles would bring other samples within the limit, so only the other randomness is varied.
        redrawn = replace(serial, noise=1, same_shuffles=True)
        keyless = passes.pipeline.key is None
        random = keyless and not same_samples(first, digests_in(passes.run(redrawn).epochs[0]))
        most_copies = 1 if ceiling() == 1 else None  # With repeats, the limit may hide more of them.
        return Reference(serial, None, most_copies=most_copies, random=random, limited=True)
    if not differs(shared=False) and passes.pipeline.classic_workers is None and may_use_one_worker:
        # A shuffle before the sharder picks the samples, as in `shuffle().header(8)`.
        one_worker = replace(serial, parallelism=Parallelism.ONE_WORKER, epochs=run.epochs)
        return Reference(one_worker, [digests_in(epoch) for epoch in passes.run(one_worker).epochs])
    for trial in range(1, trials + 1):
        deliveries.extend(passes.run(replace(serial, noise=trial, shared_noise=trial)).epochs[0])
    counts = tuple(len(delivery.digests) for delivery in deliveries)
    # Random content can be equal by chance, so only keys show that a sample came too often.
    return Reference(serial, None, counts, None if passes.pipeline.key is None else ceiling(), random=True)


@dataclass(frozen=True)
class _Counts:
    """How often each distinct sample occurs, on the two sides."""

    digests: Tensor
    expected: Tensor
    arrived: Tensor

    @property
    def extra(self) -> Tensor:
        """A sample that should not be there at all counts as a duplicate only from its second copy on."""
        return (self.arrived - self.expected.clamp(min=1)).clamp(min=0)

    @property
    def missing(self) -> Tensor:
        return (self.expected - self.arrived).clamp(min=0)

    @property
    def unexpected(self) -> Tensor:
        return (self.expected == 0) & (self.arrived > 0)


def count_both(expected: Tensor, arrived: Tensor) -> _Counts:
    digests, places = torch.cat([expected, arrived]).unique(return_inverse=True)
    sides = places[: len(expected)], places[len(expected) :]
    return _Counts(digests, *(side.bincount(minlength=len(digests)) for side in sides))


def same_samples(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.sort().values, second.sort().values)


def _copies_ceiling(bags: Iterable[Tensor]) -> int | None:
    """The most copies that any sample has. None if few have that many, since chance could then give more."""
    copies = torch.cat([bag.unique(return_counts=True)[1] for bag in bags])
    most = int(copies.max()) if len(copies) else 1
    return most if 4 * int((copies == most).sum()) >= len(copies) else None


def _capped(digests: Tensor, most_copies: int) -> Tensor:
    distinct, copies = digests.unique(return_counts=True)
    return torch.repeat_interleave(distinct, copies.clamp(max=most_copies))
