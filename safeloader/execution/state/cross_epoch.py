"""What one process's stages leave for the next epoch, made independent of how far they had read ahead."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from time import thread_time
from typing import Any, NamedTuple

from safeloader.execution.marks import Leaving
from safeloader.execution.state import rollback
from safeloader.execution.state.declared import declared_by
from safeloader.execution.state.rollback import SavedValue, is_generator_fact
from safeloader.execution.state.snapshots import Fact, summary_of
from safeloader.execution.state.watch import Watch, is_cache
from safeloader.plan.model import Graph, Stage
from safeloader.upstream.api import SHARDING_PRIORITIES

_MOST_AHEAD = 1 << 18  # Items. States from further back are dropped.
_FREE_LOOKING, _LOOKING_SHARE = 0.01, 0.005  # Seconds, and a share of the epoch, to spend on looking.
_Values = dict[tuple[Watch, str], SavedValue]


class SharedGenerator(NamedTuple):
    """A generator before a sharder, whose copies have to agree."""

    key: str
    across_workers: bool
    across_ranks: bool
    of_mixture: bool
    was_seeded: bool  # By a hook or a `set_seed`, for this epoch.
    digest: int


class CrossEpochState:
    """Watches one epoch. Make it before the epoch is seeded, and call `after_seeding` afterwards."""

    def __init__(self, graph: Graph, ignored: Collection[int], *, in_main_process: bool) -> None:
        self._new_watch = partial(Watch, ignored=ignored, in_main_process=in_main_process)
        self._in_main_process = in_main_process
        self._graph = graph
        self.watches = {stage: self._new_watch(stage) for stage in graph.stages}
        self._active: list[Watch] = []
        self._threaded: set[Stage] = set()  # They run ahead of the stream, by a varying amount.
        self._moved: dict[tuple[Watch, str], Fact] = {}
        self._began, self._looking = thread_time(), 0.0
        self._start: _Values = {}
        self._saved: deque[tuple[int, _Values]] = deque()

    def after_seeding(self, graph: Graph) -> None:
        earlier = {id(stage.pipe): watch for stage, watch in self.watches.items()}
        self._graph = graph
        self.watches = {
            stage: earlier.get(id(stage.pipe)) or self._new_watch(stage) for stage in graph.stages
        }
        for stage, watch in self.watches.items():
            watch.stage = stage
            watch.after_seeding()
        self._active = [watch for watch in self.watches.values() if not watch.is_empty]
        self._threaded = graph.before(*(stage for stage in graph.stages if stage.spec.reads_in_thread))
        for watch in self._active:
            if watch.stage not in self._threaded:
                self._moved |= {(watch, path): watch.start[path] for path in _sure_to_move(watch)}
        self.note_start()

    def after_loading(self) -> None:
        """The epoch starts from what a mark has just given the stages."""
        for watch in self._active:
            watch.start_again()
        self.note_start()

    def note_start(self) -> None:
        self._start = {
            (watch, path): rollback.save_value(fact)
            for watch in self._active
            for path, fact in watch.start.items()
            if not rollback.is_large(fact.value)
        }

    def look(self) -> list[Watch]:
        """The watches of the stages that have left something so far."""
        found = []
        for watch in self._active:
            watch.look()
            if paths := watch.carried():
                found.append(watch)
            for path in paths:
                fact = watch.latest.get(path) or watch.start.get(path)
                if (
                    fact
                    and watch.stage not in self._threaded
                    and not (fact.scripts and self._in_main_process)
                ):
                    self._moved[watch, path] = fact
        return found

    def next_saving(self, count: int) -> float:
        if not self._active:
            return math.inf
        return rollback.stopping_point(count + 1, not self._moved or self._is_large())

    def save_at(self, count: int) -> None:
        started = thread_time()
        is_cheap = self._looking < _FREE_LOOKING + (started - self._began) * _LOOKING_SHARE
        # A first change can come at any item, and from then on the value has to be saved.
        looks = is_cheap and bool(self._active) and rollback.stopping_point(count, True) == count
        if looks:
            self.look()
            self._looking += thread_time() - started
        if (self._moved or looks) and rollback.stopping_point(count, self._is_large()) == count:
            self._saved.append((count, {key: rollback.save_value(fact) for key, fact in self._moved.items()}))
            while self._saved[0][0] < count - _MOST_AHEAD:
                self._saved.popleft()

    def settle(self, leaving: Leaving, read_up_to: Callable[[float], tuple[int, bool]]) -> bool:
        """Stop at an item that depends on `leaving` alone. False if the stream had ended before it.

        `read_up_to` gives the stream's count, and whether it has ended.
        """
        count, ended = read_up_to(1 if self._active else 0)
        caches = [
            watch for watch in self._active if is_cache(watch.stage) and not watch.start[".cache"].summary
        ]
        # A value that has moved may be as it began just now, and not at the stopping point.
        if not (self.look() or self._moved or caches or leaving.must_read_on):
            return not ended
        # A small surplus is read to its end, as upstream's prefetching does.
        wanted = leaving.taken + 1 + (32 + leaving.taken // 16 if leaving.surplus else 0)
        goal: float = rollback.stopping_point(wanted, self._is_large())
        if leaving.failed:
            goal = max(leaving.taken, 1)
        elif caches and leaving.surplus:  # Or one rank would replay an old order beside another's new one.
            goal = math.inf
        count, ended = read_up_to(goal)
        self.look()
        if count > goal or (count == goal and ended):
            self._put_back(next((values for at, values in self._saved if at >= goal), {}), self._moved)
        if not leaving.finished:  # Only some workers may have filled theirs.
            self._put_back({}, [(watch, ".cache") for watch in caches])
        return count >= goal

    def reseed_threaded(self) -> None:
        """After an epoch that was cut short, since nobody can say where the threads had got to."""
        for watch in self._active:
            if watch.stage in self._threaded:
                watch.look()
                for path in watch.carried():
                    fact = watch.start.get(path)
                    if fact and is_generator_fact(fact):
                        rollback.reseed(fact.value, f"after {fact.summary.digest}")

    def back_to_start(self) -> None:
        """Undo a seek that failed."""
        for watch in self._active:
            watch.look()
            self._put_back({}, [(watch, path) for path in watch.differences()])
            watch.change = None
        self._saved.clear()

    def shared_generators(self, process: str) -> list[SharedGenerator]:
        return [
            SharedGenerator(
                f"{process} {number}",
                SHARDING_PRIORITIES.MULTIPROCESSING in groups,
                SHARDING_PRIORITIES.DISTRIBUTED in groups,
                watch.stage.spec.mixes_at_random,
                path in watch.seeded,
                summary_of(watch.start[path].value).digest,
            )
            for number, (watch, path, groups) in enumerate(self._before_sharders())
        ]

    def reseed(self, process: str, keys: Collection[str] | None, seed: str) -> None:
        """None for `keys` stands for the mixtures that no hook seeds, as in a version 1 state."""
        for number, (watch, path, _) in enumerate(self._before_sharders()):
            is_mixture = watch.stage.spec.mixes_at_random and path not in watch.seeded
            if is_mixture if keys is None else f"{process} {number}" in keys:
                fact = watch.start[path]
                rollback.reseed(fact.value, f"{seed} {number}")
                watch.start[path] = fact._replace(summary=summary_of(fact.value))
        self.note_start()

    def _before_sharders(self) -> list[tuple[Watch, str, set[Any]]]:
        groups: dict[Stage, set[Any]] = {stage: set() for stage in self._graph.stages}
        for stage in reversed(self._graph.stages):
            if stage.spec.has_shard_groups:
                pipe: Any = stage.pipe
                obeyed = (key for key, (count, _) in pipe.groups.items() if count > 1)
                groups[stage] |= {key for key in obeyed if pipe.sharding_group_filter in (None, key)}
            for source in stage.inputs:
                groups[source] |= groups[stage]
        found = [
            (watch, path, groups[watch.stage])
            for watch in self._active
            for path, fact in watch.start.items()
            if groups[watch.stage] and is_generator_fact(fact)
        ]
        return sorted(found, key=lambda each: not each[0].stage.spec.mixes_at_random)

    def _is_large(self) -> bool:
        return any(rollback.is_large(fact.value) for fact in self._moved.values())

    def _put_back(self, values: _Values, keys: Collection[tuple[Watch, str]]) -> None:
        for key in keys:
            watch, path = key
            if saved := values.get(key) or self._start.get(key):
                saved.put_back()
            elif path not in watch.start and path in watch.latest:
                rollback.remove(watch.latest[path])


def _sure_to_move(watch: Watch) -> list[str]:
    """What is saved from the first item on: generators, and the attributes of whatever declares a state."""
    target = declared_by(watch.stage)
    return [
        path
        for path, fact in watch.start.items()
        if not fact.scripts and path not in watch.seeded and not rollback.is_large(fact.value)
        if is_generator_fact(fact) or (target is not None and fact.holder is target)
    ]
