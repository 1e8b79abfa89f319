"""What one process's stages leave for the next epoch, made independent of how far they had read ahead."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from safeloader.execution.resuming.marks import Leaving
from safeloader.execution.state import rollback
from safeloader.execution.state.rollback import is_generator_fact
from safeloader.execution.state.savepoints import ReadUpTo, Savepoints
from safeloader.execution.state.snapshots import summary_of
from safeloader.execution.state.watch import Watch
from safeloader.plan.comparing import threads_of
from safeloader.plan.model import Graph, Stage
from safeloader.upstream.api import SHARDING_PRIORITIES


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
        self.may_change_late = False  # In the items that `settle` reads, after every mark has been made.
        self._active: list[Watch] = []
        self.savepoints = Savepoints([], in_main_process=in_main_process)  # By the stream's count.
        self._in_threads: dict[Stage, Savepoints] = {}  # By the count of a stage that reads in a thread.
        self._counted: dict[Stage | None, Savepoints] = {}  # Of the threads that we can stop at a count.
        self._uncounted: list[Watch] = []  # Their thread is torchdata's, which we cannot stop at a count.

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
        self.may_change_late = any(watch.may_change_late() for watch in self._active)
        self._thread_of = threads_of(graph)
        groups: dict[Stage | None, list[Watch]] = defaultdict(list)
        for stage, watch in self.watches.items():
            if not watch.is_empty or (self._thread_of[stage] and watch.counters()):
                groups[self._thread_of[stage]].append(watch)
        new = partial(Savepoints, in_main_process=self._in_main_process)
        self.savepoints = new(groups[None])
        self._in_threads = {stage: new(groups[stage]) for stage in graph.stages if stage.spec.reads_in_thread}
        self.note_start()

    def use_threads(self, nodes: Mapping[Stage, Any]) -> None:
        """`nodes` are the threads that the executor runs itself. Each is told where to save."""
        counted = self._counted = {None: self.savepoints}
        for stage, savepoints in reversed(self._in_threads.items()):
            if stage in nodes and self._thread_of[stage] in counted:
                counted[stage] = savepoints
        for savepoints in counted.values():
            savepoints.threads.clear()
        for stage, savepoints in self._in_threads.items():
            if stage in counted and savepoints.may_remember:
                reader = counted[self._thread_of[stage]]
                nodes[stage].savepoints = reader.threads[nodes[stage]] = savepoints
                savepoints.delivered = partial(reader.first_needed, nodes[stage])
        self._uncounted = [watch for watch in self._active if self._thread_of[watch.stage] not in counted]

    def savepoints_of(self, pipe: object) -> Savepoints | None:
        """Those of the thread that runs it. None if that is torchdata's."""
        threads = (thread for stage, thread in self._thread_of.items() if stage.pipe is pipe)
        return self._counted.get(next(threads, None))

    def after_loading(self) -> None:
        """The epoch starts from what a mark has just given the stages."""
        for watch in self._active:
            watch.start_again()
        self.note_start()

    def note_start(self) -> None:
        for savepoints in self._all_savepoints():
            savepoints.note_start()

    def look(self) -> list[Watch]:
        """The watches of the stages that have left something so far."""
        return [watch for savepoints in self._all_savepoints() for watch in savepoints.look()]

    def settle(self, leaving: Leaving, read_up_to: ReadUpTo) -> bool:
        """Stop at an item that depends on `leaving` alone. False if the stream had ended before it."""
        _, ended = read_up_to(1 if self._active else 0)
        caches = [watch for watch in self._active if watch.has_empty_cache]
        if not (self.look() or self.savepoints.remembers() or caches or leaving.must_read_on):
            return not ended
        # A small surplus is read to its end, as upstream's prefetching does.
        wanted = leaving.taken + 1 + (32 * leaving.scale + leaving.taken // 16 if leaving.surplus else 0)
        passes = self.savepoints.passes
        goal: float
        if leaving.failed:
            goal = max(leaving.taken + ended, 1)
        elif caches and leaving.surplus:  # Or one rank would replay an old order beside another's new one.
            goal = math.inf
        else:
            _, goal = self.savepoints.stopping_point((passes, wanted), read_up_to, leaving.taken)
        count = self.savepoints.go_to((passes, goal), read_up_to, leaving.taken)
        for savepoints in () if leaving.finished else self._all_savepoints():
            # Only some workers may have filled theirs.
            savepoints.put_back([(watch, ".cache") for watch in caches if watch in savepoints.watches], {})
        return count >= goal

    def in_doubt(self) -> list[str]:
        """The names of what `settle` could not put back exactly."""
        return [name for savepoints in self._all_savepoints() for name in savepoints.in_doubt]

    def unsaved(self) -> list[str]:
        """The names of what `settle` could not put back, because it was too large or too far back."""
        return [name for savepoints in self._all_savepoints() for name in savepoints.unsaved]

    def reseed_threaded(self) -> list[str]:
        """After an epoch that was cut short, since nobody can say where torchdata's threads had got to.

        Returns the names of what they have left besides generators.
        """
        others = []
        for watch in self._uncounted:
            watch.look()
            for path in watch.carried():
                fact = watch.start.get(path)
                if fact and is_generator_fact(fact):
                    rollback.reseed(fact.value, f"after {fact.summary.digest}")
                else:
                    others.append(watch.name(path))
        return others

    def back_to_start(self) -> None:
        """Undo a seek that failed."""
        for savepoints in self._all_savepoints():
            savepoints.back_to_start()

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

    def _all_savepoints(self) -> list[Savepoints]:
        return [self.savepoints, *self._in_threads.values()]
