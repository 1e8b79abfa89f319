"""Decide which passes an audit needs, and draw the report from them."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from safeloader.auditing import caveats
from safeloader.auditing.comparison import Comparison, compare_with_serial, judge, shares_of, surplus_of
from safeloader.auditing.reference import serial_config
from safeloader.auditing.regrouping import Verdict, verdict_on
from safeloader.auditing.report import AuditReport, EpochReport
from safeloader.auditing.running.multisets import count_both, digests_in
from safeloader.auditing.running.passes import Passes
from safeloader.auditing.running.records import Epoch, PassConfig, PassFailed
from safeloader.execution.skips import Skipped


def as_written(run: PassConfig) -> PassConfig:
    """One epoch in which the ranks keep in step as they will in training, and nothing is observed."""
    return replace(run, epochs=1, lockstep=True, observed=False)


def evaluate(passes: Passes, run: PassConfig) -> AuditReport:
    """Raises PassFailed if the pipeline crashes or hangs."""
    first, record = passes.run(as_written(run)).epochs[0], passes.run(run)
    verdict = verdict_on(passes, run)
    report = _held_to_first_pass(_report_of(verdict, passes, run), verdict, passes, run)
    filled = [[each.digests for each in epoch] for epoch in record.epochs if len(digests_in(epoch))]
    changes = [before != after for before, after in pairwise(filled)]
    in_place, repeats = None, True
    if passes.pipeline.options.uneven_ranks == "balance" and passes.pipeline.topology.ranks > 1:
        in_place = min(len(each.digests) for each in record.epochs[0])  # Later items move between the ranks.
        repeats = not count_both(digests_in(record.epochs[0]), digests_in(first)).unexpected.any()
    for whole, part in zip(record.epochs[0], first, strict=True):
        repeats &= whole.digests[: len(part.digests)][:in_place] == part.digests[:in_place]
    return replace(
        report,
        order_changes=any(changes) if changes and not report.needs_key else None,
        seed_repeats=repeats,
        same_draws=record.drawn_alike,
        skipped=_skipped_in(first, *record.epochs),
    )


def compare(passes: Passes, run: PassConfig) -> AuditReport:
    """Only what arrives, and without the rest of `evaluate`."""
    passes.run(run)
    return _report_of(verdict_on(passes, run), passes, run)


def _report_of(verdict: Verdict, passes: Passes, run: PassConfig) -> AuditReport:
    pipeline, comparison = passes.pipeline, verdict.comparison
    serial = passes.digests(serial_config(comparison.config))
    caveats.check_key_results(serial, pipeline)
    epochs = enumerate(_described(comparison, passes))
    return AuditReport(
        tuple(_with_shares(report, number, comparison.config, passes, run) for number, report in epochs),
        needs_key=comparison.reference.random,
        unchecked=(
            *caveats.for_lack_of_variety(serial, pipeline),
            *caveats.for_randomness(comparison.reference, pipeline),
            *caveats.for_the_limit(comparison.reference, _was_limited(*passes.run(run).epochs), run),
            *filter(None, [verdict.unchecked]),
        ),
        hints=tuple(caveats.hints(verdict)),
        conclusive=verdict.conclusive,
        stage=verdict.stage.label if verdict.stage else None,
    )


def _held_to_first_pass(
    report: AuditReport, verdict: Verdict, passes: Passes, run: PassConfig
) -> AuditReport:
    """The compared passes keep short batches and uneven ranks, and find caches full. The first does not."""
    first, comparison = passes.run(as_written(run)).epochs[0], verdict.comparison
    if not report.ok or _was_limited(first, *passes.run(run).epochs):
        return report
    if len(_skipped_in(first)) > len(_skipped_in(passes.run(run).epochs[0])):
        return report  # Only this pass skips whole batches, whose samples are not lost but listed.
    epoch = report.epochs[0]
    dropped = epoch.dropped_by_drop_last + epoch.dropped_by_uneven_ranks
    if verdict.unchecked:  # The items were regrouped, so only their number can be compared.
        lost = len(passes.digests(run)) - len(digests_in(first))
        if 0 <= lost <= epoch.dropped_by_uneven_ranks or report.needs_key:
            return report
    else:
        found = judge(0, first, comparison.reference)
        if not (found.duplicated or found.unexpected or (found.expected and found.missing > dropped)):
            return report
        if not dropped:
            [found] = _described(replace(comparison, epochs=[found]), passes)
            found = replace(found, shares=shares_of(first, passes.pipeline.topology.workers))
            hint = "only the first run went wrong: look for a cache or a file that it left behind"
            return replace(report, epochs=(found, *report.epochs[1:]), hints=(hint,))
        if comparison.config.whole_batches:  # `drop_last` may change which samples a later stage picks.
            exact = compare_with_serial(passes, run)
            found = judge(0, first, exact.reference)
            if not exact.has_faults and found.faults <= min(found.missing, epoch.dropped_by_uneven_ranks):
                return report
    why = (
        "the pipeline exactly as it is written. Its first run gave other samples than the runs that were "
        "compared, which keep short batches and uneven ranks, and find any cache filled"
    )
    return replace(report, unchecked=(*report.unchecked, why), conclusive=False)


def _described(comparison: Comparison, passes: Passes) -> Iterator[EpochReport]:
    """Only digests were kept, so most examples have to be read again."""
    examples = [example for epoch in comparison.epochs for example in epoch.examples]
    arrivals = replace(comparison.config, observed=False)
    for config, arrived_only in (comparison.reference.source, False), (arrivals, True):
        labels = passes.labels()
        wanted = frozenset(
            each.digest for each in examples if each.digest not in labels and (arrived_only or each.expected)
        )
        # A rank that stopped early would be waited for, and that is no failure of the pipeline's.
        with contextlib.suppress(PassFailed):
            if wanted:
                passes.run(replace(config, wanted=wanted))
    labels = passes.labels()
    for epoch in comparison.epochs:
        described = (replace(each, sample=labels.get(each.digest, "a sample")) for each in epoch.examples)
        yield replace(epoch, examples=tuple(described))


def _with_shares(
    report: EpochReport, number: int, compared: PassConfig, passes: Passes, run: PassConfig
) -> EpochReport:
    pipeline, output = passes.pipeline, passes.run(run).epochs[number]
    seen = passes.run(replace(compared, whole_batches=False)).epochs[number] if compared.taps else output
    report = replace(report, shares=shares_of(seen, pipeline.topology.workers))
    if _was_limited(output):
        return report
    uneven = pipeline.options.uneven_ranks if pipeline.topology.shards_ranks else "keep"
    if uneven == "balance":
        surplus = max(len(passes.digests(run)) - len(passes.digests(as_written(run))), 0)
    elif uneven != "keep" or any(step.spec.syncs_ranks for step in pipeline.flow.steps):
        one_to_one = [len(each.sizes) for each in seen] == [len(each.sizes) for each in output]
        surplus = surplus_of(seen if one_to_one else output)
    else:
        surplus = 0
    return replace(
        report,
        dropped_by_drop_last=max(report.samples - sum(share.samples for share in report.shares), 0),
        dropped_by_uneven_ranks=surplus,
    )


def _skipped_in(*epochs: Epoch) -> tuple[Skipped, ...]:
    """Each bad sample once, though every epoch meets it."""
    found: Counter[Skipped] = Counter()
    for epoch in epochs:
        found |= Counter(
            each._replace(error=re.sub(r" at 0x[0-9a-f]+", "", each.error))  # An address differs in each run.
            for delivery in epoch
            for each in delivery.skipped
        )
    return tuple(found.elements())


def _was_limited(*epochs: Epoch) -> bool:
    return any(delivery.limited for epoch in epochs for delivery in epoch)
