"""Items are dropped between `on_disk_cache` and `end_caching`.

`on_disk_cache` writes a `.promise` file for each item that it lets in, and `end_caching` removes it once the
item is saved. A dropped item can leave its promise behind, and the next pass waits for it until it times out.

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

from safeloader.linting.findings import Problem
from safeloader.plan.plan import Plan
from safeloader.stages import Role
from safeloader.upstream.api import iter_pipes

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    cache = plan.flow.nearest_before(
        lambda step: step.is_a(iter_pipes.OnDiskCacheHolder),
        through=lambda step: step.name != "end_caching" and step.role not in (Role.EXPAND, Role.UNKNOWN),
    )
    for step, start in cache.items():
        if step.role in (Role.FILTER, Role.LIMIT) or step in plan.sharding.divides:
            yield Problem(
                step,
                f"{step.label} drops items that {start.label} has promised to write, so their .promise files "
                "stay and a later pass waits for them until it times out",
                f"move {step.label} before {start.label}",
            )
