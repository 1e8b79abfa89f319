"""The seeds that come from torch's global generator: an unseeded epoch's, and a shuffler's own."""

from __future__ import annotations

import ctypes
import functools
import random
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from safeloader.upstream import stages

MAX_RECORDED = 128


class Entropy:
    """Torch's global generator or, after a load, a private continuation of the saved one.

    The continuation makes later epochs those of the run that was never stopped. It is given up as soon
    as the script shows that it manages the global generator itself, by restoring or reseeding it.
    """

    def __init__(self, saved: bytes | None = None) -> None:
        self._saved = saved
        self._private = None if saved is None else _generator_from(saved)
        self._last_seen = b""
        self.look()

    def look(self) -> None:
        if self._private is not None:
            self._last_seen = _state_of(torch.default_generator)
            if self._last_seen == self._saved:
                self._private = None

    def state(self) -> bytes:
        return _state_of(self._private or torch.default_generator)

    def epoch_seed(self) -> int:
        limits = torch.iinfo(torch.int64)
        return int(torch.randint(limits.min, limits.max, (), generator=self._source(), device="cpu")) + 2**63

    def shuffle_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self._source()))

    def _source(self) -> torch.Generator | None:
        if self._private is not None:
            now = _state_of(torch.default_generator)
            just_seeded = _state_of(torch.Generator().manual_seed(torch.initial_seed()))
            if now == self._saved or now == just_seeded != self._last_seen:
                self._private = None
        return self._private


class Reshuffles:
    """Supplies and records the seeds that shufflers in this process would draw for themselves."""

    def __init__(self) -> None:
        self.in_use = False
        self._entropy = Entropy()
        self._recorded: list[int] = []
        self._used = 0
        self._derive = False
        self._last: dict[int, int] = {}

    def attach(self, pipes: Iterable[Any]) -> None:
        for pipe in pipes:
            if type(pipe) in stages.SELF_SEEDING and stages.is_shuffling(pipe):
                self.in_use = True
                pipe.reset = functools.partial(self._reset, weakref.ref(pipe))

    def begin_epoch(self, recorded: list[int], entropy: Entropy, *, derive: bool) -> None:
        """Use the `recorded` seeds first, then add to them. `derive`: record nothing of one rank's own."""
        self._recorded, self._entropy, self._derive = recorded, entropy, derive
        self._used = 0
        self._last.clear()

    def _reset(self, reference: Any) -> None:
        pipe = reference()
        if stages.seed_of(pipe) is None:
            pipe.set_seed(self._next_seed(self._last.get(id(pipe))))
        self._last[id(pipe)] = stages.seed_of(pipe)
        type(pipe).reset(pipe)

    def _next_seed(self, last: int | None) -> int:
        if last is not None and (self._derive or self._used >= MAX_RECORDED):
            return random.Random(f"after {last}").getrandbits(63)
        if self._used == len(self._recorded):
            self._recorded.append(self._entropy.shuffle_seed())
        self._used += 1
        return self._recorded[self._used - 1]


def _generator_from(state: bytes) -> torch.Generator:
    generator = torch.Generator()
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return generator


def _state_of(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())
