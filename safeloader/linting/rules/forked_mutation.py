"""A stage edits a dict in place, and another child of the `fork` holds the same dict.

`map` with a named `input_col` or `output_col`, and `add_index`, write into the item that they get. Without
`copy=`, `fork` gives every child the same object, so the sibling sees the edit.

Example:

    clean, noisy = IterableWrapper([{"x": 1}, {"x": 2}]).sharding_filter().fork(2)
    pipe = clean.zip(noisy.map(float, input_col="x"))

Fix:

    clean, noisy = IterableWrapper([{"x": 1}, {"x": 2}]).sharding_filter().fork(2, copy="shallow")
    pipe = clean.zip(noisy.map(float, input_col="x"))
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.graph.spec import Role
from safeloader.linting.analysis import keeps_objects, writes_named_column
from safeloader.linting.findings import Problem
from safeloader.upstream.api import iter_pipes

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    def shares_items(step: Step) -> bool:
        return step.role is Role.FORK and len(step.readers) > 1 and keeps_objects(step)

    reported: set[Step] = set()
    for step, fork in plan.flow.nearest_before(shares_items, through=keeps_objects).items():
        if (writes_named_column(step) or step.is_a(iter_pipes.IndexAdder)) and fork not in reported:
            reported.add(fork)
            yield Problem(
                step,
                f"{step.label} edits each dict in place, so the other children of {fork.label} see the edit",
                f'give each child its own dict: .fork({fork.setting("num_instances")}, copy="shallow")',
            )
