"""A stage that needs the whole sequence sees only a part of it.

After a sharder each replica counts for itself: `header(8)` gives 8 items from each, `enumerate` repeats its
indices, and `random_split` depends on the number of replicas. Likewise, `webdataset` builds a sample from
files that follow one another in the archive, so a sharder or a shuffle before it leaves no sample complete.

Example:

    pipe = numbers.sharding_filter().header(8)

Fix:

    pipe = numbers.header(8).sharding_filter()
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import Step
from safeloader.graph.roles import Role
from safeloader.linting.analysis.order import is_shuffle
from safeloader.linting.analysis.streams import ARCHIVE_LOADERS
from safeloader.linting.scene import Problem, Scene
from safeloader.upstream.api import iter_pipes

SEVERITY = "warning"


def check(scene: Scene) -> Iterator[Problem]:
    sharding = scene.sharding
    for step in scene.flow.with_role(Role.LIMIT, Role.NUMBER, Role.SPLIT):
        if (axes := sharding.divided[step]) and (harm := _harm(step, sharding.count(axes))):
            sharder = sharding.sharder_before[step]
            yield Problem(
                step,
                f"{step.label} runs on the share of each of the {sharding.describe(axes)}, so {harm}",
                f"move {step.label} before {sharder.label}",
            )
    yield from _scattered_samples(scene)


def _harm(step: Step, replicas: int) -> str | None:
    if step.role is Role.NUMBER:
        return f"each index occurs {replicas} times"
    if step.role is Role.SPLIT:
        return "the parts have the wrong sizes, and change with the number of replicas"
    limit, available = step.setting("limit"), step.inputs[0].length
    if not limit or (available is not None and limit >= available):
        return None
    return f"up to {limit * replicas} items arrive, not {limit}"


def _scattered_samples(scene: Scene) -> Iterator[Problem]:
    def in_files(step: Step) -> bool:
        return step.role is not Role.GROUP and not step.opaque

    flow = scene.flow
    archive = flow.nearest_before(lambda step: step.is_a(*ARCHIVE_LOADERS), through=in_files)
    grouper = flow.nearest_after(lambda step: step.is_a(iter_pipes.WebDataset), through=in_files)
    for step in flow.steps:
        if step in archive and step in grouper and (is_shuffle(step) or step in scene.sharding.divides):
            yield Problem(
                step,
                f"{step.label} separates the files of one sample, so {grouper[step].label} completes none",
                f"move {step.label} after {grouper[step].label}, or before {archive[step].label}",
            )
