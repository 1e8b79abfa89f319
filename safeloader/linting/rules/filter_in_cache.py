"""Items are dropped between `on_disk_cache` and `end_caching`.

Those stages see only the items that are not cached yet, so an item that is already in the cache is never
dropped. Under torchdata's own loader a dropped item can also leave its `.promise` file behind, and the next
pass waits for it until it times out.

Example:

    files = FileLister("data", "*.txt").sharding_filter()
    todo = files.on_disk_cache(filepath_fn=lambda path: path + ".copy")
    pipe = todo.filter(os.path.isfile).open_files("b").end_caching(same_filepath_fn=True)

Fix:

    files = FileLister("data", "*.txt").sharding_filter().filter(os.path.isfile)
    todo = files.on_disk_cache(filepath_fn=lambda path: path + ".copy")
    pipe = todo.open_files("b").end_caching(same_filepath_fn=True)

A filter that picks members of an archive is right. A sharder or a `header` in there drops items too.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.findings import Problem
from safeloader.upstream.api import iter_pipes

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    cache = plan.flow.nearest_before(
        lambda step: step.is_a(iter_pipes.OnDiskCacheHolder),
        through=lambda step: step.name != "end_caching" and step.role not in (Role.EXPAND, Role.UNKNOWN),
    )
    for step, start in cache.items():
        divides = step in plan.sharding.divides and step.name != "end_caching"
        if step.role in (Role.FILTER, Role.LIMIT) or divides:
            yield Problem(
                step,
                f"{step.label} drops only the items that {start.label} has not cached yet, and under "
                "torchdata's own loader a later pass waits for their .promise files until it times out",
                f"move {step.label} before {start.label}",
            )
