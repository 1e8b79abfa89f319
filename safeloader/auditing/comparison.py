"""Judge one epoch against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from safeloader.auditing.multisets import Counts, as_tensor, capped, count_both, digests_in
from safeloader.auditing.records import MAIN_PROCESS, Epoch
from safeloader.auditing.reference import Reference
from safeloader.auditing.report import EpochReport, Example, Fault, Share

_EXAMPLES = 3
_NAMED_SUPPLIERS = 8
_SPREADS = 3  # How far a count may lie outside those of the serial passes, where they differ.


def judge(number: int, epoch: Epoch, reference: Reference) -> EpochReport:
    """The examples have their digests but no descriptions yet."""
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
