"""Runs one stream, epoch after epoch, and leaves each so that the next does not depend on the read-ahead.

If something carries over, a stream that can seek goes back to the delivered item, as a resume would. In any
other, generators are reseeded, and the rest stays as it is, with a warning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from safeloader.engine.executor import Executor
from safeloader.engine.hooks import OwnIteration
from safeloader.engine.marking import Listener
from safeloader.engine.marks import Bookmark, Leaving, Mark
from safeloader.engine.memory import Memory, SharedGenerator, Watch
from safeloader.engine.node import EpochAware
from safeloader.engine.reading import Reading
from safeloader.engine.reshuffles import Reshuffles
from safeloader.engine.skips import Skips
from safeloader.engine.taps import Known, Peers, known_up_front
from safeloader.errors import ignoring_failure
from safeloader.graph.caches import graph_to_run
from safeloader.graph.comparing import threads_of
from safeloader.graph.model import Graph
from safeloader.options import Options
from safeloader.upstream.api import DataPipe


class Reseeding(NamedTuple):
    """New seeds for generators whose copies have fallen out of step before a sharder."""

    keys: list[str] | None
    seed: str


class Started(NamedTuple):
    """How a stream begins."""

    mark: Mark
    generators: list[SharedGenerator]
    known: list[Known]


class Runner:
    """Call `before_seeding`, seed the graph, call `start`, read `stream`, and leave that."""

    def __init__(
        self,
        name: str,
        options: Options,
        listener: Listener,
        share: Collection[object] = (),
        refusal: str | None = None,
    ) -> None:
        """`name` is "main", "worker" or "dispatcher". `refusal` says why it cannot skip samples."""
        self.stream: Stream | None = None
        self._name, self._options, self._listener, self._refusal = name, options, listener, refusal
        self._memory = Memory(share, has_company=name == "main" or options.shares_process)
        self._lists: dict[int, Known | None] = {}
        self._graph: Graph | None = None

    def before_seeding(self, pipe: DataPipe) -> None:
        if self.stream:
            self.stream.close()
        self.stream = None
        if self._graph is None or self._graph.output.pipe is not pipe:
            self._graph = graph_to_run(pipe)
        self._memory.before_seeding(self._graph)

    def start(
        self,
        pipe: DataPipe,
        epoch: int,
        bookmark: Bookmark,
        reseeding: Reseeding | None,
        peers: Peers | None,
        *,
        seeks: bool,
        new_reshuffles: Callable[[], Reshuffles] = Reshuffles,
        runs_nodes: bool = True,
    ) -> Started:
        """Without `runs_nodes`, other code iterates the stages, and they are only watched."""
        memory, options = (
            self._memory,
            self._options if runs_nodes else replace(self._options, optimize=False),
        )
        is_old = peers is None
        peers = replace(peers, role=self._name) if peers and runs_nodes else None
        graph = self._graph = graph_to_run(pipe)
        memory.after_seeding(graph)
        for stage in graph.stages:
            if isinstance(stage.pipe, EpochAware):
                vars(stage.pipe).update(_in_worker=self._name != "main", _is_old=is_old, _scope=stage.scope)
                stage.pipe.set_epoch(epoch)
        memory.begin()

        def new_executor() -> Executor:
            skips, may_seek = Skips(options.max_skipped, self._refusal), seeks and options.resume != "replay"
            executor = Executor(graph, options, new_reshuffles(), skips, memory, seeks=may_seek, peers=peers)
            if options.probe:
                options.probe.attach(executor, self._name)
            return executor

        self.stream = Stream(new_executor, self._listener, bookmark, self._name)
        if reseeding:
            memory.reseed_shared(self._name, *reseeding)
        self.stream.load_start()
        return self.reseed(None)

    def reseed(self, reseeding: Reseeding | None) -> Started:
        assert self.stream is not None
        if reseeding:
            self._memory.reseed_shared(self._name, *reseeding)
        executor, generators = self.stream.executor, self._memory.shared_generators(self._name)
        known = known_up_front(executor, self._lists) if executor.peers and executor.peers.replicated else []
        return Started(self.stream.marker.first_mark(), generators, known)


class Stream(Reading):
    """One is made for each epoch, once the graph has been seeded."""

    def __init__(
        self,
        new_executor: Callable[[], Executor],
        listener: Listener,
        bookmark: Bookmark,
        role: str,
    ) -> None:
        super().__init__(new_executor, listener, bookmark)
        self.depends_on_taken = False  # Once it is left: whether another `Leaving.taken` would have mattered.
        self._role = role
        self._memory = self.executor.memory
        self._filled: dict[Watch, int] = {}  # Each cache that this epoch has filled, and at which item.

    @property
    def may_remember(self) -> bool:
        return bool(self._memory.watches)

    def read_up_to(self, count: float) -> tuple[int, bool]:
        """Drop items up to that count. Returns the count that it is at, and whether it has ended."""
        if self.count < count and not self.ended:
            self.executor.skips.report = lambda skip, error: self._skips.append(skip)
            with ignoring_failure():  # The next epoch will meet it, if it is still there.
                any(self.count >= count for _ in self.items())
        return self.count, self.ended

    def leave(self, leaving: Leaving | None, seconds: float | None = None) -> str | None:
        """End the epoch. Returns the name of something that it leaves and that no mark can hold.

        `leaving` is None if only the stream's own threads have read ahead.
        """
        try:
            for watch in self._memory.watches.values():
                if self._role == "main" and watch.is_within_scripts_reach:
                    watch.blame_script(only_new=True)
            if leaving:
                self._leave_read_ahead(leaving)
            elif self.count and not self.ended:
                self._leave_threads()
        finally:
            self.close(seconds)
        if leaving or not self.ended:  # Otherwise the last mark has looked.
            for watch in self._memory.watches.values():
                watch.look()
        return self.marker.carried()

    def _leave_read_ahead(self, leaving: Leaving) -> None:
        # A stage that counts its epochs has to count this one in every stream.
        taken, watches = max(leaving.taken, 1), list(self._memory.watches.values())
        self.read_up_to(1 if watches else 0)
        if not (watches and (leaving.must_read_on or self.executor.may_carry(self._memory.watches))):
            return
        caches = [watch for watch in watches if watch.has_empty_cache]
        # Whether it has met its end depends on timing. Whether it has a further item does not.
        most: float = taken
        if leaving.surplus:
            # A small surplus is read to its end, as upstream's prefetching does. So is one that fills a
            # cache, or one rank would replay an old order beside another's new one.
            most = math.inf if caches else taken + 32 * leaving.scale + taken // 16
        count, ended = self.read_up_to(0 if leaving.failed else most + 1)
        # The workers may or may not have begun to read a dispatcher again.
        if not (ended and count <= most and (leaving.finished or self._role != "dispatcher")):
            self.executor.stop_threads(None)
            late = [watch for watch in caches if self._filled.get(watch, math.inf) > taken]
            self._settle(watches, taken)
            caches = late if leaving.finished else caches
        elif leaving.finished:
            caches = []
        for watch in caches:  # Only some streams may have filled theirs.
            watch.restart()

    def _leave_threads(self) -> None:
        executor, thread_of = self.executor, threads_of(self.executor.graph)
        ours = executor.threads_before(executor.output) if executor.optimizes else []
        theirs = {stage for stage in executor.graph.stages if stage.spec.reads_in_thread}
        if any(map(executor.thread_seeds.are_cycled, theirs - {node.stage for node in ours})):
            self.listener.warn(
                "A shuffle draws the seed of each pass from torch's global generator, and torchdata's "
                "prefetching thread had run it ahead by an unknown amount. Later draws from that generator "
                "can differ from run to run. Use workers."
            )
        ahead = [watch for stage, watch in self._memory.watches.items() if thread_of[stage]]
        if executor.may_carry(watch.stage for watch in ahead):
            for node in ours:
                node.settle()
            executor.stop_threads(None)
            self._settle(ahead, self.count, is_repeatable=len(ours) == len(theirs))

    def _settle(self, ahead: list[Watch], taken: int, *, is_repeatable: bool = False) -> None:
        """Make the stages that have been read ahead independent of that, or else warn.

        `is_repeatable`: every run reads them ahead by the same amount.
        """
        executor = self.executor
        threads = [stage for stage in executor.graph.stages if stage.spec.reads_in_thread]
        with self._memory.looked_at(math.inf):
            carrying = [watch for watch in ahead if executor.carries(watch)]
            # Each look has seen a thread as far ahead as its queue is long.
            queues = sum(vars(stage.pipe).get("buffer_size", 1) for stage in threads)
            changes = {watch: watch.changed_after(taken - queues) for watch in carrying}
            is_fed = any(isinstance(stage.pipe, OwnIteration) for stage in executor.graph.stages)
            can_go_back = self.marker.is_first_pass and not is_fed and self._can_start_again()
        seeks = can_go_back and executor.can_seek
        declared = [watch for watch in carrying if watch.stage in executor.declared]
        # Reading the whole epoch again is worth it for a declared state, and for a rare change, such as a
        # count of epochs that the read-ahead happened to reach. It is not for what changes with each item.
        has_rare_change = any(not all(each.values()) for each in changes.values())
        goes_back = can_go_back and bool(carrying) and (seeks or bool(declared) or has_rare_change)
        self.depends_on_taken = bool(declared or any(changes.values()))
        if goes_back and self._go_back(taken):
            changes, ahead = {}, [] if seeks else [watch for watch in ahead if watch not in declared]
        for watch in ahead:
            watch.reseed()
        # Name what the user can mend: an undeclared value, or else what kept a declared one from going back.
        culprits = [
            (watch in declared, not keeps_changing, watch.name(path))
            for watch, paths in changes.items()
            for path, keeps_changing in paths.items()
            if not (executor.is_trusted(watch) or (is_repeatable and watch in declared))
        ]
        if culprits:
            is_declared, _, name = min(culprits)
            name = (is_declared and self.marker.carried()) or name
            if self._memory.is_news(name):
                self.listener.warn(_read_ahead(name, is_repeatable=is_repeatable, is_fed=is_fed))

    def _go_back(self, taken: int) -> bool:
        """Resume at the delivered item. False if that failed."""
        listener, self.listener, self._makes_marks = self.listener, _Quiet(self.listener), False
        mark, skips = self.marker.log.before(taken, 0), tuple(self._skips)
        self._follow(self._bookmark._replace(mark=mark, skips=skips, in_mid_epoch=False))
        try:
            with ignoring_failure():
                self._start_again(self.executor.first_draws)
                self.skip_to(taken)
                with self.executor.threads_paused(self.executor.output):  # This settles the dropped ones.
                    return self.count == taken
            return False
        finally:
            self.listener = listener

    def _watched(self, source: Iterator[Any]) -> Iterator[Any]:
        """Most streams have nothing to watch item by item."""
        watches = self._memory.watches.values() if self._makes_marks else ()
        if caches := [watch for watch in watches if watch.has_empty_cache]:
            source = self._noting_caches(source, caches)
        if self._role == "main" and (shared := [watch for watch in watches if watch.is_within_scripts_reach]):
            thread_of = threads_of(self.executor.graph)
            is_beside_script = self.executor.peers is not None and self.executor.peers.in_thread
            shared = [watch for watch in shared if not (thread_of[watch.stage] or is_beside_script)]
            source = self._noting_script(source, shared)
        return source

    def _noting_caches(self, source: Iterator[Any], caches: list[Watch]) -> Iterator[Any]:
        for item in source:
            for watch in caches:
                if vars(watch.stage.pipe)["cache"]:
                    self._filled.setdefault(watch, self.count + 1)
            yield item

    def _noting_script(self, source: Iterator[Any], watches: list[Watch]) -> Iterator[Any]:
        """Once after each mark, see what the script changes between two items."""
        for item in source:
            if self.marker.unsent and not (self.marker.unsent.digests or self.target):
                for watch in watches:
                    watch.look()
                yield item
                for watch in watches:
                    watch.blame_script(only_new=False)
            else:
                yield item


class _Quiet:
    """The listener of a stream that is going back. The loader has had all its news, but must see it move."""

    def __init__(self, listener: Listener) -> None:
        self.progressed, self.delivered = listener.progressed, listener.delivered

    def __getattr__(self, name: str) -> Any:
        return lambda *news: None


def _read_ahead(name: str, *, is_repeatable: bool, is_fed: bool) -> str:
    effect = (
        "The next epoch goes on from there, and not from the last item that you took."
        if is_repeatable
        else "It is ahead by an unknown amount, so the next epoch can differ from run to run, and a resume "
        "in it may repeat or lose samples."
    )
    where = ", and run it in the process that reads the source" if is_fed else ""
    return (
        f"{name} carries over to the next epoch, and had been read ahead when this one was left. {effect} "
        f"Give the object that holds it state_dict() and load_state_dict(){where}."
    )
