"""Find the samples in an item, and reduce each to a digest.

Workers end their batches at other samples than a serial pass does, so batches are taken apart. A collate
function may pad, pack or reduce, which cannot be undone. The functions after a `batch` are therefore made to
carry its samples along beside their result.
"""

from __future__ import annotations

import contextlib
import copy
import reprlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataChunk

from safeloader.engine.digests import full_digest
from safeloader.engine.skips import Skipped
from safeloader.errors import ConfigError
from safeloader.graph.callables import names_in, reachable_functions
from safeloader.graph.flow import Flow, Step, has_role
from safeloader.graph.spec import Role
from safeloader.graph.table import spec_of
from safeloader.isolation.arrays import is_array

_SHOWN_VALUES = 4
_LABEL_LENGTH = 120
_LABELLED = 128  # The first samples are described, in case they turn out to be examples.
MAIN_PROCESS = -1  # In place of a worker's number.


@dataclass
class Delivery:
    """What one rank got in one epoch, or the next part of that."""

    digests: array[int] = field(default_factory=lambda: array("q"))  # One for each sample.
    sizes: array[int] = field(default_factory=lambda: array("i"))  # The number of samples in each item.
    workers: array[int] = field(default_factory=lambda: array("h"))  # Who supplied each item.
    labels: dict[int, str] = field(default_factory=dict)  # Descriptions of a few samples, by their digests.
    stages: dict[int, Delivery] = field(default_factory=dict)  # What each step gave, if there were taps.
    dropped: int = 0  # Samples that taps recorded and then left out, as `drop_last` would.
    limited: bool = False  # The limit ended the epoch.
    random: bool = False  # Random numbers may have decided which samples came.
    skipped: tuple[Skipped, ...] = ()  # What `max_skipped` left out.
    state: bytes | None = None  # The loader's and the global generators', if the pass was to save them.

    def add(self, digests: list[int], labels: dict[int, str], worker: int) -> None:
        """Note one item."""
        self.digests.extend(digests)
        self.sizes.append(len(digests))
        self.workers.append(worker)
        self.labels.update(labels)

    def extend(self, more: Delivery) -> None:
        self.digests += more.digests
        self.sizes += more.sizes
        self.workers += more.workers
        self.labels.update(more.labels)
        self.stages, self.dropped, self.state = more.stages, more.dropped, self.state or more.state
        self.limited, self.random, self.skipped = more.limited, more.random, more.skipped

    def at(self, steps: Iterable[int]) -> Delivery:
        """What these steps gave, in place of what the loader delivered."""
        together = Delivery()
        for step in sorted(steps):
            together.extend(self.stages.get(step, Delivery()))
        return replace(together, limited=self.limited, random=self.random, skipped=self.skipped)


Epoch = list[Delivery]  # One for each rank.


@dataclass
class Digester:
    """Gives the digests of the samples in an item, and descriptions of a few."""

    split: Splitter
    key: Callable[[Any], Any] | None
    key_may_fail: bool  # The samples may have another form here than the one that the key was written for.
    wanted: set[int]  # Digests whose samples are still to be described.
    count: int = 0

    def __call__(self, item: Any) -> tuple[list[int], dict[int, str]]:
        digests, labels = [], {}
        for identity in map(self._identify, self.split(item)):
            digests.append(digest := full_digest(identity))
            self.count += 1
            if self.count <= _LABELLED or digest in self.wanted:
                self.wanted.discard(digest)
                with contextlib.suppress(Exception):  # An example is not worth failing for.
                    labels[digest] = label_of(identity)
        return digests, labels

    def _identify(self, sample: Any) -> Any:
        try:
            return sample if self.key is None else self.key(sample)
        except Exception as error:
            if self.key_may_fail:
                return sample
            raise ConfigError(
                f"key= raised {type(error).__name__} for the sample {label_of(sample)}. It gets one sample, "
                "as it is before any batch or collate."
            ) from error


def as_tensor(values: array[int]) -> Tensor:
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize]
    return torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype, device="cpu")


def digests_in(epoch: Iterable[Delivery]) -> Tensor:
    return torch.cat([as_tensor(delivery.digests) for delivery in epoch])


def label_of(sample: object) -> str:
    """A short description, for a report's examples."""
    text = " ".join(_Labels().repr(sample).split())
    return text if len(text) <= _LABEL_LENGTH else f"{text[: _LABEL_LENGTH - 3]}..."


class _Labels(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, bytes):
            return f"{x[:24]!r}{'...' if len(x) > 24 else ''}"
        if is_array(x) or (isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested):
            name, flat = "array" if is_array(x) else "tensor", x.reshape(-1)
            values = self.repr1(flat[:_SHOWN_VALUES].tolist() if x.ndim else x.tolist(), level)
            return f"{name}({values}, shape={tuple(x.shape)})" if x.ndim else f"{name}({values})"
        return super().repr1(x, level)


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
    """Make the functions after each batch carry its samples along.

    With `forgiving` their errors are ignored, as for a short batch that they would not see in training.
    """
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
    """The `batch` steps after the sharder whose batches reach a stage that may look into them."""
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
    """Whether it calls a function once for each item, without threads."""
    return step.spec.node in ("map", "filter")


def _looks_inside(step: Step) -> bool:
    """Whether a step might notice that its items have samples beside them."""
    if _only_calls_its_function(step):  # Its result matters only if workers may differ.
        return asks_for_its_place(step)
    return step.opaque or len(step.members) > 1 or not step.spec.ignores_content


def _samples_in(item: Any) -> list[Any] | None:
    """The samples of a batch, or None if `item` is one sample."""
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
    """Shallow copies, because a collate function often pops or replaces the fields of its samples."""
    return [copy.copy(sample) if isinstance(sample, dict | list) else sample for sample in samples]
