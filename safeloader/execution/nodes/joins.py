"""Nodes that read several inputs."""

from __future__ import annotations

import random
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from safeloader.execution.buffered import Expanding
from safeloader.execution.node import Node
from safeloader.execution.nodes.shuffling import set_words, words_of
from safeloader.plan.model import Stage
from safeloader.upstream.api import IterDataPipe, iter_pipes

_W = iter_pipes.IterableWrapper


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
        return words_of(self.pipe.random)

    def load(self, kept: Any) -> None:
        set_words(self.pipe.random, kept)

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
