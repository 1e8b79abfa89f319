"""A pipeline in motion under its reading service, whichever that is."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from safeloader.execution.cross_epoch_state import Watch
from safeloader.execution.mixtures import Mixtures, compare
from safeloader.execution.prefetchers import Shield, shield_prefetchers, stop_prefetchers
from safeloader.options import Options
from safeloader.plan.links import inputs_of
from safeloader.plan.model import build_graph
from safeloader.plan.operations import OPERATIONS
from safeloader.ranks.group import EPOCH, Ranks, destroy_group
from safeloader.ranks.lockstep import Lockstep
from safeloader.ranks.service import Distributed
from safeloader.runtime.in_process import InProcessEnd
from safeloader.runtime.supervised import MultiProcessing, supervise
from safeloader.services.topology import leaves
from safeloader.upstream import stages
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, iter_pipes
from safeloader.upstream.services import take_group_of
from safeloader.workers.merge import Merge
from safeloader.workers.pool import Pool

# They pass every item on unchanged in number, and remember nothing of it.
_INDIFFERENT = (Lockstep, Shield, iter_pipes.FullSync, iter_pipes.Prefetcher, iter_pipes.PinMemory)

# Something that an epoch changed for later ones, and whether the process it is in read the epoch to its end.
Leftover = tuple[str, bool]


class Run:
    def __init__(self, pipe: DataPipe, service: Any, options: Options, share: Collection[object]) -> None:
        self.output: Any = pipe  # A custom service may turn it into any iterable.
        self.local: DataPipe = pipe  # As much of the graph in this process as can be seen.
        self._service = service
        self._options = options
        self._share = share
        self._watch: Watch | None = None
        self._mixtures = Mixtures()
        self._has_begun = False
        self.local_stages: Sequence[Any] = []
        self.items: Iterator[Any] = iter(())
        self._pid = os.getpid()
        supervise(service, options)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked process's view of its parent's run, which it must leave alone."""
        return self._pid != os.getpid()

    @property
    def is_usable(self) -> bool:
        """False in a forked process, and once the process group that it began under has been destroyed."""
        return not (self.is_inherited or (self.ranks and self.ranks.is_outdated))

    @property
    def pool(self) -> Pool | None:
        return next(
            (
                part.safe_pool
                for part in leaves(self._service)
                if isinstance(part, MultiProcessing) and part.safe_pool
            ),
            None,
        )

    @property
    def ranks(self) -> Ranks | None:
        return next(
            (part.safe_ranks for part in leaves(self._service) if isinstance(part, Distributed)), None
        )

    def start(self, service_state: bytes | None) -> None:
        for stage in build_graph(self.output).stages:
            if stages.is_disk_cache_demux(stage.pipe):
                vars(stage.pipe)["buffer_size"] = -1  # It holds only the names of the cached files.
        if self._service is not None:
            if service_state is None:
                self.output = self._service.initialize(self.output)
            else:
                self.output = self._service.restore(self.output, service_state)
        if isinstance(self.output, DATAPIPE_TYPES):
            self.local = self.output
        self.local_stages = [stage.pipe for stage in build_graph(self.local).stages]
        shield_prefetchers(self.local_stages)
        self._watch = Watch(self.local, self._share)
        self._mixtures = Mixtures(self.local_stages)

    def agree(self, content: Any) -> list[Any]:
        """What each rank says at the start of an epoch."""
        ranks = self.ranks
        return ranks.exchange(EPOCH, content) if ranks else [content]

    @contextlib.contextmanager
    def announcing_errors(self) -> Iterator[None]:
        """For errors outside the lockstep, which the other ranks would otherwise wait out."""
        try:
            yield
        except Exception as error:
            if (ranks := self.ranks) and self._options.uneven_ranks != "keep":
                ranks.announce(error)
            raise

    def begin_epoch(self, seeds: Any, seed_stages: bool) -> Leftover | None:
        """Returns what the last epoch turned out to have carried over, if anything."""
        assert self._watch is not None
        self.abandon_epoch(None)
        carried = self._carried_here() if self._has_begun else None
        self._has_begun = True
        self._watch.before_seeding()
        self._mixtures.before_seeding()
        if self._service is not None:
            with self.waiting():
                iter_reset_fn = self._service.initialize_iteration(seeds)
            if iter_reset_fn:
                self.output = iter_reset_fn(self.output)
        elif seed_stages:
            OPERATIONS.seed_graph(self.output, seeds)
        self._watch.after_seeding()
        self._mixtures.after_seeding()
        self._note_skipped(0)
        self.items = iter(self.output)
        return self._carried_by_workers() or carried

    def compare_mixtures(self) -> tuple[bool, int]:
        return compare([*self._mixtures.positions, *(self.pool.mixtures if self.pool else ())])

    def reseed_mixtures(self, seed: str) -> None:
        self._mixtures.reseed(seed)
        if pool := self.pool:
            with self.waiting():
                pool.reseed_mixtures(seed)

    def timed_items(self) -> Iterator[Any]:
        pool = self.pool
        return self.items if pool is None or pool.supervisor.timeout is None else _timed(self.items, pool)

    def skip(self, count: int, on_progress: Callable[[int], object]) -> int:
        """Drop the epoch's first `count` items, in the workers if possible. Returns how many there were."""
        source = self.output
        while type(source) in _INDIFFERENT:
            source = inputs_of(source)[0]
        if isinstance(source, Merge):
            self._note_skipped(count)
            with self.waiting():
                return source.pool.skip(count, on_progress)
        skipped = 0
        for skipped, _ in zip(range(1, count + 1), self.timed_items(), strict=False):  # noqa: B007
            on_progress(1)
        return skipped

    def end_epoch(self) -> Leftover | None:
        """Returns what this epoch carries over to the next, if anything."""
        if self._service is not None:
            self._service.finalize_iteration()
        return self._carried_by_workers() or self._carried_here()

    def carried_by_unfinished_workers(self) -> Leftover | None:
        """After an epoch that ended before its workers did. It waits for the items that they are making."""
        if (pool := self.pool) and not self.is_inherited and pool.is_mid_pass:
            self.abandon_epoch(None)
            with self.waiting():
                pool.begin_again()
        return self._carried_by_workers()

    def abandon_epoch(self, seconds: float | None) -> None:
        """Stop whatever thread is still reading, waiting at most `seconds` for one that is stuck."""
        if pool := self.pool:
            pool.abandon()
        for pipe in self.local_stages:
            if isinstance(pipe, InProcessEnd):
                pipe.stop(seconds)
        stop_prefetchers(self.local_stages, seconds)
        self.items = iter(())

    def close(self) -> None:
        if self.is_inherited:
            return
        try:
            self.abandon_epoch(3)
            if self._service is not None:
                self._service.finalize_iteration()
        finally:
            if self._service is not None:
                self._service.finalize()
            for pipe in self.local_stages:
                if isinstance(pipe, iter_pipes.FullSync):
                    destroy_group(take_group_of(pipe))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """`timeout` counts only while the user waits."""
        pool = self.pool
        if pool:
            pool.supervisor.restart_timeout()
        try:
            yield
        finally:
            if pool:
                pool.supervisor.time_left = math.inf

    def _note_skipped(self, count: int) -> None:
        for pipe in self.local_stages:
            if isinstance(pipe, Lockstep):
                pipe.skipped = count

    def _carried_here(self) -> Leftover | None:
        what = self._watch and self._watch.changed()
        return (what, False) if what else None

    def _carried_by_workers(self) -> Leftover | None:
        pool = self.pool
        if pool is None:
            return None
        carried, pool.carried = pool.carried, None
        return carried and (carried.what, carried.ended)


def _timed(items: Iterable[Any], pool: Pool) -> Iterator[Any]:
    supervisor = pool.supervisor
    supervisor.restart_timeout()
    for item in items:
        supervisor.time_left = math.inf
        yield item
        supervisor.restart_timeout()
    supervisor.time_left = math.inf
