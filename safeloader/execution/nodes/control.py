"""Nodes that decide which items go on, without looking into them."""

from __future__ import annotations

from collections.abc import Generator
from itertools import islice
from typing import Any

from safeloader.errors import ConfigError
from safeloader.execution.node import Node
from safeloader.upstream.api import iter_pipes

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
        yield from islice(self.inputs[0].open(), first, None, shards)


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
