"""`mix`: an endless blend of named sources, in exact shares that may change at a resume."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from numbers import Integral, Real
from typing import Any, TypeVar

from safeloader.engine.node import Node, describe_origin
from safeloader.engine.nodes import register_form
from safeloader.engine.nodes.control import ALL_EMPTY, Join
from safeloader.engine.nodes.maps import guarded
from safeloader.engine.origins import Counts
from safeloader.engine.skips import SKIPPED
from safeloader.errors import ConfigError
from safeloader.graph import table
from safeloader.graph.comparing import divided_later
from safeloader.graph.model import Stage, build_graph
from safeloader.graph.spec import ENDLESS, Role, Spec
from safeloader.upstream.api import IterDataPipe

T = TypeVar("T")
# Steps of the schedule between the starts of two streams. A prime falls on every place of a short cycle.
_STREAM_STRIDE = 7919
_MOST_EMPTY_ITEMS = 100_000


def mix(
    sources: Mapping[str, IterDataPipe[T]],
    weights: Mapping[str, float],
    *,
    size: Callable[[T], float] | None = None,
) -> IterDataPipe[T]:
    """An endless pipe that takes from each source in proportion to its weight.

        texts = mix({"web": web, "code": code}, {"web": 0.8, "code": 0.2}, size=len)

    A source that ends starts its next pass. A state can be resumed with other weights and added sources.

    Args:
        sources: Pipes by name. Each has to be sharded, as `from_files` and `from_dataset` are.
        weights: A number for each name. They need not add up to 1, and a source of weight 0 is not read.
        size: Gives what an item counts for. `len` counts tokens, also in a dict that has `input_ids`.
            By default each item counts as 1.
    """
    _check_sources(sources)
    _check_weights(weights, sources)
    if size is not None and not callable(size):
        raise ConfigError(f"size must be a function, such as len, not {size!r}.")
    names = sorted(sources)  # So that the order of the mapping does not matter.
    return Mixer(
        [sources[name].cycle() for name in names], {name: float(weights[name]) for name in names}, size
    )


def _check_sources(sources: Any) -> None:
    if not (isinstance(sources, Mapping) and sources and all(type(name) is str for name in sources)):
        raise ConfigError("mix takes its sources as a dict of names and pipes, such as {'web': pipe}.")
    owners: dict[int, str] = {}
    for name, source in sources.items():
        if not isinstance(source, IterDataPipe):
            raise ConfigError(
                f"The source {name!r} is a {type(source).__name__}, and mix needs a pipe. Make one with "
                "from_files or from_dataset."
            )
        for stage in build_graph(source).stages:
            if (other := owners.setdefault(id(stage.pipe), name)) != name:
                raise ConfigError(
                    f"The sources {other!r} and {name!r} share the stage {stage.name}, but each is read at "
                    "its own pace. Build each source from its own pipe."
                )


def _check_weights(weights: Any, sources: Mapping[str, Any]) -> None:
    if not isinstance(weights, Mapping):
        raise ConfigError("mix takes its weights as a dict with the sources' names, such as {'web': 0.8}.")
    for name in (*sources, *weights):
        if name not in sources:
            raise ConfigError(f"There is a weight for {name!r}, but no source of that name.")
        if name not in weights:
            raise ConfigError(f"The source {name!r} has no weight. To leave it out, give it the weight 0.")
        if not (isinstance(weights[name], Real) and 0 <= float(weights[name]) < math.inf):
            raise ConfigError(f"The weight of {name!r} must be a number, 0 or more, not {weights[name]!r}.")
    if not any(weights.values()):
        raise ConfigError("Every weight is 0, so mix has nothing to read. Give a source a weight above 0.")


class Schedule:
    """Chooses the next source in logarithmic time, by the earliest eligible deadline.

    A source is eligible while it is not above its share. Its deadline is the total at which it would be one
    `unit`, about the largest item, below its share. Call `choose` and `count` in turn.
    """

    def __init__(self, weights: Mapping[str, float], stream: int, state: Any = None) -> None:
        whole = math.fsum(weights.values())
        self._shares = {name: weight / whole for name, weight in weights.items() if weight / whole}
        self._leads = _leads_after(stream * _STREAM_STRIDE, self._shares)
        self._total: float
        self._unit: float
        self._total, self._unit, used = state or (0, 0, {})
        self._used = dict.fromkeys(self._shares, 0) | used
        self._empty_items = 0
        self._sort()

    def state(self) -> Any:
        return self._total, self._unit, {name: used for name, used in self._used.items() if used}

    def choose(self) -> str:
        waiting, eligible = self._waiting, self._eligible
        # Rounding may leave every source a little above its share.
        while waiting and (waiting[0][0] <= self._total or not eligible):
            start, name = heappop(waiting)
            heappush(eligible, (start + self._terms[name][2], name))
        return heappop(eligible)[1]

    def count(self, name: str, size: float) -> None:
        used = self._used[name] = self._used[name] + size
        self._total += size
        self._empty_items = 0 if size else self._empty_items + 1
        if size > 2 * self._unit:
            self._unit = size
            self._sort()
        elif self._empty_items < _MOST_EMPTY_ITEMS:
            lead, share, _ = self._terms[name]
            heappush(self._waiting, ((used + lead) / share, name))
        else:
            raise ConfigError(
                f"The source {name!r} cannot reach its share: {_MOST_EMPTY_ITEMS:,} items in a row had the "
                "size 0. Check its data, and the size argument of mix."
            )

    def _sort(self) -> None:
        """The heaps follow from `state()` alone, so a resumed schedule makes the same choices."""
        unit = self._unit or 1
        self._terms = {
            name: (self._leads[name] * unit, share, unit / share) for name, share in self._shares.items()
        }
        self._eligible: list[tuple[float, str]] = []
        self._waiting = [
            ((self._used[name] + lead) / share, name) for name, (lead, share, _) in self._terms.items()
        ]
        heapify(self._waiting)


def _leads_after(steps: int, shares: Mapping[str, float]) -> dict[str, float]:
    """How far each source is above its share once `steps` items have been dealt by largest remainder."""
    remainders = {name: share * steps % 1 for name, share in shares.items()}
    rounded_up = round(math.fsum(remainders.values()))
    ranked = sorted(remainders, key=remainders.__getitem__, reverse=True)
    return {name: (place < rounded_up) - remainders[name] for place, name in enumerate(ranked)}


class Mixer(IterDataPipe[T]):
    """The stage of `mix`. This `__iter__` serves other loaders, and ours runs `Mixing`."""

    def __init__(self, cycles: Sequence[Any], weights: dict[str, float], size: Any) -> None:
        self.datapipes = list(cycles)
        self.weights_by_name = weights  # Not named as the argument, which keeps it out of the fingerprint.
        self.size = size

    def __iter__(self) -> Iterator[T]:
        schedule = Schedule(self.weights_by_name, 0)
        sources = {name: _passes(name, cycle.source_datapipe) for name, cycle in self.named().items()}
        while True:
            name = schedule.choose()
            item = next(sources[name])
            schedule.count(name, self.size_of(item))
            yield item

    def named(self) -> dict[str, Any]:
        return dict(zip(self.weights_by_name, self.datapipes, strict=True))

    def size_of(self, item: Any) -> float:
        if self.size is None:
            return 1
        if self.size is len and hasattr(item, "keys"):
            if "input_ids" not in item:
                raise ConfigError(
                    f"size=len would count the fields of a dict, which are {list(item)}. Tokenize before "
                    "mix, or pass a function that measures the right field."
                )
            item = item["input_ids"]
        size = self.size(item)
        if type(size) is not int:  # A state holds plain numbers, and this may be NumPy's or a tensor.
            size = int(size) if isinstance(size, Integral) else float(size)
        if not 0 <= size < math.inf:
            raise ConfigError(f"The size function of mix must give a number, 0 or more, and it gave {size}.")
        return size


def _passes(name: str, source: Any) -> Iterator[Any]:
    while True:
        is_empty = True
        for item in source:
            is_empty = False
            yield item
        if is_empty:
            raise _no_samples(name)


def _no_samples(name: str) -> ConfigError:
    return ConfigError(
        f"The source {name!r} of mix has a weight, but no sample for this stream. Each worker of each rank, "
        "or each of num_streams, needs some. Check its files and filters, use fewer streams, or give it the "
        "weight 0."
    )


class Mixing(Join):
    """`Mixer`. Its position is the schedule, and the number of times that the weights have changed.

    The loader's state says after which of the stream's items the weights changed. A resume calls
    `change_weights` there. That notes how many items the mix had given, and each later mark holds those
    counts, so that a stage which reads its buffer again gets the same items.
    """

    is_required = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._weights = [self.pipe.weights_by_name]  # Any earlier ones come first.
        self._sources = dict(zip(self.pipe.weights_by_name, self.inputs, strict=True))
        self._given = 0
        self._counts: dict[str, list[Any]] = {}  # Each source's items, size and finished passes.
        self._unreported: set[str] = set()
        self._changes: list[int] = []  # The items that it had given at each change of weights.
        self._next_change = math.inf
        executor = self.executor
        # A new pass derives its seed from the last, since a draw would depend on the other sources.
        executor.reshuffles.shared.update(executor.graph.before(self.stage))
        # A later sharder needs the same order in every stream.
        is_own = executor.peers and not divided_later(executor.graph)[self.stage]
        self._stream = executor.peers.number if executor.peers and is_own else 0

    @classmethod
    def reads(cls, stage: Stage) -> bool:
        return True

    def position(self) -> Any:
        return self._changed, self._schedule.state()

    def counted(self) -> tuple[tuple[Any, Any], ...]:
        return ((self.key, self._given),)

    def keep(self) -> Any:
        return {name: tuple(counts) for name, counts in self._counts.items()} or None

    def load(self, kept: Any) -> None:
        self._counts = {name: list(counts) for name, counts in kept.items()}
        self._given = sum(counts[0] for counts in kept.values())
        self._unreported.update(kept)

    def evidence(self) -> Any:
        return tuple(self._changes) or None

    def follow(self, earlier: Iterable[tuple[int, Any]], evidence: Mapping[int, Any]) -> None:
        """Take the earlier weights of all mixes, and the evidence in the stream's mark."""
        self._weights[:-1] = [each.get(str(self.key), self._weights[-1]) for _, each in earlier]
        self._changes = list(evidence.get(self.key, ()))

    def change_weights(self, number: int) -> None:
        """Go on with the next weights, unless the mark has said already where that change comes."""
        executor: Any = self.executor
        later = executor.graph.after(self.stage)
        for thread in executor.threads_before(executor.output):
            if thread.stage in later:  # Otherwise the change would depend on how far it had got.
                thread.fill(always=True)
        for stage in later & executor.taps.keys():  # The saved run had read on, under the old weights.
            executor.taps[stage].sampler.expect([])
        if number == len(self._changes):
            self._changes.append(self._given)
            self._next_change = min(self._next_change, self._given)

    def news(self) -> Counts:
        """The counts that have changed since the last call."""
        names, found = self._unreported, {}
        while names:
            name = names.pop()
            found[self.key, name] = tuple(self._counts[name])
        return found

    def items(self) -> Generator[Any, Any, None]:
        self._use_weights(*(self.start() or (0, None)))
        size_of = None if self.pipe.size is None else guarded(self, self.pipe.size_of)
        opened: dict[str, tuple[Node, Iterator[Any], Any, list[Any]]] = {}
        while True:
            while self._given >= self._next_change:
                self._use_weights(self._changed + 1, None)
            name = self._schedule.choose()
            self._current, source, cycle, counts = opened.get(name) or opened.setdefault(
                name, self._open(name)
            )
            try:
                item = next(source)
            except (StopIteration, ConfigError) as error:
                if isinstance(error, ConfigError) and error.args != (ALL_EMPTY,):
                    raise
                raise _no_samples(name) from None
            try:
                size = size_of(item) if size_of else 1
            except Exception as error:
                self.blame(error, item)
                raise
            if size is SKIPPED:
                self._schedule.count(name, 0)
                continue
            self._schedule.count(name, size)
            self._given += 1
            counts[0] += 1
            counts[1] += size
            counts[2] = cycle.count
            self._unreported.add(name)
            yield item

    def origin_of(self, item: Any) -> str:
        name = next(name for name, node in self._sources.items() if node is self._current)
        return f"the source {name!r}" + (f", {describe_origin(self.origin)}" if self.origin else "")

    def _open(self, name: str) -> tuple[Node, Iterator[Any], Any, list[Any]]:
        node = self._sources[name]
        return node, node.open(), self.executor.inner_node(node.stage), self._counts.setdefault(name, [0] * 3)

    def _use_weights(self, changed: int, state: Any) -> None:
        self._changed, self._schedule = changed, Schedule(self._weights[changed], self._stream, state)
        self._next_change = self._changes[changed] if changed < len(self._changes) else math.inf


register_form("mix", Mixing)
table.register(
    Spec(Mixer, "mix", Role.INTERLEAVE, lambda pipe, lengths: ENDLESS, node="mix", named_inputs=Mixer.named)
)
