"""`map` stores its results in the dicts of an in-memory source.

The source still holds each dict, so every result stays in memory until the epoch ends, or for good with
`deepcopy=False`. With decoded images or tensors, each worker grows by the size of its whole decoded share.

Example:

    rows = IterableWrapper([{"size": size} for size in range(24)]).sharding_filter()
    pipe = rows.map(numpy.zeros, input_col="size", output_col="image")

Fix:

    rows = IterableWrapper([{"size": size} for size in range(24)]).sharding_filter()
    pipe = rows.map(dict).map(numpy.zeros, input_col="size", output_col="image")

The rule sees a named `input_col` or `output_col`, and a function that runs `item[key] = ...` or
`item.update(...)` itself. It cannot see how large the results are. Small ones do no harm.
"""

from __future__ import annotations

from collections.abc import Iterator

from safeloader.graph.callables import data_of
from safeloader.graph.flow import Step
from safeloader.graph.plan import Plan
from safeloader.linting.analysis import function_edits_item, keeps_objects, writes_named_column
from safeloader.linting.findings import Problem

SEVERITY = "advice"
_SMALL_RESULTS = (bool, float, int, len, str)


def check(plan: Plan) -> Iterator[Problem]:
    reported: set[Step] = set()
    for step, source in plan.flow.nearest_before(_holds_dicts, through=keeps_objects).items():
        if source in reported or any(step.setting("fn") is each for each in _SMALL_RESULTS):
            continue
        if writes_named_column(step) or function_edits_item(step):
            reported.add(source)
            yield Problem(
                step,
                f"{step.label} stores its results in the dicts that {source.label} holds, so they are not "
                "freed, and memory grows through the epoch",
                f"if the results are large, add .map(dict) before {step.label}, or return a new dict",
            )


def _holds_dicts(step: Step) -> bool:
    items = data_of(step.pipe)
    return type(items) in (list, tuple) and bool(items) and issubclass(type(items[0]), dict)
