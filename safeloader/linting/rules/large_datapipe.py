"""The pipeline holds more than 256 MB, which the loader copies.

The copy keeps loaders from affecting one another, and doubles that memory. What is passed in `share=` is
not copied, and neither is a read-only array or memory map.

Example:

    table = numpy.zeros((300, 2**20), dtype="uint8")
    pipe = SequenceWrapper(table, deepcopy=False).to_iter_datapipe().sharding_filter()

Fix:

    table = numpy.zeros((300, 2**20), dtype="uint8")
    table.flags.writeable = False
    pipe = SequenceWrapper(table, deepcopy=False).to_iter_datapipe().sharding_filter()

The size of a long collection is estimated from a sample of its items.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from safeloader.datasets.handles import Handle
from safeloader.graph.flow import Step
from safeloader.graph.plan import Loader, Plan
from safeloader.isolation.arrays import is_array, is_read_only, root_of
from safeloader.linting.findings import Problem

SEVERITY = "warning"
_MEGABYTE = 2**20
_LIMIT = 256 * _MEGABYTE


def check(plan: Plan) -> Iterator[Problem]:
    if plan.loader is Loader.CLASSIC:  # It makes no copy.
        return
    counted: set[object] = {_buffer_of(each)[0] for each in plan.share}
    shared = {id(each) for each in plan.share}
    for stage in plan.flow.graph.stages:  # The data of from_dataset is never copied.
        shared |= {id(each) for each in vars(stage.pipe).values() if isinstance(each, Handle)}
    sizes: dict[tuple[Step, str], float] = defaultdict(float)
    for step in plan.flow.steps:
        if id(step.pipe) in shared:
            continue
        for held in step.parts(into_functions=False, skip=shared):
            key, size = _buffer_of(held.value)
            if key not in counted:
                counted.add(key)
                sizes[step, re.split(r"[.[]", held.path)[0]] += size * held.weight
    if (total := sum(sizes.values())) > _LIMIT:
        (step, attribute), most = max(sizes.items(), key=lambda entry: entry[1])
        yield Problem(
            step,
            f"the loader copies about {total / _MEGABYTE:,.0f} MB, of which {step.name}.{attribute} holds "
            f"{most / _MEGABYTE:,.0f} MB",
            "if nothing changes it, pass that object to SafeDataLoader2 in share=[...]",
        )


def _buffer_of(value: Any) -> tuple[object, int]:
    """The memory behind a value, which its views have in common, and the bytes that a copy takes."""
    kind = type(value)
    if is_array(value):
        return id(root_of(value)), 0 if is_read_only(value) else value.nbytes
    if issubclass(kind, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
        storage = value.untyped_storage()
        return (storage.device, storage.data_ptr()), storage.nbytes()
    # Any other class may have a __sizeof__ of the user's.
    return id(value), sys.getsizeof(value) if kind.__module__ in ("builtins", "array", "collections") else 64
