"""The seeds of the passes that no service seeds, such as the second pass of a shuffle under `cycle`."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from safeloader.graph.model import Graph, Stage
from safeloader.graph.spec import Role
from safeloader.rng import DRAWING, draw_seed
from safeloader.upstream.stages import is_shuffling, seed_of

MAX_RECORDED = 128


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
                pipe.set_seed(self._next_seed(stage.key, self.draws_again(stage)))
            self._last[stage.key] = seed_of(pipe)
        type(pipe).reset(pipe)

    def draws_again(self, stage: Stage) -> bool:
        """Otherwise the seed of each later pass is derived from the last."""
        return not self._derive and stage not in self.shared

    def awaits_first_seed(self, stage: Stage) -> bool:
        return stage.key not in self._last and seed_of(stage.pipe) is None

    def last_seed(self, stage: Stage) -> int:
        return self._last.get(stage.key, 0)

    def keep(self, stage: Stage) -> Any:
        return seed_of(stage.pipe), self._last.get(stage.key), self._drawn.get(stage.key, 0)

    def load(self, stage: Stage, kept: Any) -> None:
        waiting, last, self._drawn[stage.key] = kept
        stage.pipe.set_seed(waiting)
        self._last.pop(stage.key, None)
        if last is not None:
            self._last[stage.key] = last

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


class ThreadSeeds:
    """Which shuffles draw a seed in a prefetching thread, at a moment that depends on how far it has read.

    In each method, `end` is the stage whose thread reads, or the last one that the thread runs.
    """

    def __init__(self, graph: Graph, reshuffles: Reshuffles) -> None:
        self._graph, self._reshuffles = graph, reshuffles
        self._shuffles = {each for each in graph.stages if each.spec.self_seeding and is_shuffling(each.pipe)}

    def may_be_drawn(self, end: Stage) -> bool:
        """Whether reading on may draw one."""
        if not self._shuffles:
            return False
        inside = self._up_to(end)
        if any(map(self._reshuffles.awaits_first_seed, self._shuffles & inside)):
            return True
        return bool(self._redrawing(inside, lambda stage: _cycles(stage) or stage.spec.opaque))

    def are_cycled(self, end: Stage) -> bool:
        return bool(self._shuffles and self._redrawing(self._up_to(end), _cycles))

    def racing(self) -> set[Stage]:
        """The shuffles that would race for one generator, in different threads that feed one join."""
        stages = self._graph.stages
        threads = {stage for stage in stages if stage.spec.reads_in_thread and self.are_cycled(stage)}
        redrawing = self._redrawing(stages, _cycles) if threads else set()
        found: set[Stage] = set()
        for join in stages if len(redrawing) > 1 else ():
            if len(join.inputs) > 1 and join.spec.role is not Role.CONCAT:
                before = self._graph.before(join)
                if any(arm & threads and redrawing & (before - arm) for arm in map(self._up_to, join.inputs)):
                    found |= redrawing & before
        return found

    def _up_to(self, end: Stage) -> set[Stage]:
        return {end, *self._graph.before(end)}

    def _redrawing(self, stages: Collection[Stage], reads_again: Callable[[Stage], bool]) -> set[Stage]:
        read_again = self._shuffles & self._graph.before(*filter(reads_again, stages))
        return set(filter(self._reshuffles.draws_again, read_again))


def _cycles(stage: Stage) -> bool:
    return stage.spec.role is Role.CYCLE and vars(stage.pipe).get("count") not in (0, 1)
