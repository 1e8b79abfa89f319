"""Which shuffles draw a seed in a prefetching thread, at a moment that depends on how far it has read."""

from __future__ import annotations

from collections.abc import Callable, Collection

from safeloader.execution.reshuffles import Reshuffles
from safeloader.plan.model import Graph, Stage
from safeloader.stages import Role
from safeloader.upstream.stages import is_shuffling


class ThreadSeeds:
    """In each method, `end` is the stage whose thread reads, or the last one that the thread runs."""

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

    def racing_join(self) -> Stage | None:
        """A join, two of whose inputs draw seeds from one generator in different threads."""
        stages = self._graph.stages
        threads = {stage for stage in stages if stage.spec.reads_in_thread and self.are_cycled(stage)}
        redrawing = self._redrawing(stages, _cycles) if threads else set()
        for join in stages if len(redrawing) > 1 else ():
            if len(join.inputs) > 1 and join.spec.role is not Role.CONCAT:
                before = self._graph.before(join)
                if any(arm & threads and redrawing & (before - arm) for arm in map(self._up_to, join.inputs)):
                    return join
        return None

    def _up_to(self, end: Stage) -> set[Stage]:
        return {end, *self._graph.before(end)}

    def _redrawing(self, stages: Collection[Stage], reads_again: Callable[[Stage], bool]) -> set[Stage]:
        read_again = self._shuffles & self._graph.before(*filter(reads_again, stages))
        return set(filter(self._reshuffles.draws_again, read_again))


def _cycles(stage: Stage) -> bool:
    return stage.spec.role is Role.CYCLE and vars(stage.pipe).get("count") not in (0, 1)
