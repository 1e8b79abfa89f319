"""Decide which passes an audit needs, and draw the report from them.

A packer, or a stage that reads whole batches, makes other items from a worker's share than from all the data.
The samples are then compared where they enter that stage, and the items that come out are counted.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from torch import Tensor

from safeloader.auditing.comparison import (
    PassComparison,
    Reference,
    compare_with_serial,
    count_both,
    judge,
    same_samples,
    serial_config,
    shares_of,
    surplus_of,
)
from safeloader.auditing.passes import Passes, PassFailed
from safeloader.auditing.reading import (
    INDIFFERENT_TO_ORDER,
    PassConfig,
    Pipeline,
    can_tap,
    dropping_steps,
    is_sharder,
    packs_in,
)
from safeloader.auditing.report import AuditReport, EpochReport
from safeloader.auditing.samples import Delivery, Epoch, asks_for_its_place, digests_in, unreadable_batches
from safeloader.engine.digests import full_digest
from safeloader.engine.skips import Skipped
from safeloader.errors import ConfigError
from safeloader.graph.analysis import constant_steps, endless_steps
from safeloader.graph.flow import Step
from safeloader.graph.spec import Role


def as_written(run: PassConfig) -> PassConfig:
    """One epoch in which the ranks keep in step as they will in training, and nothing is observed."""
    return replace(run, epochs=1, lockstep=True, observed=False)


def evaluate(passes: Passes, run: PassConfig) -> AuditReport:
    """Raises PassFailed if the pipeline crashes or hangs."""
    first, record = passes.run(as_written(run)).epochs[0], passes.run(run)
    verdict = _verdict_on(passes, run)
    report = _with_first_pass(_report_of(verdict, passes, run), verdict, passes, run)
    filled = [[each.digests for each in epoch] for epoch in record.epochs if len(digests_in(epoch))]
    changes = [before != after for before, after in pairwise(filled)]
    return replace(
        report,
        order_changes=any(changes) if changes and not report.needs_key else None,
        seed_repeats=_repeats(first, record.epochs[0], passes.pipeline),
        same_draws=record.drawn_alike,
        skipped=_skipped_in(first, *record.epochs),
    )


def _repeats(first: Epoch, again: Epoch, pipeline: Pipeline) -> bool:
    """Whether two passes gave the same samples in the same order. `first` may lack the last of them."""
    if len(again) < len(first):  # One rank has read the sequence that the ranks of `first` shared.
        items = _items_in(again[0])
        pairs = ((_items_in(each), items[rank :: len(first)]) for rank, each in enumerate(first))
        return all(one == other for pair in pairs for one, other in zip(*pair, strict=False))
    in_place = None
    if pipeline.options.uneven_ranks == "balance" and pipeline.topology.ranks > 1:
        in_place = min(len(each.digests) for each in again)  # Later items move between the ranks.
        if count_both(digests_in(again), digests_in(first)).unexpected.any():
            return False
    starts = (whole.digests[: len(part.digests)] for whole, part in zip(again, first, strict=True))
    return all(start[:in_place] == part.digests[:in_place] for start, part in zip(starts, first, strict=True))


def _items_in(delivery: Delivery) -> list[Sequence[int]]:
    return [delivery.digests[start:end] for start, end in pairwise([0, *accumulate(delivery.sizes)])]


def compare(passes: Passes, run: PassConfig) -> AuditReport:
    """Like `evaluate`, but it only compares the samples."""
    passes.run(run)
    return _report_of(_verdict_on(passes, run), passes, run)


def _report_of(verdict: _Verdict, passes: Passes, run: PassConfig) -> AuditReport:
    pipeline, comparison = passes.pipeline, verdict.comparison
    serial = passes.digests(serial_config(comparison.config))
    _check_key_results(serial, pipeline)
    epochs = enumerate(_described(comparison, passes))
    return AuditReport(
        tuple(_with_shares(report, number, comparison.config, passes, run) for number, report in epochs),
        needs_key=comparison.reference.random,
        unchecked=(
            *_unchecked_for_lack_of_variety(serial, pipeline),
            *_unchecked_for_randomness(comparison.reference, pipeline),
            *_unchecked_for_the_limit(comparison.reference, _was_limited(*passes.run(run).epochs), run),
            *filter(None, [verdict.unchecked]),
        ),
        hints=tuple(_hints(verdict)),
        conclusive=verdict.conclusive,
        num_streams=pipeline.options.num_streams,
        stage=verdict.stage.label if verdict.stage else None,
    )


def _with_first_pass(report: AuditReport, verdict: _Verdict, passes: Passes, run: PassConfig) -> AuditReport:
    """Check the first pass too. Unlike the others, it drops what the loader drops and may fill a cache."""
    first, comparison = passes.run(as_written(run)).epochs[0], verdict.comparison
    if not report.ok or _was_limited(first, *passes.run(run).epochs):
        return report
    if len(_skipped_in(first)) > len(_skipped_in(passes.run(run).epochs[0])):
        return report  # Only this pass skips whole batches, whose samples are not lost but listed.
    epoch = report.epochs[0]
    dropped = epoch.dropped_by_drop_last + epoch.dropped_by_uneven_ranks
    if verdict.unchecked or comparison.config.at:  # The items were regrouped, so they can only be counted.
        lost = len(passes.digests(run)) - len(digests_in(first))
        if 0 <= lost <= epoch.dropped_by_uneven_ranks or report.needs_key:
            return report
    else:
        found = judge(0, first, comparison.reference)
        if not (found.duplicated or found.unexpected or (found.expected and found.missing > dropped)):
            return report
        if not dropped:
            [found] = _described(replace(comparison, epochs=[found]), passes)
            found = replace(found, shares=shares_of(first, passes.pipeline.streams.workers))
            hint = "only the first run went wrong: look for a cache or a file that it left behind"
            if len(first) > len(passes.run(run).epochs[0]):
                hint += ", or for code that depends on the rank, which num_streams does not allow"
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


def _described(comparison: PassComparison, passes: Passes) -> Iterator[EpochReport]:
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
    seen = passes.run(compared).epochs[number] if compared.at else output
    report = replace(report, shares=shares_of(seen, pipeline.streams.workers))
    if _was_limited(output):
        return report
    uneven = pipeline.options.uneven_ranks if pipeline.topology.shards_ranks else "keep"
    if uneven == "balance" or pipeline.options.num_streams:
        surplus = max(len(passes.digests(run)) - len(passes.digests(as_written(run))), 0)
    elif uneven != "keep" or any(step.spec.syncs_ranks for step in pipeline.flow.steps):
        one_to_one = [len(each.sizes) for each in seen] == [len(each.sizes) for each in output]
        surplus = surplus_of(seen if one_to_one else output)
    else:
        surplus = 0
    dropped = 0
    if compared.whole_batches:
        whole = passes.run(replace(compared, at=frozenset())).epochs[number]
        by_taps = sum(each.dropped for each in whole)
        dropped = by_taps + max(len(digests_in(whole)) - len(digests_in(output)), 0)
    return replace(report, dropped_by_drop_last=dropped, dropped_by_uneven_ranks=surplus)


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


@dataclass(frozen=True)
class _Verdict:
    """The comparison that a report's counts come from, and what has to be said about it."""

    comparison: PassComparison
    stage: Step | None = None  # Where the samples begin to differ from a serial pass's.
    unchecked: str | None = None
    conclusive: bool = True


def _verdict_on(passes: Passes, run: PassConfig) -> _Verdict:
    flow = passes.pipeline.flow
    whole = replace(run, whole_batches=True, observed=False) if dropping_steps(flow) else run
    hidden, packers, culprit = unreadable_batches(flow), packs_in(flow), None
    try:
        output = compare_with_serial(passes, whole, confirm=False)
    except PassFailed:
        if not hidden or whole is run:
            raise
        output = compare_with_serial(passes, run, confirm=False)  # A stage takes only full batches.
    if not (output.has_faults or packers or output.config is not whole):
        return _Verdict(output)
    with contextlib.suppress(PassFailed):  # A stage may call methods of its input, which a tap lacks.
        packers, culprit = _find_packers(passes, whole, hidden)
    if not packers and output.config is whole:
        output = compare_with_serial(passes, whole)
        if not (output.has_faults and hidden and _edges_matter(passes, whole)):
            return _Verdict(output, culprit if output.has_faults else None)
    try:
        return _split_verdict(passes, whole, output, hidden, packers)
    except PassFailed:
        first = [*hidden, *packers][0]
        why = f"any sample, because they cannot be followed past {first.label}. Audit the pipe up to it"
        return _Verdict(output.without_faults(), first, why, conclusive=False)


def _edges_matter(passes: Passes, run: PassConfig) -> bool:
    """Whether a serial pass gives other samples if the hidden batches hold one sample each."""
    singly = serial_config(replace(run, single_batches=True))
    with contextlib.suppress(PassFailed):
        return not same_samples(*(passes.digests(each) for each in (serial_config(run), singly)))
    return True


def _find_packers(passes: Passes, run: PassConfig, hidden: list[Step]) -> tuple[list[Step], Step | None]:
    """The steps that regroup samples, and the first step at which they go wrong in another way."""
    flow = passes.pipeline.flow
    undivided, divided = flow.nearest_after(is_sharder), flow.nearest_before(is_sharder)
    cut_short = flow.nearest_after(lambda step: step.role is Role.LIMIT or step.spec.ends_with_shortest)
    packers, culprit = packs_in(flow), None
    regrouped = flow.nearest_before([*hidden, *packers].__contains__)
    for step in filter(can_tap, flow.steps):
        is_partly_divided = step in undivided and (step in divided or is_sharder(step))
        if step in regrouped or step in packers or is_partly_divided:
            continue
        made = compare_with_serial(passes, tapped(run, [step]), confirm=False)
        if not made.has_faults:
            continue
        if passes.pipeline.replicas > 1 and step not in undivided and _regroups(step, made, passes):
            packers.append(step)
            regrouped = flow.nearest_before([*hidden, *packers].__contains__)
        elif step not in cut_short:  # How far such a step is read depends on the workers.
            culprit = culprit or step
    return packers, culprit


def _regroups(step: Step, made: PassComparison, passes: Passes) -> bool:
    """Whether a stage of the user's makes another number of items, and new ones, from its one input."""
    if not step.opaque or len(step.feeds) != 1 or step.role is Role.SHARD or not can_tap(step.feeds[0]):
        return False
    taken = passes.digests(serial_config(tapped(made.config, step.feeds)))
    given = passes.digests(serial_config(made.config))
    # If distinct items are only lost or repeated, then nothing was regrouped.
    has_new = any(epoch.unexpected for epoch in made.epochs)
    are_distinct = made.reference.epochs is not None and len(given.unique()) == len(given)
    return abs(len(taken) - len(given)) > 1 and (has_new or not are_distinct)


def _split_verdict(
    passes: Passes, run: PassConfig, output: PassComparison, hidden: list[Step], packers: list[Step]
) -> _Verdict:
    """Compare the samples that go into the regrouping stages, and count the items that come out."""
    flow = passes.pipeline.flow
    behind = flow.nearest_before([*hidden, *packers].__contains__)
    later = [step for step in flow.steps if step in behind or step in packers]
    # Beside another input, a constant or an endless step is read only as far as that one goes.
    unbounded = {*constant_steps(flow), *endless_steps(flow)} - {*hidden}
    feeds = [feed for step in later for feed in step.feeds if len(step.feeds) == 1 or feed not in unbounded]
    entering = compare_with_serial(passes, tapped(run, {*feeds} - {*later}))
    if packers:
        stage, shown = packers[0], output.without_faults()
        what = (
            f"the items that {stage.label} makes: if {stage.label} batches or packs samples, each worker "
            "gets other items than a serial pass, which is no fault"
        )
    else:
        stage, shown = next((step for step in later if step.opaque), later[0]), entering
        what = f"what the stages after {hidden[0].label} make of it, which depends on where each batch ends"
    ours = packs_in(flow)
    doubtful = next((step for step in later if step not in ours and _may_lose_samples(step)), None)
    if packers and not (doubtful or any(step.opaque for step in later)):  # `pack` loses no token.
        return _Verdict(entering, stage if entering.has_faults else None)
    if entering.has_faults:
        return _Verdict(entering, doubtful or stage, f"{what}. The counts are of the samples that go in")
    if not packers and _passes_with_single_batches(passes, run):
        return _Verdict(shown, None, f"{what}. Every sample reaches them, and with batches of one they pass")

    gaps, allowed = _count_gaps(passes, run, later)
    shown = replace(
        shown,
        epochs=[
            replace(epoch, left_over=min(max(gap, 0), allowed))
            for epoch, gap in zip(shown.epochs, gaps, strict=True)
        ],
    )
    worst = max(map(abs, gaps))
    # A packer that keeps documents whole makes a few more or fewer items from another order.
    if worst > allowed + math.sqrt(len(passes.digests(serial_config(output.config)))):
        epochs = [
            replace(epoch, missing=max(gap - allowed, 0), duplicated=max(-gap - allowed, 0))
            for epoch, gap in zip(shown.epochs, gaps, strict=True)
        ]
        return _Verdict(replace(shown, epochs=epochs), stage, f"{what}. Their number is wrong all the same")
    if doubtful:
        why = f"{doubtful.label} may act differently in each worker. Read its code, or audit without it"
    elif worst > allowed:
        why = f"Their number is {worst:,} off a serial pass's, and leftovers explain only {allowed:,}"
    else:
        why = "Every sample goes in, and the right number of items comes out"
        return _Verdict(shown, stage, f"{what}. {why}")
    return _Verdict(shown, doubtful or stage, f"{what}. {why}", conclusive=False)


def _passes_with_single_batches(passes: Passes, run: PassConfig) -> bool:
    """Batches of one are the same for any number of workers, so later stages can be compared too."""
    with contextlib.suppress(PassFailed):
        singly = compare_with_serial(passes, replace(run, single_batches=True, observed=False))
        return not singly.has_faults and len(digests_in(passes.run(singly.config).epochs[0])) > 0
    return False


def _count_gaps(passes: Passes, run: PassConfig, later: list[Step]) -> tuple[list[int], int]:
    """How many items the user's last stages lack in each epoch, and how many leftovers can explain."""
    flow = passes.pipeline.flow
    own = [step for step in later if step.opaque]
    if not own:
        return [0] * run.epochs, 0
    last = [step for step in own if step not in flow.nearest_after(own.__contains__)]
    counted = compare_with_serial(passes, tapped(run, last))
    gaps = [
        epoch.missing - epoch.duplicated if epoch.expected is None else epoch.expected - epoch.samples
        for epoch in counted.epochs
    ]
    # Each copy of a stage drops or pads one unfinished item, where a serial pass does that once. One that
    # keeps its leftover for the next epoch may then make one more item.
    kept = any(gap < gaps[0] for gap in gaps)
    return gaps, (passes.pipeline.replicas - (not kept)) * len(own)


def _may_lose_samples(step: Step) -> bool:
    """Whether a step may depend on which worker runs it, or on an item's position."""
    reads_all = step.role is Role.INTERLEAVE and not step.spec.ends_with_shortest
    harmless = step.opaque or reads_all or step.role in (*INDIFFERENT_TO_ORDER, Role.FILTER, Role.EXPAND)
    return not harmless or step.role is Role.SHARD or asks_for_its_place(step)


def tapped(run: PassConfig, steps: Iterable[Step]) -> PassConfig:
    """One pass records every step, so the choice of steps costs no further reading."""
    return replace(run, tapped=True, at=frozenset(step.index for step in steps), observed=False)


def _check_key_results(serial: Tensor, pipeline: Pipeline) -> None:
    if pipeline.key is not None and len(serial) and bool((serial == full_digest(None)).all()):
        raise ConfigError(
            "key= gives None for every sample, so it tells none apart. Have it return an id or a path."
        )


def _unchecked_for_lack_of_variety(serial: Tensor, pipeline: Pipeline) -> Iterator[str]:
    if not len(serial):
        yield "any sample, because a serial pass has none. Check the source's path and the filters"
    elif pipeline.key is not None and len(serial) > 1 and bool((serial == serial[0]).all()):
        yield "which samples arrive. key= gives the same value for all of them, so they were only counted"


def _unchecked_for_randomness(reference: Reference, pipeline: Pipeline) -> Iterator[str]:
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


def _unchecked_for_the_limit(reference: Reference, reached: bool, run: PassConfig) -> Iterator[str]:
    if reached or reference.limited:
        yield f"whether samples are missing or dropped, and all that comes after limit={run.limit}"
    if reference.limited and not reference.most_copies:
        yield "whether samples are duplicated. A serial pass repeats some too, and the limit hides how often"


def _hints(verdict: _Verdict) -> Iterator[str]:
    first, *later = verdict.comparison.epochs
    if not first.faults and any(epoch.faults for epoch in later):
        yield "the first epoch is right and a later one is not: look for a stage that keeps state"
    if verdict.stage is None or not verdict.comparison.has_faults:
        return
    label = verdict.stage.label
    if verdict.comparison.config.at and any(epoch.examples for epoch in (first, *later)):
        yield f"the samples that are read for {label} are wrong: look at that stage and those before it"
    elif not verdict.stage.feeds:
        yield f"the samples go wrong from {label} on: look at that source, and at how it is sharded"
    else:
        yield f"every sample goes into {label} as it should, and what comes out differs: look at that stage"
    if first.missing and first.unexpected and not verdict.unchecked:
        yield (
            f"if {label} batches or packs samples, each share gets other batches than a serial pass, "
            "which is no fault: audit the pipe before that stage, or add .unbatch() after it"
        )
