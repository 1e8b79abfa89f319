"""A source has no items.

The epoch ends at once, or one part of a mixture is missing from it, and nothing fails. The usual cause is a
wrong folder or mask.

Example:

    pipe = FileLister("data", "*.text").sharding_filter()

Fix:

    pipe = FileLister("data", "*.txt").sharding_filter()

Only local folders are listed. The rule also reports a `__len__` that raises anything but `TypeError` or
`NotImplementedError`, since the rules that need a length cannot check that stage.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from safeloader.graph.analysis import count_files, local_roots
from safeloader.graph.lengths import Hidden
from safeloader.graph.plan import Plan
from safeloader.linting.findings import Problem

SEVERITY = "warning"


def check(plan: Plan) -> Iterator[Problem]:
    for step in plan.flow.steps:
        roots = local_roots(step.pipe)
        absent = next((root for root in roots or () if not os.path.exists(root)), None)
        length = plan.flow.lengths[step.members[-1]]
        if absent is not None:
            yield Problem(step, f"{absent!r} does not exist, so {step.label} fails", "check the path")
        elif roots is not None and count_files(step.pipe, 1) == 0:
            masks = step.setting("masks") or "*"
            yield Problem(
                step,
                f"no file in {', '.join(map(repr, roots)) or 'an empty list'} matches {masks!r}, so "
                f"{step.label} yields nothing",
                "check the folder and the mask; files in subfolders need recursive=True",
            )
        elif not step.inputs and step.length == 0:
            yield Problem(
                step, f"{step.label} has a length of 0, so it yields nothing", "check what it is given"
            )
        elif isinstance(length, Hidden) and length.by in step.members and "raises" in length.why:
            yield Problem(
                step,
                f"{step.label} {length.why}, so its length could not be checked",
                "raise TypeError from __len__ where the length is not known",
            )
