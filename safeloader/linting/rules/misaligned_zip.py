"""`zip` pairs by position, but its sides are shuffled, filtered or regrouped separately.

Images then get the labels of other images. Equal seeds do not help, because the loader gives every shuffle
a seed of its own in each epoch.

Example:

    pipe = numbers.shuffle().zip(letters.shuffle()).sharding_filter()

Fix:

    pipe = numbers.zip(letters).shuffle().sharding_filter()

A side that is endless or constant is not taken to be paired. Turn the rule off if random pairs are the aim.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import constant_steps, endless_steps, reordering_steps
from safeloader.graph.flow import Flow, Step
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import regroupings_in
from safeloader.linting.findings import Problem
from safeloader.upstream.stages import seed_of

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    flow = plan.flow
    zips = flow.with_role(Role.ZIP)
    if not zips:
        return
    unpaired = constant_steps(flow) | endless_steps(flow)
    changes, regroupings = _last_changes(flow), regroupings_in(plan)
    for step in zips:
        sides = [each for each in step.feeds if each not in unpaired]
        if len({changes[each] for each in sides}) > 1:
            culprit = next(filter(None, (changes[each] for each in sides)))
            yield Problem(
                step,
                f"{culprit.label} changes the positions on only its own side, so {step.label} pairs items "
                "that do not belong together",
                f"zip first, and apply {culprit.name} to the pairs; or pair by key with zip_with_iter",
            )
        elif len({regroupings[each] for each in sides if each in regroupings}) > 1:
            yield Problem(
                step,
                f"its sides are sharded in different units, so {step.label} pairs other items than a serial "
                "pass would",
                f"remove the sharders of the sides, and add one .sharding_filter() after {step.label}",
            )


def _last_changes(flow: Flow) -> dict[Step, Step | None]:
    """For each step, the last one that changed its items' positions. Equal changes count as one."""
    reordering = reordering_steps(flow)
    # A filter before a stage that reads files picks the files of its side, and moves no sample.
    unpacked = flow.nearest_after(
        lambda step: step.role is Role.EXPAND or step.name == "end_caching",
        through=lambda step: len(step.feeds) == 1,
    )
    opened = flow.nearest_before(lambda step: step.spec.lists_files or step.spec.unpacks_archives)
    filters = {step for step in flow.with_role(Role.FILTER) if not (step in unpacked and step in opened)}
    changes: dict[Step, Step | None] = {}
    alike: dict[object, Step] = {}
    for step in flow.steps:
        earlier = next(filter(None, (changes[each] for each in step.feeds)), None)
        if step.role is Role.INDEX:
            changes[step] = None
        elif step in reordering or step in filters or step.name == "random_split":
            changes[step] = (
                earlier if step.role is Role.SPLIT else alike.setdefault(_effect(step, earlier), step)
            )
        else:
            changes[step] = earlier
    return changes


def _effect(step: Step, earlier: Step | None) -> object:
    source = step.inputs[0] if step.inputs else step
    if source.role is Role.SPLIT and len(source.readers) > 1:  # That is a fault for shared-datapipe.
        return source
    if source.role is Role.SPLIT and seed_of(source.pipe) is not None:
        part = source.setting("keys").index(step.setting("target"))
        return earlier, seed_of(source.pipe), tuple(source.setting("norm_weights")), part
    if step.role is Role.FILTER and source.role is Role.BRANCH and source.name == "fork":
        return source.inputs[0], id(step.setting("filter_fn")), repr(step.setting("input_col"))
    return step
