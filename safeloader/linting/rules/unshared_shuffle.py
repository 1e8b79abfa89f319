"""Each rank shuffles with a seed of its own, and then takes its share by hand.

Only `DistributedReadingService` gives the ranks one seed. Without it, shares taken by position overlap: two
ranks get about three quarters of the samples between them, and a quarter twice.

Example:

    world_size = 2
    pipe = numbers.shuffle().sharding_filter()
    pipe.apply_sharding(world_size, 0)

Fix:

    world_size = 2
    service = SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(2))
    pipe = numbers.shuffle().sharding_filter()

It is advice, because the pipeline is right if every rank calls `loader.seed()` with the same number, which
the linter cannot see. `SafeDataLoader2` compares the ranks' seeds in each epoch, and warns if they differ.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.analysis import unshared_shuffles
from safeloader.graph.plan import Loader, Plan
from safeloader.linting.findings import Problem

SEVERITY = "advice"


def check(plan: Plan) -> Iterator[Problem]:
    for shuffle, sharder in unshared_shuffles(plan).items() if plan.loader is not Loader.CLASSIC else ():
        yield Problem(
            shuffle,
            f"unless the {plan.topology.group_size} ranks have one seed, they reach {sharder.label} in "
            "different orders: some samples arrive twice and others never",
            "let a DistributedReadingService shard (with process_group, if only some ranks are "
            "data-parallel), or call loader.seed() with the same number on every rank",
        )
