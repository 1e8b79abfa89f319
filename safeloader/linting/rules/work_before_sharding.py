"""A function or a dataset lookup runs before the sharder.

Every worker of every rank runs all that comes before the sharder, for every sample, and then drops the
results that are not its own. More workers then do not make that part any faster.

Example:

    pipe = numbers.shuffle().map(str).sharding_filter()

Fix:

    pipe = numbers.shuffle().sharding_filter().map(str)

For a map-style dataset, shard the indices and look the samples up afterwards, as `from_dataset` does. The
rule stays quiet about a function that gets fewer items than there are replicas. A cheap one does no harm.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import is_in_memory, keeps_order, known_count
from safeloader.graph.callables import callables_of, data_of
from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem
from safeloader.upstream.api import MapDataPipe

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    flow, sharding = plan.flow, plan.sharding
    sharders = flow.nearest_after(
        lambda step: step in sharding.divides and not plan.is_loader_argument(step),
        through=keeps_order,
    )
    reported: set[Step] = set()
    for step in flow.steps:
        sharder = sharders.get(step)
        if sharder is None or sharder in reported:
            continue
        axes = sharding.divides[sharder] & sharding.replicated[step] & ~sharding.divided[step]
        replicas = sharding.count(axes)
        if axes and (hint := _fix(step, sharder, replicas)):
            reported.add(sharder)
            yield Problem(
                step,
                f"{step.label} comes before {sharder.label}, so each of the {sharding.describe(axes)} "
                f"runs it for every sample: {replicas} times the work",
                hint,
            )


def _fix(step: Step, sharder: Step, replicas: int) -> str | None:
    """None if the step does no work of the user's that could be divided."""
    if _looks_up_samples(step):
        return "shard the indices and look the samples up afterwards: from_dataset(dataset, shuffle=True)"
    calls = step.role in (Role.TRANSFORM, Role.FILTER, Role.EXPAND, Role.COLLATE) and callables_of(step.pipe)
    if not calls or not step.inputs or (known_count(step.inputs[0], replicas) or replicas) < replicas:
        return None
    if step.is_a(MapDataPipe):
        return f"apply {step.label} after {sharder.label}, and not to the map-style pipe"
    return f"move {step.label} after {sharder.label}, or {sharder.label} before {step.label}"


def _looks_up_samples(step: Step) -> bool:
    if (data := data_of(step.pipe)) is None:
        return step.opaque and step.is_a(MapDataPipe)
    by_index = step.is_a(MapDataPipe) or not hasattr(type(data), "__iter__")
    return by_index and not is_in_memory(data)
