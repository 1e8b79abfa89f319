"""Nodes that decide which items go on without looking into them, and those that join several inputs."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any

from safeloader.engine.buffered import Expanding
from safeloader.engine.node import Node
from safeloader.engine.nodes.sources import Wrapped
from safeloader.errors import ConfigError
from safeloader.graph.model import Stage
from safeloader.rng import set_state, state_of
from safeloader.upstream.api import IterDataPipe, iter_pipes

_W = iter_pipes.IterableWrapper
# A random filter can empty a pass by chance, which is likelier once another pass has had items.
_MOST_EMPTY_AT_FIRST, _MOST_EMPTY = 8, 1000
ALL_EMPTY = (
    "cycle() has nothing to repeat: what comes before it gives no item on any worker or rank. Check the "
    "source's paths, and any filter before cycle()."
)


class Shard(Node):
    """`sharding_filter`. It waits just after an item of its own, so it needs no count."""

    @staticmethod
    def examples() -> list[Any]:
        pipes = [_W(range(8)).sharding_filter() for _ in range(3)]
        for index, pipe in enumerate(pipes[1:], 1):
            pipe.apply_sharding(3, index)
        return pipes

    def items(self) -> Generator[Any, Any, None]:
        resumed, shards = self.start(), self.pipe.num_of_instances
        first = shards - 1 if resumed else self.pipe.instance_id
        if type(source := self.inputs[0]) is Wrapped:
            yield from source.open_share(first, shards)
        else:
            yield from islice(source.open(), first, None, shards)


class Counting(Node):
    """A node whose position is one count."""

    count = 0

    def position(self) -> Any:
        return self.count


class Header(Counting):
    """`header`. Like torchdata's, it reads one item more than it yields."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W(range(4)).header(limit) for limit in (None, 0, 2, 4, 5)]

    def items(self) -> Generator[Any, Any, None]:
        done, pipe = self.start() or 0, self.pipe
        for self.count, item in enumerate(self.inputs[0].open(), done + 1):
            if pipe.limit is not None and self.count > pipe.limit:
                return
            yield item


class Enumerate(Counting):
    """`enumerate`."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W("ab").enumerate(), _W("ab").enumerate(5)]

    def items(self) -> Generator[Any, Any, None]:
        last = self.start()
        first = self.pipe.starting_index if last is None else last + 1
        for self.count, item in enumerate(self.inputs[0].open(), first):
            yield self.count, item


class Cycle(Counting):
    """`cycle`, which ends where torchdata's would spin for ever on an empty input."""

    is_required = True

    @staticmethod
    def examples() -> list[Any]:
        return [_W("ab").cycle(count) for count in (0, 1, 3)]

    def items(self) -> Generator[Any, Any, None]:
        position, is_endless = self.start(), self.pipe.count is None
        self.count, had_items, empty_passes = position or 0, position is not None, 0
        while is_endless or self.count < self.pipe.count:
            items = self.open_input()
            empty_passes += 1
            for item in items:
                had_items, empty_passes = True, 0
                yield item
                del item  # It may be large.
                yield from items
                break
            self.count += 1
            if empty_passes >= (_MOST_EMPTY_AT_FIRST if is_endless and not had_items else _MOST_EMPTY):
                if is_endless and self.executor.options.is_only_stream:
                    raise ConfigError(ALL_EMPTY)
                return  # Other streams may have items. The loader raises if none has.


class Join(Node):
    """Its origin is that of the input that it read last."""

    sets_origin = True
    _current: Node | None = None

    @classmethod
    def reads(cls, stage: Stage) -> bool:
        settings = vars(stage.pipe)
        sources = settings.get("datapipes") or [pipe for pipe, _ in settings.get("pipes_and_weights", ())]
        pipes = [each.pipe for each in stage.inputs if isinstance(each.pipe, IterDataPipe)]
        return len(pipes) == len(sources) > 0

    @property
    def origin(self) -> Any:
        source = self._current and self._current.origin_source
        return source and source.origin

    def origin_of(self, item: Any) -> str:
        return ""


class Concat(Join):
    """`concat`. After a restore, the inputs that had ended give nothing."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W("ab").concat(_W(""), _W("c"))]

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        for self._current in self.inputs:
            yield from self._current.open()


class Zip(Join):
    """`zip`."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W("abc").zip(_W("de")), _W("a").zip(_W("bc"), _W("de"))]

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        self._current = self.inputs[0]
        yield from zip(*[node.open() for node in self.inputs], strict=False)


class Mux(Join, Expanding):
    """`mux`. It reads one item of each input before it yields any of them."""

    origin: Any = None  # In place of the property of other joins.

    @staticmethod
    def examples() -> list[Any]:
        return [_W("abc").mux(_W("de")), _W("a").mux(_W("bc"), _W("de"))]

    def read(self) -> Iterator[Any]:
        return zip(*[node.open() for node in self.inputs], strict=False)

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        for node, part in zip(self.inputs, item, strict=True):
            self.origin = node.origin_source and node.origin_source.origin
            yield part


class Mixture(Join):
    """`SampleMultiplexer`. No service seeds it, so its generator outlives each pass and each epoch."""

    declares_all = True

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        return type(pipe.random) is random.Random

    @staticmethod
    def examples() -> list[Any]:
        return [iter_pipes.SampleMultiplexer({_W("abc"): 3, _W("defghi"): 1, _W("jklm"): 2}, seed=1)]

    def keep(self) -> Any:
        return state_of(self.pipe.random)

    def load(self, kept: Any) -> None:
        set_state(self.pipe.random, kept)

    def position(self) -> Any:
        return self._weights.copy()

    def items(self) -> Generator[Any, Any, None]:
        # The weight of each input that has not run out, by its place.
        weights = self.start() or dict(enumerate(weight for _, weight in self.pipe.pipes_and_weights))
        self._weights = weights = dict(weights)
        sources = {place: self.inputs[place].open() for place in weights}
        while len(weights) > 1:
            drawn, total = self.pipe.random.random(), 0.0
            for place, weight in weights.items():  # noqa: B007 (used after the loop)
                total += weight
                if drawn < total:
                    break
            else:
                continue
            self._current = self.inputs[place]
            for item in sources[place]:
                yield item
                break
            else:
                rest = 1 - weights.pop(place)
                self._weights = weights = {other: each / rest for other, each in weights.items()}
        (place,) = weights
        self._current = self.inputs[place]
        yield from sources[place]
