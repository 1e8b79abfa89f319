"""Nodes that change the order at random."""

from __future__ import annotations

import math
from collections.abc import Generator
from itertools import islice
from typing import Any

from safeloader.engine.buffered import Buffered, Resumption
from safeloader.engine.nodes.own_code import Plain
from safeloader.rng import set_state, state_of
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.stages import generator_of, is_shuffling

_MOST_REDRAWN = 1 << 23  # Words of a generator. Drawing so many again takes about 50 ms.
_WORDS_AT_ONCE = 1 << 14


class Shuffle(Buffered):
    """`shuffle`, with torch's draws.

    A restore starts with a buffer of placeholders, from a checkpoint that is older than every item that the
    saved buffer held. By the saved position, the items that were read since have replaced them all.

    Its generator takes 2.5 KB, and a mixture may have many. So while it can, it saves only the seed and how
    many words have been drawn: one for each item that it gave, and those that were out of range.
    """

    __slots__ = ("_rejected",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.spacing = self.pipe.buffer_size // 8 + 1
        self.origin_input = self.inputs[0].origin_source
        self.sets_origin = self.origin_input is not None  # type: ignore[misc]
        self._rejected: float = 0  # Infinite if it is not known.
        self._arrivals: list[int] = []  # For each place in the buffer, `taken` as its item was read.

    @classmethod
    def fits(cls, pipe: Any) -> bool:
        return is_shuffling(pipe) and type(pipe.buffer_size) is int

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [source(range(14)).shuffle(buffer_size=size).set_seed(size) for size in (1, 4, 5, 20)]

    def oldest(self) -> int:
        return min(self._arrivals, default=self.taken + 1) - 1

    def memo(self) -> Any:
        held, seed = len(self._arrivals), self.executor.reshuffles.last_seed(self.stage)
        if (
            type(seed) is int
            and self.taken + self._rejected <= _MOST_REDRAWN
            and self.pipe.buffer_size < 1 << 32
        ):
            return held, seed, self._rejected
        return held, state_of(generator_of(self.pipe))

    def progress(self) -> Any:
        return self.taken - len(self._arrivals)

    def discards(self, resumption: Resumption) -> int:
        return int(resumption.progress - (resumption.taken - resumption.memo[0]))

    def reset_for(self, position: Any) -> None:
        taken, (held, state, *rejected) = position["read"], position["memo"]
        self.pipe.set_seed(state if type(state) is int else 0)
        self.reset()
        generator, self._rejected = generator_of(self.pipe), sum(rejected)
        if type(state) is bytes:
            set_state(generator, state)
            self._rejected = math.inf
        else:
            for left in range(taken - held + sum(rejected), 0, -_WORDS_AT_ONCE):
                generator.getrandbits(32 * min(left, _WORDS_AT_ONCE))

    def items(self) -> Generator[Any, Any, None]:
        resumption, size, origin_source = self.start(), self.pipe.buffer_size, self.origin_input
        if resumption is None:
            self._rejected, self._arrivals = 0, []
            self.checkpoint(self.memo())
        held = resumption.memo[0] if resumption else 0
        buffer: list[Any] = [None] * held
        origins: list[Any] = [None] * held
        arrivals = self._arrivals = [0] * held
        source = self.inputs[0].open()
        for self.taken, item in enumerate(islice(source, size - held), self.taken + 1):
            buffer.append(item)
            arrivals.append(self.taken)
            origins.append(origin_source and origin_source.origin)
        # `randint` draws this many bits until they are in range.
        draw, bits = generator_of(self.pipe).getrandbits, size.bit_length()
        for taken, item in enumerate(source if len(buffer) == size else (), self.taken + 1):
            while (index := draw(bits)) >= size:
                self._rejected += 1
            self.taken = arrivals[index] = taken
            if origin_source:
                self.origin, origins[index] = origins[index], origin_source.origin
            value = buffer[index]
            buffer[index] = item
            yield value
        while size := len(buffer):
            while (index := draw(size.bit_length())) >= size:
                self._rejected += 1
            del arrivals[index]
            self.origin = origins.pop(index)
            yield buffer.pop(index)


class ShuffleWithin(Plain):
    """`in_batch_shuffle`, whose position is its generator."""

    def position(self) -> Any:
        return state_of(generator_of(self.pipe))

    def reset_for(self, position: Any) -> None:
        self.pipe.set_seed(0)
        self.reset()
        set_state(generator_of(self.pipe), position)
