"""A pipeline in motion under its reading service, whichever that is."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from safeloader.checkpoint.contents import Weights
from safeloader.checkpoint.progress import EpochStart, RankProgress
from safeloader.engine.marks import Bookmark, Counters, Leaving
from safeloader.engine.memory import SharedGenerator
from safeloader.engine.origins import Counts, Unwrapper
from safeloader.engine.runner import Reseeding, Started
from safeloader.engine.skips import CountedSkip, Skip, Skipped
from safeloader.engine.taps import Known, Peers, Sampled
from safeloader.errors import explain, warn_user
from safeloader.graph.model import OPERATIONS
from safeloader.graph.plan import Axis
from safeloader.options import Options
from safeloader.ranks.group import destroy_group
from safeloader.ranks.lockstep import Lockstep, RankSource
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.ranks.service import Distributed
from safeloader.rng import StageGenerators
from safeloader.runtime.comparison import MAIN, Comparison, StreamId
from safeloader.runtime.main_stream import MainStream
from safeloader.runtime.supervised import MultiProcessing, supervise
from safeloader.services.topology import leaves
from safeloader.upstream.api import DataPipe
from safeloader.upstream.services import take_group_of
from safeloader.workers import passes
from safeloader.workers.passes import NOTHING_MERGED, EpochOrders, Merged
from safeloader.workers.pool import Pool
from safeloader.workers.supervisor import Supervisor

_logger = logging.getLogger("safeloader")
_LISTED = 5


class SkipLedger:
    """Counts skips against `max_skipped`, in the order in which their neighbours are delivered."""

    def __init__(self, budget: int, entries: Iterable[CountedSkip] = ()) -> None:
        self.entries = list(entries)
        self.is_overdrawn = False
        self.elsewhere = 0  # Skips on other ranks that count against the same budget.
        self._budget, self._earlier = budget, 0

    @property
    def counted(self) -> list[CountedSkip]:
        """Those of this epoch. An endless pipeline also has those of the epochs before."""
        return self.entries[self._earlier :]

    def count_from(self, item: int) -> None:
        self._earlier, self.elsewhere = sum(each.at < item for each in self.entries), 0

    def add(self, entry: CountedSkip, error: BaseException) -> None:
        """Raises `error` if the budget is used up."""
        count = len(self.entries) - self._earlier
        if count + self.elsewhere >= self._budget:
            self.is_overdrawn = True
            listed = list(map(_described, self.counted[:_LISTED]))
            listed += [f"and {more} more"] if (more := count + self.elsewhere - len(listed)) else []
            explain(
                error, f"max_skipped={self._budget} is used up. Skipped in this epoch: {'; '.join(listed)}"
            )
            raise error
        self.entries.append(entry)
        if count:
            _logger.warning("Skipped %s", _described(entry))
        else:
            warn_user(
                f"Skipped {_described(entry)}. Up to max_skipped={self._budget} are left out in each epoch, "
                "and loader.skipped lists them."
            )


def _described(entry: CountedSkip) -> str:
    stage, origin, error = entry.skip.shown
    return f"{origin or 'an item'} in {stage}: {error}"


class Run:
    """One chain of services over one copy of the pipeline. It counts its own items, before any dealing."""

    def __init__(self, pipe: DataPipe, service: Any, options: Options, share: Collection[object]) -> None:
        self.output: Any = pipe  # A custom service may turn it into any iterable.
        self.items: Iterator[Any] = iter(())
        self.ledger = SkipLedger(options.max_skipped)
        self.rank, self.sequences = 0, [0]  # What it is among the epoch's streams.
        self.is_dealt = False
        # For each change of a `mix`: the items of each of its sequences by then, and the old weights.
        self.earlier_weights: list[tuple[list[int], Weights]] = []
        self.generators: StageGenerators | None = None  # For its stages in this process.
        self._service = service
        self._options = options
        self._main = MainStream(
            pipe, options, share, self._count_skip, self._warn, partial(self._compare, MAIN)
        )
        self._comparison = Comparison(options.checks)
        self._pid = os.getpid()
        self._warned: set[str] = set()  # In this epoch. Every worker may say the same.
        self._counters: Counters | None = None
        supervise(service, options)
        self._with_workers = [part for part in leaves(service) if isinstance(part, MultiProcessing)]
        self._distributed = next((part for part in leaves(service) if isinstance(part, Distributed)), None)

    @property
    def pool(self) -> Pool | None:
        for part in self._with_workers:
            if part.safe_pool:
                return part.safe_pool
        return None

    @property
    def lockstep(self) -> Lockstep | None:
        return self._distributed.safe_lockstep if self._distributed else None

    @property
    def is_under_output(self) -> bool:
        """False if a custom service makes other items of its own."""
        return self._main.is_under(self.output)

    def start(
        self,
        service_state: bytes | None,
        supervisor: Supervisor | None = None,
        workers: Container[int] | None = None,
    ) -> None:
        """With a `supervisor`, its streams go to that one's processes: all, or only those in `workers`."""
        for part in self._with_workers:
            part.safe_supervisor, part.safe_streams = supervisor, workers
        if self._service is not None:
            if service_state is None:
                self.output = self._service.initialize(self.output)
            else:
                self.output = self._service.restore(self.output, service_state)
        self._main.find_root(self.output)

    def begin_epoch(
        self, start: EpochStart, peers: Peers | None, comparison: Comparison, taken: Callable[[], int]
    ) -> None:
        """Seed the epoch, and tell each stream where it will resume. `taken` counts the delivered items."""
        pool, progress = self.pool, start.progress
        self.ledger = SkipLedger(self._options.max_skipped, progress.skips)
        self._counters, self._comparison = progress.counters, comparison
        self._warned.clear()
        if pool:
            pool.orders = EpochOrders(
                start.label,
                self._bookmarks(start, pool),
                start.reseeding,
                lambda: self._merged(taken()),
                lambda worker, skip, error, merged: self._count_skip(skip, error, 1 + worker, merged),
                self._warn,
                lambda: self._merged_for(taken()),
                partial(self._peers_of_child, peers),
                self._compare,
            )
        self._main.before_seeding()
        if self._service is not None:
            with self.waiting():
                iter_reset_fn = self._service.initialize_iteration(start.seeds)
            if iter_reset_fn:
                self.output = iter_reset_fn(self.output)
        elif start.seeds_stages:
            OPERATIONS.seed_graph(self.output, start.seeds)
        earlier = tuple((counts[0], old) for counts, old in self.earlier_weights if counts[0])
        own_peers = peers and replace(peers, number=self.rank)
        self._main.start(self.output, start, own_peers, taken, () if pool else earlier)
        if pool and self._options.track_origins:
            is_last = self.is_under_output and self._main.started is None
            pool.unwrapper = None if is_last else Unwrapper()
        self._main.is_read_ahead = self.reads_ahead
        hides_merged = self.reads_ahead and not self._main.only_passes_on
        self._main.count_merged = pool.merged if pool and hides_merged else None
        self.items = iter(self.output)

    def begin_window(self, taken: int) -> None:
        """Count skips and restarts from that item on."""
        self.ledger.count_from(taken)
        if taken and (pool := self.pool):
            pool.supervisor.deaths.clear()

    def shared_generators(self) -> list[SharedGenerator]:
        """Every copy of them in its processes, as the epoch begins."""
        return [generator for each in self._started().values() for generator in each.generators]

    def known(self) -> dict[StreamId, list[Known]]:
        return {StreamId(self.rank, child): each.known for child, each in self._started().items()}

    def reseed(self, reseeding: Reseeding) -> None:
        self._main.reseed(reseeding)
        if pool := self.pool:
            with self.waiting():
                pool.reseed(reseeding)

    def skip(self, count: float, on_progress: Callable[[int], object]) -> int:
        """Pass over the epoch's first items, seeking where possible. Returns how many there were."""
        main = self._main
        if not self.is_under_output:
            return main.discard(self.timed(self.items), count, on_progress)
        with self.waiting(), self.as_stages():
            if main.only_passes_on and (pool := self.pool):
                return pool.skip(count, on_progress)
            return main.skip(count, self._counters, self._noting_progress(on_progress))

    def source(self) -> RankSource:
        """Its items, for a lockstep that stands outside its graph."""
        ahead = ReadAhead(
            self.output if self.lockstep is None else self.lockstep.datapipe, self.as_stages, self.items
        )
        return RankSource(self.sequences, ahead, self.lengths if len(self.sequences) > 1 else None)

    def lengths(self) -> list[int | None]:
        assert self.pool is not None
        return self.pool.lengths()

    def own_iterator(self) -> Any:
        """The iterator whose attributes the user's iterator shows."""
        return self._main.own_iterator() or self.items

    def timed(self, items: Iterator[Any]) -> Iterator[Any]:
        """`items`, each of which has to come within `timeout`."""
        pool = self.pool
        if pool and pool.supervisor.times_each_item(has_threads=self._main.has_threads):
            return _timed(items, pool)
        return items

    def progress(self, taken: int) -> RankProgress:
        """What a state needs of this run. It asks nothing of the workers."""
        marks = [self._main.mark(taken), *(pool.marks(self._merged(taken)) if (pool := self.pool) else ())]
        return RankProgress(tuple(marks), tuple(self.ledger.entries), counters=self._main.counters(taken))

    def source_counts(self, taken: int) -> list[Counts]:
        """Those of each stream that runs a `mix`, as of that many items."""
        own = [self._main.sources.at(taken)]
        if (pool := self.pool) is None:
            return own
        return own if own[0] else pool.source_counts(self._merged(taken))

    def skipped(self, taken: int, finished: bool) -> list[Skipped]:
        """Without those that the lockstep or a thread has read ahead to."""
        is_over = finished or self.ledger.is_overdrawn or not self.reads_ahead
        return [each.skip.shown for each in self.ledger.counted if each.at < taken + is_over]

    @property
    def draws_ahead(self) -> bool:
        return self._main.draws_ahead

    def end_epoch(self) -> None:
        self._main.fill_queues()
        if self._service is not None:
            self._service.finalize_iteration()

    def leave_epoch(self, leaving: Leaving) -> str | None:
        """Returns the name of something that the epoch leaves for later ones, and that no mark can hold."""
        pool, main = self.pool, self._main
        if pool is None:
            main.fill_queues()
            return self._leave_main(leaving)
        # Stages here may yet read on, and the workers must not take that for delivery.
        pool.orders = replace(pool.orders, leaving_at=lambda: NOTHING_MERGED)
        merged = self._merged_for(leaving.taken)
        if main.has_threads and not main.may_remember:  # Otherwise its stages may have to read on.
            pool.abandon()
        if (
            main.hides_count_in_thread
            and pool.remembers
            and not (leaving.finished and pool.has_ended and not leaving.surplus)
        ):
            self._warn(
                "The workers' stages carry something over to the next epoch, and a prefetching stage in the "
                "main process had read them ahead by an unknown amount. The next epoch can differ from run "
                "to run, and a resume in it may repeat or lose samples. Remove that stage, since the "
                "workers prefetch already."
            )
        carried = self._leave_main(leaving)
        with self.waiting():
            return pool.leave(merged, leaving) or carried

    def close(self) -> None:
        if self._pid != os.getpid():  # A forked process leaves its parent's run alone.
            return
        try:
            if pool := self.pool:
                pool.abandon()
            self._main.close(3)
            self.items = iter(())
            if self._service is not None:
                self._service.finalize_iteration()
        finally:
            if self._service is not None:
                self._service.finalize()
            for pipe in self._main.syncing_stages:
                destroy_group(take_group_of(pipe))
                pipe.shutdown()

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

    @property
    def reads_ahead(self) -> bool:
        """Whether this process may read its stream further than the user has."""
        has_own_generators = self.lockstep is not None and self.lockstep.generators is not None
        return self.is_dealt or has_own_generators or self._main.is_prefetched

    def _bookmarks(self, start: EpochStart, pool: Pool) -> list[Bookmark]:
        """For each worker, and then for the dispatcher."""
        bookmarks = [start.bookmark(1 + index) for index in range(len(pool.children))]
        marks = (each.mark for each in bookmarks[: len(pool.workers)])
        lengths = [mark.count if mark and mark.ended else math.inf for mark in marks]
        for counts, old in self.earlier_weights:
            for index, count in enumerate(counts if len(counts) > 1 else passes.shares(counts[0], lengths)):
                earlier = (*bookmarks[index].earlier_weights, (count, old))
                if count:  # Otherwise the stream never had them.
                    bookmarks[index] = bookmarks[index]._replace(earlier_weights=earlier)
        return bookmarks

    def _leave_main(self, leaving: Leaving) -> str | None:
        leaving = leaving._replace(must_read_on=leaving.must_read_on and self._main.may_remember)
        with self.waiting(), self.as_stages():
            carried = self._main.leave(leaving if self.reads_ahead else None)
        self.items = iter(())
        return carried

    def _merged(self, taken: int) -> int | None:
        """How many of the workers' items that many of its own have used, unless a stage here hides it."""
        return taken if self._main.only_passes_on and self.is_under_output else None

    def _merged_for(self, taken: int) -> Merged:
        """Where the workers are left, if the epoch ends after that many items."""
        assert self.pool is not None
        return self._main.merged_for(taken) or self.pool.merged(self._merged(taken))

    def as_stages(self) -> contextlib.AbstractContextManager[object]:
        """To be entered by whatever runs its stages in this process."""
        generators = self.generators or (None if self.lockstep is None else self.lockstep.generators)
        return generators.in_use() if generators else contextlib.nullcontext()

    def _started(self) -> dict[int, Started]:
        pool = self.pool
        children = zip(map(pool.number_of, pool.children), pool.started, strict=False) if pool else ()
        return ({MAIN: self._main.started} if self._main.started else {}) | dict(children)

    def _peers_of_child(self, peers: Peers | None, child: int) -> Peers | None:
        assert self.pool is not None
        first = self.pool.workers[0].job.info
        return peers and replace(
            peers,
            replicated=peers.replicated | (Axis.WORKERS if first.num_workers > 1 else Axis.NONE),
            number=self.rank * first.num_workers + child,
            spans_ranks=peers.spans_ranks
            and child == first.worker_id,  # One stream's lists stand for its rank.
        )

    def _noting_progress(self, on_progress: Callable[[int], object]) -> Callable[[int], object]:
        def note(more: int) -> None:
            if pool := self.pool:
                pool.supervisor.note_progress()
            on_progress(more)

        return note

    def _count_skip(self, skip: Skip, error: BaseException, stream: int = 0, merged: int = 0) -> None:
        self.ledger.add(
            CountedSkip(stream, merged if self._main.only_passes_on else self._main.count, skip), error
        )

    def _compare(self, child: int, sampled: Sampled) -> None:
        if child != MAIN and not self._main.only_passes_on:  # A stage here may yet divide the items by rank.
            sampled = sampled._replace(
                check=replace(sampled.check, distinct=sampled.check.distinct & ~Axis.RANKS)
            )
        self._comparison.add(StreamId(self.rank, child), sampled)

    def _warn(self, text: str) -> None:
        if text[:30] not in self._warned:
            self._warned.add(text[:30])
            warn_user(text)


def _timed(items: Iterable[Any], pool: Pool) -> Iterator[Any]:
    supervisor = pool.supervisor
    supervisor.restart_timeout()
    for item in items:
        supervisor.time_left = math.inf
        yield item
        supervisor.restart_timeout()
    supervisor.time_left = math.inf
