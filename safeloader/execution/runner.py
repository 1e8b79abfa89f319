"""Runs one process's part of the pipeline, epoch after epoch. A worker has one, as has the main process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from safeloader.execution.executor import Executor
from safeloader.execution.node import EpochAware
from safeloader.execution.reshuffles import Reshuffles
from safeloader.execution.resuming.marks import Bookmark, Mark
from safeloader.execution.skips import Skips
from safeloader.execution.state.cross_epoch import CrossEpochState, SharedGenerator
from safeloader.execution.stream import Listener, Stream
from safeloader.execution.taps import Known, Peers, known_up_front
from safeloader.isolation.generators import global_generators
from safeloader.options import Options
from safeloader.plan.caches import graph_to_run
from safeloader.plan.model import Graph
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
        self._share = share
        self._initial: dict[int, dict[str, Any]] = {}
        self._lists: dict[int, Known | None] = {}
        self._graph: Graph | None = None
        self._state: CrossEpochState | None = None

    def before_seeding(self, pipe: DataPipe) -> None:
        if self.stream:
            self.stream.close()
        self.stream = None
        if self._graph is None or self._graph.output.pipe is not pipe:
            self._graph = graph_to_run(pipe)
        ignored = {*map(id, self._share), *global_generators()}
        self._state = CrossEpochState(self._graph, ignored, in_main_process=self._name == "main")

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
        state, options = self._state, self._options if runs_nodes else replace(self._options, optimize=False)
        assert state is not None
        is_old = peers is None
        peers = replace(peers, role=self._name) if peers and runs_nodes else None
        graph = self._graph = graph_to_run(pipe)
        for stage in graph.stages:
            if isinstance(stage.pipe, EpochAware):
                vars(stage.pipe).update(_in_worker=self._name != "main", _is_old=is_old)
                with contextlib.ExitStack() as stack:
                    for watch in state.watches.values():  # A sampler and a `map` may hold the same dataset.
                        stack.enter_context(watch.setting_epoch())
                    stage.pipe.set_epoch(epoch)
        state.after_seeding(graph)

        def new_executor() -> Executor:
            skips, may_seek = Skips(options.max_skipped, self._refusal), seeks and options.resume != "replay"
            executor = Executor(
                graph,
                options,
                state.watches,
                new_reshuffles(),
                skips,
                self._initial,
                seeks=may_seek,
                peers=peers,
            )
            if options.probe:
                options.probe.attach(executor, self._name)
            return executor

        self.stream = Stream(
            new_executor, state, self._listener, bookmark, in_main_process=self._name == "main"
        )
        if reseeding:
            state.reseed(self._name, *reseeding)
        self.stream.load_start()
        return self.reseed(None)

    def reseed(self, reseeding: Reseeding | None) -> Started:
        assert self._state is not None
        assert self.stream is not None
        if reseeding:
            self._state.reseed(self._name, *reseeding)
        executor, generators = self.stream.executor, self._state.shared_generators(self._name)
        known = known_up_front(executor, self._lists) if executor.peers and executor.peers.replicated else []
        return Started(self.stream.marker.first_mark(), generators, known)
