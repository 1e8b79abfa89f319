"""What an audit found, as data, text and JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from safeloader.engine.skips import Skipped
from safeloader.graph.drawing import printable

Fault = Literal["duplicated", "missing", "unexpected"]
Outcome = Literal["passed", "partial", "inconclusive", "failed"]
_LISTED = 20
_TOTALS = (
    "duplicated",
    "missing",
    "unexpected",
    "dropped_by_drop_last",
    "dropped_by_uneven_ranks",
    "left_over",
)


@dataclass(frozen=True)
class Example:
    """One sample that arrived more or less often than it should."""

    fault: Fault
    sample: str  # A short description of it, or of its key.
    expected: int
    arrived: int
    delivered_by: tuple[tuple[int, int | None], ...]  # Ranks and workers.
    digest: int = field(repr=False)

    def __str__(self) -> str:
        return self.render()

    def render(self, num_streams: int | None = None) -> str:
        suppliers = " and ".join(_place(*each, num_streams) for each in self.delivered_by)
        return (
            f"{self.fault}: {printable(self.sample)}, expected {self.expected}, arrived {self.arrived}"
            f"{suppliers and ', from '}{suppliers}"
        )


@dataclass(frozen=True)
class Share:
    """What one worker of one rank delivered in an epoch."""

    rank: int
    worker: int | None  # None without workers, or where a stage in the main process mixes their items.
    samples: int
    items: int  # What the loader yielded: batches, if the pipeline makes them.


@dataclass(frozen=True)
class EpochReport:
    """The counts of one epoch. `samples` includes those that `drop_last` and uneven ranks leave out."""

    samples: int
    expected: int | None  # None where serial passes do not tell.
    duplicated: int = 0  # Extra copies.
    missing: int = 0
    unexpected: int = 0  # Distinct samples that no serial pass has: mispaired or altered ones.
    examples: tuple[Example, ...] = ()
    shares: tuple[Share, ...] = ()
    dropped_by_drop_last: int = 0
    dropped_by_uneven_ranks: int = 0
    left_over: int = 0  # Items that a packer does not make, because each worker has an unfinished one.

    @property
    def faults(self) -> int:
        return self.duplicated + self.missing + self.unexpected


@dataclass(frozen=True)
class ResumeReport:
    """What came of saving a state in mid-epoch and loading it in new processes."""

    epoch: int  # Counted from 1.
    position: int  # The items that each rank had got.
    exact: bool  # The rest of the epoch was the saved run's, bit for bit.
    stage: str | None = None  # What makes it inexact, if that could be found.
    slow_because: str | None = None  # Names the stage that is replayed. None if the resume seeks.
    failure: str | None = None  # How it crashed or hung.

    def notes(self) -> Iterator[str]:
        where = f"a resume after item {self.position:,} of epoch {self.epoch}"
        cause = f" Look at {self.stage}:" if self.stage else " Look at your own stages:"
        if self.failure:
            yield f"check: {where} failed, so a checkpoint of this pipeline may not load.{cause[:-1]}"
            yield from (f"  {line}" for line in self.failure.splitlines())
        elif self.exact:
            yield f"fine: {where} is exact"
        else:
            yield (
                f"check: {where} gives other items than the saved run, so it may repeat or lose samples."
                f"{cause} randomness has to be seeded, and a state_dict() has to hold all that is remembered"
            )
        if self.slow_because:
            yield (
                f"check: a resume reads the epoch again up to its position, because {self.slow_because}. "
                "That is fine for short epochs. `safeloader rule slow-resume` says how to make it seek"
            )


@dataclass(frozen=True, repr=False)
class AuditReport:
    """What an audit found. Each count is that of its worst epoch, and None means that it could not tell."""

    epochs: tuple[EpochReport, ...] = ()
    failure: str | None = None  # How the pipeline crashed or hung, or why the loader would stop it.
    failed_stage: str | None = None  # Where, if that was in the user's code.
    order_changes: bool | None = None  # From one epoch to the next.
    seed_repeats: bool | None = None  # The same seed gave the same samples in the same order.
    same_draws: tuple[str, ...] = ()  # The generators from which several workers draw the same numbers.
    needs_key: bool = False  # The content is random, so the samples could at most be counted.
    unchecked: tuple[str, ...] = ()  # What could not be checked, and why.
    hints: tuple[str, ...] = ()  # Where to look for the cause of a fault.
    conclusive: bool = True  # False if a stage may lose or repeat samples where the audit cannot see it.
    stage: str | None = None  # Where the samples begin to differ from a serial pass's, if that is known.
    skipped: tuple[Skipped, ...] = ()  # The bad samples and shards that `max_skipped` left out.
    resume: ResumeReport | None = None  # None if no resume was tried.
    num_streams: int | None = None  # If it is set, each `worker` in the report is the number of a stream.

    @property
    def ok(self) -> bool:
        """The pipeline was checked, and no sample was found duplicated, missing or unexpected."""
        return self.outcome in ("passed", "partial")

    @property
    def outcome(self) -> Outcome:
        """With "partial" and "inconclusive" no fault was found, and `unchecked` says what is left open."""
        if self.failure is not None or any(epoch.faults for epoch in self.epochs):
            return "failed"
        if not self.conclusive:
            return "inconclusive"
        return "partial" if self.unchecked else "passed"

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
    def left_over(self) -> int:
        return self._worst("left_over")

    @property
    def summary(self) -> str:
        if self.failure is not None:
            where = f"stopped in {printable(self.failed_stage)}" if self.failed_stage else "did not finish"
            return f"audit failed: the pipeline {where}"
        if self.outcome == "inconclusive":
            return (
                f"audit inconclusive: it could not check {printable(self.stage or 'the pipeline as written')}"
            )
        if not self.ok:
            return f"audit failed: {_faults_in(self)}"
        if self.skipped and not self.unchecked:
            return f"audit passed, apart from {len(self.skipped):,} skipped: every other sample arrives"
        if self.unchecked:
            return "audit found no fault, but could not check everything"
        return "audit passed: every sample arrives as often as in a serial pass"

    def render(self) -> str:
        return "\n".join([self.summary, *self._lines()])

    def to_json(self) -> str:
        content = {
            **{name: getattr(self, name) for name in ("ok", "outcome", "summary", *_TOTALS)},
            **asdict(self),
        }
        for epoch in content["epochs"]:
            for example in epoch["examples"]:
                del example["digest"]
                example["delivered_by"] = [{"rank": r, "worker": w} for r, w in example["delivered_by"]]
        content["skipped"] = [each._asdict() for each in self.skipped]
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
                yield from (f"  {example.render(self.num_streams)}" for example in epoch.examples)
                for share in epoch.shares:
                    unit = "batch" if share.items == 1 else "batches"
                    batches = f" in {share.items:,} {unit}" if share.items != share.samples else ""
                    place = _place(share.rank, share.worker, self.num_streams)
                    yield f"  {place}: {share.samples:,} samples{batches}"
        yield from (f"hint: {printable(each)}" for each in self.hints)
        yield from map(printable, self._notes())
        yield from (f"not checked: {printable(each)}" for each in self.unchecked)

    def _notes(self) -> Iterator[str]:
        """Each begins with "fine", or with "check" and then says when it matters and what to do."""
        if self.skipped:
            yield f"check: max_skipped left out {len(self.skipped):,}. Mend or remove them:"
            yield from (f"  {each.origin} in {each.stage}: {each.error}" for each in self.skipped[:_LISTED])
            if len(self.skipped) > _LISTED:
                yield "  and more, which `skipped` and the JSON list"
        if self.dropped_by_drop_last:
            yield f"fine: drop_last leaves out {self.dropped_by_drop_last:,} of an epoch's samples, as asked"
        if self.left_over:
            yield (
                f"fine: {self.stage} makes {self.left_over:,} fewer than in a serial pass, because each "
                "worker has a leftover of its own"
            )
        if self.dropped_by_uneven_ranks:
            yield (
                f"check: uneven ranks leave out {self.dropped_by_uneven_ranks:,} of an epoch's samples. That "
                'is fine for training. For evaluation, uneven_ranks="keep" delivers them'
            )
        if self.order_changes:
            yield "fine: the order changes between epochs"
        elif self.order_changes is not None:
            yield (
                "check: the order does not change between epochs. That is fine for evaluation. For training, "
                "add .shuffle() before the sharder"
            )
        if self.seed_repeats:
            yield "fine: the same seed repeats the epoch"
        elif self.seed_repeats is not None:
            yield (
                "check: the same seed does not repeat the epoch, so a resume cannot be exact. Look for an "
                "unseeded generator, or an order that depends on timing"
            )
        for each in self.same_draws:
            yield (
                f"check: workers draw the same random numbers from {each}, so their augmentations are alike. "
                "Seed it for each worker, in a worker_reset_fn"
            )
        yield from self.resume.notes() if self.resume else ()


def _faults_in(report: AuditReport | EpochReport) -> str:
    counts = {fault: getattr(report, fault) for fault in ("duplicated", "missing", "unexpected")}
    return ", ".join(f"{count:,} {fault}" for fault, count in counts.items() if count)


def _place(rank: int, worker: int | None, num_streams: int | None) -> str:
    if num_streams and worker is not None:
        return f"stream {worker}" + (f" of rank {rank}" if rank else "")
    return f"rank {rank}" if worker is None else f"rank {rank} worker {worker}"
