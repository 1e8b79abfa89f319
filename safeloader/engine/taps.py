"""Sample the items of the stages that choose samples, for the three rules that are checked at run time.

Every stream samples the same positions: all the first ones, and then a share. Nothing is read only to be
sampled. `runtime/comparison.py` compares the reports of different streams.
"""

from __future__ import annotations

import os
import reprlib
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, islice, repeat
from numbers import Integral
from operator import length_hint
from typing import Any, NamedTuple

from safeloader.engine import digests
from safeloader.engine.buffered import Expanding
from safeloader.engine.digests import Kind, Summary, Verdict
from safeloader.engine.node import Context, Node, State, Wrapper
from safeloader.graph.callables import data_of
from safeloader.graph.comparing import Check, divided_later, division_of, holds_roots
from safeloader.graph.model import Stage
from safeloader.graph.plan import Axis
from safeloader.graph.spec import Role
from safeloader.isolation.arrays import is_array
from safeloader.rng import SharedGenerators, derived_seed
from safeloader.storage.listings import names_in
from safeloader.upstream.stages import is_shuffling, seed_of

HEAD = 128  # Items of a compared stage that are all sampled.
_LONGEST_STRIDE = 509  # A prime, so that the samples do not keep falling on one place in a record.
_SAMPLES_PER_REPORT = 8
_IN_ANY_ORDER = 8192  # Items that can be compared without their order, for which each has to be sampled.
_PERHAPS_SHUFFLED = 2048  # The same, for a stage that no built-in shuffle comes before.
_KEY_FIELDS = 3
_FIRST_PASSES, _PASS_STRIDE = 8, 61
_NAMED = 1000
# Built-in stages that decide the order without reading their items, and the settings by which they do.
_ORDERING = (Role.SHUFFLE, Role.BATCH, Role.LIMIT, Role.CYCLE, Role.SPLIT)
_SETTINGS = ("buffer_size", "_enabled", "batch_size", "drop_last", "limit", "count", "norm_weights")
_END = object()

_VIEW = reprlib.Repr()
_VIEW.maxstring = _VIEW.maxother = 60
_VIEW.maxlevel = 2


@dataclass(frozen=True)
class Peers:
    """What a stream is told of the other streams of its epoch."""

    seed: str  # The same in all of them.
    replicated: Axis  # The axes along which other streams run the same stages.
    has_hooks: bool = False
    in_thread: bool = False  # The whole stream runs beside the training script.
    number: int = 0  # The stream's own, among those of all ranks.
    spans_ranks: bool = False  # The other workers' streams may be on other ranks, as under `num_streams`.
    role: str = "main"  # Or "worker", or "dispatcher", whose generators are the same on all ranks already.


class Sampled(NamedTuple):
    """What one stream has seen of a stage, up to a position that the others report too."""

    stage: int
    label: str
    check: Check
    pass_number: int
    count: int  # type: ignore[assignment]
    ended: bool
    summary: Summary
    inputs: tuple[Summary, ...]  # They show whether the stage was given noisy items.
    whole: int | None  # Equal only for copies of the same varied items, in any order.
    keys: tuple[tuple[int, list[int]], ...]  # Fields that tell the first items apart: index and values.
    example: str


class Known(NamedTuple):
    """Something that streams must have in common, and that is known before their first item."""

    stage: int
    label: str
    axes: Axis
    what: str  # "list", "shares", "seed" or "stages".
    digest: str  # That of a list begins with its length.
    entries: tuple[str, ...] = ()  # The first ones of a list.


class Sampler:
    """The samples of one stage's items in an epoch. Call `begin_pass`, and read the pass through `watch`."""

    def __init__(self, executor: Context, stage: Stage, label: str, check: Check) -> None:
        self.check = check
        self.inputs: list[Sampler] = []
        self.summary = Summary()
        self.part_of: Callable[[Any], Any] = lambda item: item  # What is compared of an item.
        self.generators = SharedGenerators() if check.shares_generators else None
        self._executor, self._stage, self._label = executor, stage, label
        self._pass_number = -1
        self._countdown = repeat(True, sys.maxsize)
        self._samples = 0
        self._whole: int | None = 0
        self._head: list[list[tuple[Kind, int]]] = []
        self._has_keys = False
        self._example = ""
        # As of its last sample, in one value, because another thread may ask for it.
        self._latest: tuple[int, Summary, list[Summary]] | None = None
        self._early: Any = None  # Its evidence as of its first few items.
        self._expected: dict[tuple[int, int], Any] = {}  # The saved run's evidence, by pass and position.

    @property
    def count(self) -> int:
        """The items of this pass so far."""
        return sys.maxsize - length_hint(self._countdown)

    def begin_pass(self) -> None:
        self._pass_number += 1
        self._countdown, self.summary = repeat(True, sys.maxsize), Summary()
        self._samples, self._whole, self._head = 0, 0, []
        if self.generators and (peers := self._executor.peers):
            self.generators.begin_pass(derived_seed(peers.seed, self._stage.key, self._pass_number))

    def watch(self, items: Iterator[Any]) -> Iterator[Any]:
        """The rest of the pass. No Python runs here for the items between two samples."""
        return chain.from_iterable(self.runs(items))

    def runs(self, items: Iterator[Any]) -> Generator[Iterable[Any], None, None]:
        source = compress(chain(items), self._countdown)
        if self._pass_number >= _FIRST_PASSES and self._pass_number % _PASS_STRIDE:
            yield source
            return
        while True:
            if gap := self._next_position() - self.count - 1:
                yield islice(source, gap)
            if (item := next(source, _END)) is _END:
                break
            self._sample(item)
            last, item = [item], None  # It may be large, so only its reader keeps it.
            yield map(list.pop, [last])
        self._report(ended=True)

    def state_dict(self) -> Any:
        generators = self.generators and self.generators.state_dict()
        sampled = self.summary.plain(), self._samples, self._whole, self._early
        return self._pass_number, self.count, *sampled, generators

    def load_state_dict(self, state: Any) -> None:
        self._pass_number, count, summary, self._samples, self._whole, self._early, generators = state
        self._countdown = repeat(True, sys.maxsize - count)
        self.summary = Summary.from_plain(summary).without_folders()
        self._latest = None
        if self.generators and generators:
            self.generators.load_state_dict(generators)

    def evidence(self) -> list[Any]:
        """What a resume has to find when it comes to the same positions."""
        if self.check.only_for_reader:
            return []
        latest = self._latest and _as_evidence(*self._latest)
        return list(filter(None, [latest] if self._early == latest else [self._early, latest]))

    def expect(self, evidence: list[Any]) -> None:
        self._expected |= {(each[0], each[1][0]): each for each in evidence}

    def _next_position(self) -> int:
        last, check = self.summary.position, self.check
        all_sampled = _IN_ANY_ORDER if check.in_any_order else _PERHAPS_SHUFFLED if check.distinct else 0
        if self._pass_number == 0 and last < all_sampled:
            return last + 1
        is_thorough = self._pass_number == 0 and check.is_thorough
        return last + min(last // (HEAD // 2 if is_thorough else 8) | 1, _LONGEST_STRIDE)

    def _sample(self, item: Any) -> None:
        check, position = self.check, self.count
        parts = [] if check.by_counts else digests.parts_of(self.part_of(item))
        counts = [(Kind.TEXT, each.count) for each in self.inputs] if check.by_counts else []
        values = counts or digests.fields_of(parts)
        self.summary = self.summary.with_item(position, values)
        self._samples += 1
        if check.distinct and self._whole is not None:
            digest = digests.whole_digest(parts)
            self._whole = None if digest is None else self._whole + digest
        is_compared = check.same or check.distinct
        if is_compared and self._pass_number == 0 and len(self._head) == position - 1 < HEAD:
            self._head.append(values)
        self._latest = self._pass_number, self.summary, [each.summary for each in self.inputs]
        if (self._pass_number, position) == (0, 2 * _SAMPLES_PER_REPORT):
            self._early = _as_evidence(*self._latest)
        if saved := self._expected.pop((self._pass_number, position), None):
            self._check_resume(*saved[1:])
        if is_compared and not self._samples % _SAMPLES_PER_REPORT:
            self._example = f"item {position} is {_VIEW.repr(item)}"
            self._report(ended=False)

    def _check_resume(self, summary: Any, inputs: list[Any]) -> None:
        if self._executor.skips.met_mended:  # The saved checksums include that sample as it was.
            return
        saved, now = Summary.from_plain(summary), tuple(each.summary for each in self.inputs)
        only = trusted_fields(self.summary, now, tuple(map(Summary.from_plain, inputs)), self.check)
        executor = self._executor
        if executor.draws_from_script:  # Its draws in between change any noise from those generators.
            exact = {index for index, each in enumerate(saved.fields) if each.kind != Kind.SIGNAL}
            only = exact if only is None else exact & only
        if digests.compare(saved, self.summary, is_last=True, only=only) is Verdict.DIFFERENT:
            executor.on_other_samples(f"{self._label} gives other samples than it did in the saved run")

    def _report(self, *, ended: bool) -> None:
        check, summary = self.check, self.summary
        if not (check.same or check.distinct):
            return
        keys: tuple[tuple[int, list[int]], ...] = ()
        if self._head and (ended or len(self._head) == HEAD):
            keys, self._head = _keys_of(self._head, summary), []
            self._has_keys = any(each.step for each in summary.fields) or bool(keys)
        if ended and self._has_keys and summary.position == self.count:  # The stage may shuffle by itself.
            check = replace(check, in_any_order=True)
        is_complete = not check.in_any_order or (ended and summary.position == self.count)
        whole = self._whole if is_complete and any(each.varies for each in summary.fields) else None
        inputs = tuple(each.summary for each in self.inputs)
        place, keys = (self._pass_number, self.count, ended), keys if check.same else ()
        self._executor.on_sampled(
            Sampled(
                self._stage.index, self._label, check, *place, summary, inputs, whole, keys, self._example
            )
        )


def _as_evidence(pass_number: int, summary: Summary, inputs: list[Summary]) -> Any:
    return pass_number, summary.plain(), [each.plain() for each in inputs]


def trusted_fields(
    summary: Summary, inputs: tuple[Summary, ...], other_inputs: tuple[Summary, ...], check: Check
) -> set[int] | None:
    """None unless the stage was given noisy items. Then only the fields that it passes on can be judged."""
    if check.by_keys:
        return set()
    pairs = list(zip(inputs, other_inputs, strict=False))
    if check.by_counts or all(ours.matches(theirs) for ours, theirs in pairs):
        return None
    ours, theirs = pairs[0]
    is_alike = (
        len(pairs) == 1 and len(ours.fields) == len(summary.fields) and ours.position == theirs.position
    )
    return digests.agreeing(ours, theirs) if is_alike else set()


def _keys_of(head: list[list[tuple[Kind, int]]], summary: Summary) -> tuple[tuple[int, list[int]], ...]:
    """The first few fields whose values all differ, apart from any that counts positions."""
    columns = enumerate([value for _, value in column] for column in zip(*head, strict=False))
    keys = (each for each in columns if len(set(each[1])) == len(head) and not summary.fields[each[0]].step)
    return tuple(islice(keys, _KEY_FIELDS))


class Tap(Wrapper):
    """Stands after a stage, samples its items, and runs it under any shared generators."""

    def __init__(self, inner: Node, check: Check) -> None:
        super().__init__(inner.stage, [inner], inner.executor)
        self.sampler = Sampler(inner.executor, inner.stage, inner.label, check)
        self.sampler.part_of = getattr(inner, "sampled_part", self.sampler.part_of)
        self.reader_generators: list[SharedGenerators] = []  # Of the stages that read this one.
        # Such a node makes checkpoints between its calls, so it has to swap the generators itself.
        self.wraps_calls = not (isinstance(inner, Expanding) and self.executor.optimizes)
        if isinstance(inner, Expanding) and not self.wraps_calls:
            inner.generators = self.sampler.generators

    def open(self) -> Iterator[Any]:
        items: Iterator[Any] = chain.from_iterable(super().open())
        for generators in self.reader_generators:
            items = generators.outside(items)
        return items

    def state(self) -> State:
        state = self.sampler.state_dict()
        return {"samples": state} if state[0] >= 0 else {}

    def set_state(self, state: State) -> None:
        if "samples" in state:
            self.sampler.load_state_dict(state["samples"])

    def items(self) -> Generator[Any, Any, None]:
        if self.start() is None:
            self.sampler.begin_pass()
        inner, generators = self.inputs[0], self.sampler.generators
        open_inner = inner.open if self.executor.optimizes or inner.is_required else self._open_as_written
        if generators and self.wraps_calls:
            yield from self.sampler.runs(generators.inside(generators.call(open_inner)))
        else:
            yield from self.sampler.runs(open_inner())

    def _open_as_written(self) -> Iterator[Any]:
        return self.pipe.__class__.__iter__(self.pipe)  # type: ignore[no-any-return]


class SamplesItself:
    """A stage of ours that divides a dataset itself, and so has the dataset's samples compared itself."""

    def use_executor(self, executor: Context, stage: Stage) -> None:
        """Called as each epoch begins. The stage makes a `Sampler` of these when it needs one."""
        raise NotImplementedError


def known_up_front(executor: Context, lists: dict[int, Known | None]) -> list[Known]:
    """The stream's lists, shares, seeds and stages. `lists` keeps the slow ones from epoch to epoch."""
    graph, found = executor.graph, []
    later = divided_later(graph)
    if executor.peers and executor.peers.spans_ranks:
        later = {stage: axes and axes | Axis.RANKS for stage, axes in later.items()}
    for stage in graph.stages:
        known, axes = partial(Known, stage.index, stage.name), later[stage]
        if Axis.RANKS in division_of(stage):
            found.append(known(Axis.RANKS, "shares", str(vars(stage.pipe)["num_of_instances"])))
        elif axes and stage.spec.self_seeding and is_shuffling(stage.pipe):
            found.append(known(axes, "seed", str(seed_of(stage.pipe))))
        elif axes and stage.spec.lists_files and (listed := executor.inner_node(stage).evidence()):
            found.append(known(axes, "list", f"{listed[0]} {listed[1]}", tuple(names_in(listed)[:_NAMED])))
        elif Axis.RANKS in axes and stage.spec.listed:
            names = stage.spec.listed(stage.pipe)
            found.append(known(Axis.RANKS, "list", _digest_of(names), tuple(names[:_NAMED])))
        elif Axis.RANKS in axes and stage.spec.data and not (stage.spec.opaque or holds_roots(stage, graph)):
            if stage.index not in lists:
                lists[stage.index] = _known_list(stage)
            found += filter(None, [lists[stage.index]])
    shared = [stage for stage in graph.stages if Axis.RANKS in later[stage]]
    if shared and executor.peers:
        texts = [_text_of(each) for each in shared if each.spec.role in _ORDERING and not each.spec.opaque]
        label = f"The list of stages that run in the {executor.peers.role} process before the sharder"
        found.append(Known(0, label, Axis.RANKS, "stages", _digest_of(texts), tuple(texts)))
    return found


def _text_of(stage: Stage) -> str:
    held, names = vars(stage.pipe), (*_SETTINGS, "_seed") if stage.spec.role is Role.SPLIT else _SETTINGS
    settings = ", ".join(f"{name.lstrip('_')}={held[name]}" for name in names if name in held)
    return f"{stage.name}({settings})"


def _known_list(stage: Stage) -> Known | None:
    """The whole list of an in-memory source, without the folder that its entries share."""
    data = data_of(stage.pipe)
    known = partial(Known, stage.index, stage.name, Axis.RANKS, "list")
    if type(data) is range:
        return known(f"{len(data)} {data!r}", (repr(data),))
    is_list = isinstance(data, list | tuple | dict | set | frozenset) or (is_array(data) and data.ndim == 1)
    if not is_list or len(data) < 2:  # A single path may be a root.
        return None
    names = list(map(_name_of, data))
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (commonpath would spoil URLs)
    names = [name[start:] for name in names] if start else names
    return known(_digest_of(names), tuple(name[:60] for name in names[:_NAMED]))


def _digest_of(names: list[str]) -> str:
    checksum = zlib.crc32("\0".join(names).encode(errors="surrogatepass"))
    return f"{len(names)} {checksum}"


def _name_of(item: Any) -> str:
    """A row is known by its first text, since a label may be numbered in each host's own order."""
    if type(item) is str:
        return item
    if isinstance(item, list | tuple | dict):
        parts = islice(item.values() if isinstance(item, dict) else item, 8)
        return next((str(part) for part in parts if isinstance(part, str | os.PathLike)), "")
    return str(item) if isinstance(item, str | os.PathLike | Integral) else ""
