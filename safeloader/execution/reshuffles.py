"""The seeds of the passes that no service seeds, such as the second pass of a shuffle under `cycle`."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from safeloader.plan.model import Stage
from safeloader.upstream.stages import is_shuffling, seed_of

MAX_RECORDED = 128
# A prefetching thread may draw a seed at any time. It holds this until the seed is recorded.
DRAWING = threading.RLock()
os.register_at_fork(before=DRAWING.acquire, after_in_parent=DRAWING.release, after_in_child=DRAWING.release)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """The draw that torch's shufflers make."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


@dataclass
class DrawnSeeds:
    """What shufflers in the main process drew in one epoch. The script draws too, so it has to be saved."""

    seeds: list[int] = field(default_factory=list)
    stages: list[int] = field(default_factory=list)  # Who drew each. A version 1 state does not say.

    def find(self, stage: int, number: int) -> int | None:
        own = [seed for seed, owner in zip(self.seeds, self.stages, strict=False) if owner == stage]
        if number < len(own):
            return own[number]
        if len(self.stages) == len(self.seeds):
            return None
        self.stages.append(stage)
        return self.seeds[len(self.stages) - 1]


class Reshuffles:
    """Gives the self-seeding stages of one process their seeds, and knows the last one of each."""

    def __init__(
        self, record: DrawnSeeds | None = None, draw: Callable[[], int] = draw_seed, *, derive: bool = False
    ) -> None:
        """`derive`: later passes draw nothing, because what one rank draws is not in another's state."""
        self._record, self._draw, self._derive = record, draw, derive
        self.recording: Callable[[], AbstractContextManager[object]] = nullcontext
        self.repeating: Callable[[], object] = bool
        self.shared: set[Stage] = set()  # Every worker and rank has to give these the same order.
        self._last: dict[int, int] = {}
        self._drawn: dict[int, int] = {}

    def reset(self, stage: Stage) -> None:
        """Stands in for the stage's `reset`."""
        pipe: Any = stage.pipe
        if is_shuffling(pipe):
            if seed_of(pipe) is None:
                pipe.set_seed(self._next_seed(stage.index, self.draws_again(stage)))
            self._last[stage.index] = seed_of(pipe)
        type(pipe).reset(pipe)

    def draws_again(self, stage: Stage) -> bool:
        """Otherwise the seed of each later pass is derived from the last."""
        return not self._derive and stage not in self.shared

    def awaits_first_seed(self, stage: Stage) -> bool:
        return stage.index not in self._last and seed_of(stage.pipe) is None

    def last_seed(self, stage: Stage) -> int:
        return self._last.get(stage.index, 0)

    def keep(self, stage: Stage) -> Any:
        return seed_of(stage.pipe), self._last.get(stage.index), self._drawn.get(stage.index, 0)

    def load(self, stage: Stage, kept: Any) -> None:
        waiting, last, self._drawn[stage.index] = kept
        stage.pipe.set_seed(waiting)
        self._last.pop(stage.index, None)
        if last is not None:
            self._last[stage.index] = last

    def _next_seed(self, stage: int, draws_again: bool) -> int:
        last, record, number = self._last.get(stage), self._record, self._drawn.get(stage, 0)
        if last is None or draws_again:
            if record is None:
                return self._draw()
            if record.find(stage, number) is not None:
                self.repeating()
            elif last is None or len(record.seeds) < MAX_RECORDED:
                with DRAWING, self.recording():
                    record.seeds.append(self._draw())
                    record.stages.append(stage)
            if (seed := record.find(stage, number)) is not None:
                self._drawn[stage] = number + 1
                return seed
        return random.Random(f"after {last}").getrandbits(63)
