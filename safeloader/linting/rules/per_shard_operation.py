"""A stage that needs the whole sequence sees only a part of it.

After a sharder each replica counts for itself: `header(8)` gives 8 items from each, `enumerate` repeats its
indices, and `random_split` and `round_robin_demux` depend on the number of replicas. A `mux` or `zip` of
unequal parts of the share, as after a `demux`, ends, or pairs, in its own way in each replica. Likewise,
`webdataset` builds a sample from files that follow one another in the archive, so a sharder or a shuffle
before it leaves no sample complete. A sharder before `groupby` or `lines_to_paragraphs` splits the groups,
unless each shard is unpacked in between. A `groupby` whose `guaranteed_group_size` is below its
`group_size` is taken to fill buckets, and may be split.

Example:

    pipe = numbers.sharding_filter().header(8)

Fix:

    pipe = numbers.header(8).sharding_filter()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import endless_steps, is_shuffle, may_unpack
from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import regroupings_in
from safeloader.linting.findings import Problem
from safeloader.upstream.api import iter_pipes

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    sharding = plan.sharding
    for step in plan.flow.with_role(Role.LIMIT, Role.NUMBER, Role.SPLIT, Role.DEMUX):
        if (axes := sharding.divided[step]) and (harm := _harm(step, sharding.count(axes))):
            sharder = sharding.sharder_before[step]
            yield Problem(
                step,
                f"{step.label} runs on the share of each of the {sharding.describe(axes)}, so {harm}",
                f"move {step.label} before {sharder.label}",
            )
    yield from _joins_of_unequal_shares(plan)
    scattered = list(_scattered_samples(plan))
    yield from scattered
    yield from _split_groups(plan, {problem.step for problem in scattered})


def _harm(step: Step, replicas: int) -> str | None:
    if step.role is Role.NUMBER:
        return f"each index occurs {replicas} times"
    if step.role is Role.SPLIT:
        return "the parts have the wrong sizes, and change with the number of replicas"
    if step.role is Role.DEMUX:
        readers = {reader for child in step.readers for reader in child.readers}
        by_position = step.spec.deals_in_turn and len(readers) > 1
        return "the branch that an item takes changes with the number of replicas" if by_position else None
    limit, available = step.setting("limit"), step.inputs[0].length
    if not limit or (available is not None and limit >= available):
        return None
    return f"up to {limit * replicas} items arrive, not {limit}"


def _joins_of_unequal_shares(plan: Plan) -> Iterator[Problem]:
    flow, sharding = plan.flow, plan.sharding
    # A shard that is unpacked into many items, as an archive is, is taken to hold its part of every side.
    unpacked = flow.nearest_before(lambda step: step.role is Role.EXPAND and sharding.divided[step])

    def thins_the_share(step: Step) -> bool:
        of_demux = step.role is Role.BRANCH and step.inputs[0].role is Role.DEMUX
        return (
            (of_demux or step.role is Role.FILTER) and bool(sharding.divided[step]) and step not in unpacked
        )

    thinned, units, endless = flow.nearest_before(thins_the_share), regroupings_in(plan), endless_steps(flow)
    for step in flow.steps:
        is_mux = step.role is Role.INTERLEAVE and step.spec.ends_with_shortest
        if not (is_mux or step.role is Role.ZIP) or not (axes := sharding.divided[step]):
            continue
        sides = [each for each in step.feeds if each not in endless]
        causes = {each if thins_the_share(each) else thinned.get(each) for each in sides}
        if is_mux:
            unequal = len(causes) > 1 or len({units[each] for each in sides if each in units}) > 1
            harm = "each stops where its own shortest side ends, and keeps other samples than a serial pass"
        else:  # misaligned-zip reports the filters and the units.
            unequal = len(causes) > 1 and any(each and each.role is Role.BRANCH for each in causes)
            harm = "it pairs other items than a serial pass would"
        if unequal:
            yield Problem(
                step,
                f"{step.label} joins unequal parts of the share of each of the {sharding.describe(axes)}, "
                f"so {harm}",
                f"shard after {step.label}, and not before it",
            )


def _scattered_samples(plan: Plan) -> Iterator[Problem]:
    def in_files(step: Step) -> bool:
        return step.role is not Role.GROUP and not step.opaque

    flow = plan.flow
    archive = flow.nearest_before(lambda step: step.spec.unpacks_archives, through=in_files)
    grouper = flow.nearest_after(lambda step: step.is_a(iter_pipes.WebDataset), through=in_files)
    for step in flow.steps:
        if step in archive and step in grouper and (is_shuffle(step) or step in plan.sharding.divides):
            yield Problem(
                step,
                f"{step.label} separates the files of one sample, so {grouper[step].label} completes none",
                f"move {step.label} after {grouper[step].label}, or before {archive[step].label}",
            )


def _split_groups(plan: Plan, reported: set[Step]) -> Iterator[Problem]:
    sharding = plan.sharding
    sharders = plan.flow.nearest_before(
        sharding.divides.__contains__, through=lambda step: not may_unpack(step)
    )
    for step in plan.flow.with_role(Role.GROUP):
        # Any items may share a bucket or a packed row.
        any_will_do = step.name == "pack" or step.setting("guaranteed_group_size") != step.setting(
            "group_size"
        )
        sharder, axes = sharders.get(step), sharding.divided[step]
        if sharder and axes and sharder not in reported and not (any_will_do or step.opaque):
            yield Problem(
                step,
                f"{sharder.label} deals the items of one group among the {sharding.describe(axes)}, "
                f"so {step.label} makes incomplete groups",
                f"move {sharder.label} after {step.label}",
            )
