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

from safeloader.linting.findings import Problem
from safeloader.plan.analysis.order import KEEP_ITEMS
from safeloader.plan.flow import Step, has_role
from safeloader.plan.plan import Plan
from safeloader.stages import Role
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.internals import fork_copies

SEVERITY = "warning"
_SAME_OBJECTS = (
    *KEEP_ITEMS,
    Role.BRANCH,
    Role.CONCAT,
    Role.INTERLEAVE,
    Role.DEMUX,
    Role.SPLIT,
    Role.BATCH,
    Role.UNBATCH,
)


def check(plan: Plan) -> Iterator[Problem]:
    def shares_items(step: Step) -> bool:
        return (
            step.role is Role.FORK
            and step.name != "unzip"
            and len(step.readers) > 1
            and not fork_copies(step.pipe)
        )

    reported: set[Step] = set()
    for step, fork in plan.flow.nearest_before(shares_items, through=has_role(*_SAME_OBJECTS)).items():
        if _edits_dicts(step) and fork not in reported:
            reported.add(fork)
            yield Problem(
                step,
                f"{step.label} edits each dict in place, so the other children of {fork.label} see the edit",
                f'give each child its own dict: .fork({fork.setting("num_instances")}, copy="shallow")',
            )


def _edits_dicts(step: Step) -> bool:
    if step.role is not Role.TRANSFORM:
        return step.is_a(iter_pipes.IndexAdder)
    column = step.setting("input_col") if step.setting("output_col") is None else step.setting("output_col")
    return any(isinstance(each, str) for each in (column if isinstance(column, list | tuple) else [column]))
