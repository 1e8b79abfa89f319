"""Judge a pipeline whose items differ from a serial pass's because a stage regroups each worker's samples.

A token packer, or a stage that reads whole batches, makes other items from a share than from all the data.
So the samples are compared where they enter such a stage, while the whole pipeline runs, and what comes
after that point is checked apart.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from safeloader.auditing.comparison import Comparison, compare_with_serial
from safeloader.auditing.reference import serial_config
from safeloader.auditing.running.batches import asks_for_its_place, unreadable_batches
from safeloader.auditing.running.multisets import digests_in, same_samples
from safeloader.auditing.running.passes import Passes
from safeloader.auditing.running.preparation import INDIFFERENT_TO_ORDER, dropping_steps
from safeloader.auditing.running.records import PassConfig, PassFailed
from safeloader.plan.analysis.order import constant_steps, endless_steps
from safeloader.plan.flow import Flow, Step, has_role
from safeloader.stages import Role


@dataclass(frozen=True)
class Verdict:
    """The comparison that a report's counts come from, and what has to be said about it."""

    comparison: Comparison
    stage: Step | None = None  # Where the samples begin to differ from a serial pass's.
    unchecked: str | None = None
    conclusive: bool = True


def verdict_on(passes: Passes, run: PassConfig) -> Verdict:
    """Raises PassFailed if the pipeline crashes or hangs."""
    flow = passes.pipeline.flow
    whole = replace(run, whole_batches=True, observed=False) if dropping_steps(flow) else run
    hidden = unreadable_batches(flow)
    try:
        output = compare_with_serial(passes, whole)
    except PassFailed:
        if not hidden or whole is run:
            raise
        output = compare_with_serial(passes, run)  # A stage takes only full batches.
    else:
        if not output.has_faults:
            return Verdict(output)
        hidden = hidden if hidden and _edges_matter(passes, whole) else []
    try:
        packers, culprit = _find_packers(passes, whole, hidden)
        if hidden or packers:
            return _split_verdict(passes, whole, output, hidden, packers)
        return Verdict(output, culprit)
    except PassFailed:  # Such as a stage that calls methods of its input, which a tap lacks.
        if not hidden:
            return Verdict(output)
        why = f"any sample, because they cannot be followed past {hidden[0].label}. Audit the pipe up to it"
        return Verdict(output.without_faults(), hidden[0], why, conclusive=False)


def _edges_matter(passes: Passes, run: PassConfig) -> bool:
    singly = serial_config(replace(run, single_batches=True))
    with contextlib.suppress(PassFailed):
        return not same_samples(*(passes.digests(each) for each in (serial_config(run), singly)))
    return True


def _find_packers(passes: Passes, run: PassConfig, hidden: list[Step]) -> tuple[list[Step], Step | None]:
    """The user's stages that regroup samples, and the first one that changes them in another way."""
    flow = passes.pipeline.flow
    unsharded = flow.nearest_after(has_role(Role.SHARD, Role.DISPATCH))
    packers: list[Step] = []
    culprit = None
    for step in flow.steps if passes.pipeline.replicas > 1 else ():
        suspect = (step.opaque or step.role is Role.GROUP) and step.feeds and step not in unsharded
        if not suspect or step in flow.nearest_before([*hidden, *packers].__contains__):
            continue
        before, after = (_tapped(run, flow, steps) for steps in (step.feeds, [step]))
        made = compare_with_serial(passes, after)
        if not made.has_faults:
            continue
        taken, given = (passes.digests(serial_config(config)) for config in (before, after))
        # If distinct items are only lost or repeated, and none is new, then nothing was regrouped.
        new = any(epoch.unexpected for epoch in made.epochs)
        alike = made.reference.epochs is None or len(given.unique()) < len(given)
        one_input = step.opaque and len(step.feeds) == 1 and step.role is not Role.SHARD
        if one_input and abs(len(taken) - len(given)) > 1 and (new or alike):
            packers.append(step)
        elif culprit is None and not compare_with_serial(passes, before).has_faults:
            culprit = step
    return packers, culprit


def _split_verdict(
    passes: Passes, run: PassConfig, output: Comparison, hidden: list[Step], packers: list[Step]
) -> Verdict:
    flow = passes.pipeline.flow
    behind = flow.nearest_before([*hidden, *packers].__contains__)
    later = [step for step in flow.steps if step in behind or step in packers]
    left_out = {*later, *constant_steps(flow), *endless_steps(flow)} - ({*hidden} - {*later})
    feeds = [feed for step in later for feed in step.feeds if feed not in left_out]
    entering = compare_with_serial(passes, _tapped(run, flow, feeds))
    if packers:
        stage, shown = packers[0], output.without_faults()
        what = (
            f"the items that {stage.label} makes: if {stage.label} batches or packs samples, each worker "
            "gets other items than a serial pass, which is no fault"
        )
    else:
        stage, shown = next((step for step in later if step.opaque), later[0]), entering
        what = f"what the stages after {hidden[0].label} make of it, which depends on where each batch ends"
    doubtful = next(filter(_may_lose_samples, later), None)
    if entering.has_faults:
        return Verdict(entering, doubtful or stage, f"{what}. The counts are of the samples that go in")
    if not packers and _passes_with_single_batches(passes, run):
        return Verdict(shown, None, f"{what}. Every sample reaches them, and with batches of one they pass")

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
        return Verdict(replace(shown, epochs=epochs), stage, f"{what}. Their number is wrong all the same")
    if doubtful:
        why = f"{doubtful.label} may act differently in each worker. Read its code, or audit without it"
    elif worst > allowed:
        why = f"Their number is {worst:,} off a serial pass's, and leftovers explain only {allowed:,}"
    else:
        return Verdict(shown, stage, f"{what}. Every sample goes in, and the right number of items comes out")
    return Verdict(shown, doubtful or stage, f"{what}. {why}", conclusive=False)


def _passes_with_single_batches(passes: Passes, run: PassConfig) -> bool:
    """A batch of one has no edges to move, so the later stages' results can be compared."""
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
    counted = compare_with_serial(passes, _tapped(replace(run, whole_batches=False), flow, last))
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


def _tapped(run: PassConfig, flow: Flow, steps: Iterable[Step]) -> PassConfig:
    taps = frozenset(step.index for step in steps)
    return run if taps == {flow.output.index} else replace(run, taps=taps, observed=False)
