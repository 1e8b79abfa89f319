"""Take batches apart, so that the place of a batch's edge is no fault.

A collate function may pad, pack or reduce, which cannot be undone. So the functions that follow a `batch`
are made to carry its samples along beside their result.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import DataChunk

from safeloader.plan.callables import names_in, reachable_functions
from safeloader.plan.flow import Flow, Step, has_role
from safeloader.stages import Role, spec_of


@dataclass(frozen=True)
class _WithSamples:
    """What a function made of a batch."""

    samples: list[Any]
    value: Any


@dataclass(frozen=True)
class Splitter:
    """Gives the samples in what one step yields."""

    batched: bool  # A batch or collate comes before it.
    plain_lists: bool  # Its batches are not marked as DataChunks.

    def __call__(self, item: Any) -> list[Any]:
        samples = _samples_in(item) if self.batched else None
        if samples is None:
            return list(item) if self.plain_lists and isinstance(item, list | tuple) else [item]
        return samples


def splitter_for(flow: Flow, step: Step) -> Splitter:
    def keeps_form(each: Step) -> bool:
        return each.role not in (Role.UNBATCH, Role.EXPAND, Role.GROUP, Role.ZIP, Role.NUMBER)

    is_batch = has_role(Role.BATCH, Role.COLLATE)
    nearest = (
        step if is_batch(step) else keeps_form(step) and flow.nearest_before(is_batch, keeps_form).get(step)
    )
    return Splitter(
        batched=bool(is_batch(step)) or step in flow.nearest_before(is_batch),
        plain_lists=bool(nearest and nearest.role is Role.BATCH and _makes_plain_lists(nearest)),
    )


def keep_samples(flow: Flow, *, forgiving: bool) -> None:
    """Edit the stages in place. `forgiving`: a function may fail, as on a short batch that it never sees."""
    inspected = flow.nearest_after(_looks_inside)
    for step in flow.steps:
        attribute = step.spec.function if _only_calls_its_function(step) else None
        if attribute is None or step in inspected or _looks_inside(step) or len(step.members) > 1:
            continue
        split = splitter_for(flow, step.inputs[0])
        if step.role is Role.COLLATE:
            split = Splitter(batched=True, plain_lists=True)
        if split.batched:
            vars(step.pipe).update(
                {attribute: _KeepSamples(vars(step.pipe)[attribute]).of(step.pipe, split, forgiving)},
                input_col=None,
                output_col=None,
            )


def unreadable_batches(flow: Flow) -> list[Step]:
    """The batches whose edges move with the sharding, and that reach a stage which may act on them."""
    hidden = flow.nearest_after(lambda step: step.role is Role.FILTER or _looks_inside(step))
    sharded_later = flow.nearest_after(has_role(Role.SHARD, Role.DISPATCH))
    return [
        step
        for step in flow.with_role(Role.BATCH)
        if step in hidden and step not in sharded_later and step.setting("batch_size")
        if hidden[step].role is not Role.UNBATCH or hidden[step] not in step.consumers
    ]


def asks_for_its_place(step: Step) -> bool:
    """Whether the user's code in a step looks up its worker or its rank."""
    return any({"get_worker_info", "get_rank"} & names_in(each) for each in reachable_functions(step.pipe))


def _makes_plain_lists(batcher: Step) -> bool:
    return batcher.setting("wrapper_class") is not DataChunk


def _only_calls_its_function(step: Step) -> bool:
    """Once for each item, and in the thread that reads it."""
    return step.spec.node in ("map", "filter")


def _looks_inside(step: Step) -> bool:
    """Whether a step might notice that its items have samples beside them."""
    if _only_calls_its_function(step):  # Its result matters only if workers may differ.
        return asks_for_its_place(step)
    return step.opaque or len(step.members) > 1 or not step.spec.ignores_content


def _samples_in(item: Any) -> list[Any] | None:
    """None if `item` is one sample."""
    if isinstance(item, _WithSamples):
        return item.samples
    if isinstance(item, DataChunk):
        return list(chain.from_iterable(map(Splitter(batched=True, plain_lists=False), item)))
    if type(item) is not tuple:
        return None
    columns = [_samples_in(part) for part in item]  # Of a zip, or of an enumerate.
    sizes = {len(column) for column in columns if column is not None}
    if len(sizes) != 1:
        return None
    size = sizes.pop()
    filled = [[part] * size if column is None else column for part, column in zip(item, columns, strict=True)]
    return list(zip(*filled, strict=True))


def _value_of(item: Any) -> Any:
    """The item as it would be with no samples beside it."""
    if isinstance(item, _WithSamples):
        return item.value
    if type(item) in (tuple, DataChunk):
        return type(item)(map(_value_of, item))
    return item


class _KeepSamples(partial[Any]):
    """Stands for the function of a map, collate or filter, and runs the stage as it was on one item.

    It is a `partial` so that messages about the stage still name the function.
    """

    def of(self, stage: Any, split: Splitter, forgiving: bool) -> _KeepSamples:
        self._class, self._settings = type(stage), {**vars(stage), "datapipe": None}
        self._split, self._filters = split, spec_of(stage).role is Role.FILTER
        self._forgiving = forgiving
        return self

    def __call__(self, item: Any) -> Any:
        samples = self._split(item)
        if len(samples) == 1 and samples[0] is item:  # The batches were taken apart again on the way.
            results = self._run(item)
            return bool(results) if self._filters else results[0]
        samples = _snapshots(samples)
        try:
            results = self._run(_value_of(item))
        except Exception:
            if not self._forgiving:
                raise
            results = [None]
        return bool(results) if self._filters else _WithSamples(samples, results[0])

    def _run(self, item: Any) -> list[Any]:
        stage = object.__new__(self._class)
        vars(stage).update(self._settings, datapipe=[item])
        return [result for result in stage]  # noqa: C416 (`list` would ask the stage for its length)


def _snapshots(samples: Iterable[Any]) -> list[Any]:
    """A collate function often pops or replaces the fields of the samples that it is given."""
    return [copy.copy(sample) if isinstance(sample, dict | list) else sample for sample in samples]
