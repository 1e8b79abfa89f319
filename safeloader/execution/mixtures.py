"""Keep the copies of a SampleMultiplexer in step, where a later sharder needs one order from all of them.

No service seeds one: its generator runs on between epochs. So an epoch that stops the copies at different
draws would make every later one repeat some samples and lose others.
"""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

_MARK = "_safeloader_mixture"
_NOT_SEEDED = float("nan")


class Mark(NamedTuple):
    number: int
    across_workers: bool
    across_ranks: bool


# How far one copy's generator is.
Position = tuple[Mark, int]


def mark(mixture: Any, how: Mark) -> None:
    """The mark travels with the stage, to whichever process runs it."""
    vars(mixture)[_MARK] = how


class Mixtures:
    """The marked ones among one process's stages."""

    def __init__(self, stages: Iterable[Any] = ()) -> None:
        self.positions: tuple[Position, ...] = ()  # As the last epoch left them.
        self._marked = {vars(stage)[_MARK]: stage for stage in stages if _MARK in vars(stage)}

    def before_seeding(self) -> None:
        # Seeding clears this, which shows even a seed that leaves the state as it was. No mixture reads it.
        for generator in self._generators().values():
            generator.gauss_next = _NOT_SEEDED

    def after_seeding(self) -> None:
        """One that a hook or its own `set_seed` has just seeded is the user's to keep in step."""
        ours = {how: each for how, each in self._generators().items() if each.gauss_next is _NOT_SEEDED}
        for generator in ours.values():
            generator.gauss_next = None
        self.positions = tuple((how, hash(generator.getstate()[1])) for how, generator in ours.items())

    def reseed(self, seed: str) -> None:
        for how, _ in self.positions:
            self._marked[how].random.seed(f"{seed} {how.number}")

    def _generators(self) -> dict[Mark, Any]:
        found = {how: vars(stage).get("random") for how, stage in self._marked.items()}
        return {how: generator for how, generator in found.items() if type(generator) is random.Random}


def compare(positions: list[Position]) -> tuple[bool, int]:
    """Whether this rank's workers differ, and a digest of what must be the same on every rank."""
    shared = {position for position in positions if position[0].across_workers}
    digest = zlib.crc32(repr([at for how, at in positions if how.across_ranks]).encode())
    return len(shared) > len({how for how, _ in shared}), digest
