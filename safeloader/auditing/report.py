"""What an audit found, as data, text and JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from safeloader.plan.drawing import printable

Fault = Literal["duplicated", "missing", "unexpected"]


@dataclass(frozen=True)
class Example:
    fault: Fault
    sample: str  # A short description of it, or of its key.
    expected: int
    arrived: int
    delivered_by: tuple[tuple[int, int | None], ...]  # Ranks and workers.
    digest: int = field(repr=False)

    def __str__(self) -> str:
        suppliers = " and ".join(_place(*each) for each in self.delivered_by)
        return (
            f"{self.fault}: {printable(self.sample)}, expected {self.expected}, arrived {self.arrived}"
            f"{suppliers and ', from '}{suppliers}"
        )


@dataclass(frozen=True)
class Share:
    rank: int
    worker: int | None  # None without workers, or where a stage in the main process mixes their items.
    samples: int
    items: int  # What the loader yielded: batches, if the pipeline makes them.


@dataclass(frozen=True)
class EpochReport:
    """What `drop_last` and uneven ranks leave out is no fault, and is still counted in `samples`."""

    samples: int
    expected: int | None  # None where serial passes do not tell.
    duplicated: int = 0  # Extra copies.
    missing: int = 0
    unexpected: int = 0  # Distinct samples that no serial pass has: mispaired or altered ones.
    examples: tuple[Example, ...] = ()
    shares: tuple[Share, ...] = ()
    dropped_by_drop_last: int = 0
    dropped_by_uneven_ranks: int = 0

    @property
    def faults(self) -> int:
        return self.duplicated + self.missing + self.unexpected


@dataclass(frozen=True, repr=False)
class AuditReport:
    """The counts are those of the epoch in which each is worst. None stands for "could not be told"."""

    epochs: tuple[EpochReport, ...] = ()
    failure: str | None = None  # How the pipeline crashed or hung.
    failed_stage: str | None = None  # Where, if that was in the user's code.
    order_changes: bool | None = None  # From one epoch to the next.
    seed_repeats: bool | None = None  # The same seed gave the same samples in the same order.
    same_draws: tuple[str, ...] = ()  # The generators from which several workers draw the same numbers.
    needs_key: bool = False  # The content is random, so the samples could at most be counted.
    unchecked: tuple[str, ...] = ()  # What could not be checked, and why.
    hints: tuple[str, ...] = ()  # Where to look for the cause of a fault.

    @property
    def ok(self) -> bool:
        """It ran, and no sample was found duplicated, missing or unexpected."""
        return self.failure is None and not any(epoch.faults for epoch in self.epochs)

    @property
    def duplicated(self) -> int:
        return self._worst("duplicated")

    @property
    def missing(self) -> int:
        return self._worst("missing")

    @property
    def unexpected(self) -> int:
        return self._worst("unexpected")

    @property
    def dropped_by_drop_last(self) -> int:
        return self._worst("dropped_by_drop_last")

    @property
    def dropped_by_uneven_ranks(self) -> int:
        return self._worst("dropped_by_uneven_ranks")

    @property
    def summary(self) -> str:
        if self.failure is not None:
            where = f"stopped in {printable(self.failed_stage)}" if self.failed_stage else "did not finish"
            return f"audit failed: the pipeline {where}"
        if not self.ok:
            return f"audit failed: {_faults_in(self)}"
        if self.unchecked:
            return "audit found no fault, but could not check everything"
        return "audit passed: every sample arrives as often as in a serial pass"

    def render(self) -> str:
        return "\n".join([self.summary, *self._lines()])

    def to_json(self) -> str:
        totals = ("duplicated", "missing", "unexpected", "dropped_by_drop_last", "dropped_by_uneven_ranks")
        content = {**{name: getattr(self, name) for name in ("ok", "summary", *totals)}, **asdict(self)}
        for epoch in content["epochs"]:
            for example in epoch["examples"]:
                del example["digest"]
                example["delivered_by"] = [{"rank": r, "worker": w} for r, w in example["delivered_by"]]
        return json.dumps(content, indent=2)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.render()

    def _worst(self, name: str) -> int:
        return max((getattr(epoch, name) for epoch in self.epochs), default=0)

    def _lines(self) -> Iterator[str]:
        if self.failure is not None:
            yield from map(printable, self.failure.splitlines())
        worst = max(self.epochs, key=lambda epoch: epoch.faults, default=None)
        for number, epoch in enumerate(self.epochs, 1):
            expected = "" if epoch.expected is None else f" of {epoch.expected:,} expected"
            faults = f"; {_faults_in(epoch)}" if epoch.faults else ""
            yield f"epoch {number}: {epoch.samples:,} samples{expected}{faults}"
            if epoch is worst:
                yield from (f"  {example}" for example in epoch.examples)
                for share in epoch.shares:
                    unit = "batch" if share.items == 1 else "batches"
                    batches = f" in {share.items:,} {unit}" if share.items != share.samples else ""
                    yield f"  {_place(share.rank, share.worker)}: {share.samples:,} samples{batches}"
        yield from map(printable, self.hints)
        if self.dropped_by_drop_last:
            yield f"drop_last leaves out {self.dropped_by_drop_last:,} of an epoch's samples"
        if self.dropped_by_uneven_ranks:
            yield (
                f"uneven ranks leave out {self.dropped_by_uneven_ranks:,} of an epoch's samples; "
                'uneven_ranks="keep" delivers them'
            )
        if self.order_changes is not None:
            yield f"the order {'changes' if self.order_changes else 'does not change'} between epochs"
        if self.seed_repeats is not None:
            yield f"the same seed {'repeats' if self.seed_repeats else 'does not repeat'} the epoch"
        yield from (
            f"workers draw the same random numbers from {printable(each)}" for each in self.same_draws
        )
        yield from (f"not checked: {printable(each)}" for each in self.unchecked)


def _faults_in(report: AuditReport | EpochReport) -> str:
    counts = {fault: getattr(report, fault) for fault in ("duplicated", "missing", "unexpected")}
    return ", ".join(f"{count:,} {fault}" for fault, count in counts.items() if count)


def _place(rank: int, worker: int | None) -> str:
    return f"rank {rank}" if worker is None else f"rank {rank} worker {worker}"
