"""Nodes that gather items into batches, and take batches apart."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from itertools import islice
from typing import Any

from safeloader.execution.buffered import Expanding
from safeloader.execution.node import Node
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.iteration import unbatched

_W = iter_pipes.IterableWrapper


class Batch(Node):
    """`batch`. It holds nothing while it waits."""

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        return type(pipe.batch_size) is int

    @staticmethod
    def examples() -> list[Any]:
        return [_W(range(5)).batch(2), _W(range(5)).batch(2, True, tuple), _W(range(4)).batch(2)]

    @property
    def follows_origin(self) -> bool:
        return False

    def items(self) -> Generator[Any, Any, None]:
        self.start()
        pipe, source = self.pipe, self.inputs[0].open()
        while True:
            size = pipe.batch_size  # A later stage may change it, as for a ramp-up.
            batch = list(islice(source, size))
            if len(batch) < size:
                break
            yield pipe.wrapper_class(batch)
        if batch and not pipe.drop_last:
            yield pipe.wrapper_class(batch)


class Unbatch(Expanding):
    """`unbatch`."""

    @staticmethod
    def examples() -> list[Any]:
        nested = [[[1, 2], [3]], [], [[4]]]
        return [*(_W(nested).unbatch(level) for level in (-1, 0, 1, 3)), _W([(1, 2)]).unbatch()]

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        if self.pipe.unbatch_level == 1 and isinstance(item, list):
            return item
        return unbatched(self.pipe, item)  # type: ignore[no-any-return]


class Repeat(Expanding):
    """`repeat`."""

    @staticmethod
    def examples() -> list[Any]:
        return [_W("ab").repeat(3)]

    def expand(self, item: Any, offset: Any) -> Iterable[Any]:
        return (item for _ in range(self.pipe.times))
