"""A pipeline in motion under its reading service, whichever that is."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from safeloader.errors import warn_user
from safeloader.execution.resuming.counters import Counters
from safeloader.execution.resuming.marks import Leaving
from safeloader.execution.resuming.progress import CountedSkip, SkipLedger
from safeloader.execution.runner import Reseeding
from safeloader.execution.skips import Skip, Skipped
from safeloader.execution.state.cross_epoch import SharedGenerator
from safeloader.execution.taps import Peers, Sampled
from safeloader.options import Options
from safeloader.plan.operations import OPERATIONS
from safeloader.plan.sharding import Axis
from safeloader.ranks import dealing
from safeloader.ranks.group import EPOCH, Ranks, destroy_group
from safeloader.ranks.lockstep import Lockstep
from safeloader.ranks.service import Distributed
from safeloader.ranks.sharing import Shared
from safeloader.resume.progress import EpochStart, RankProgress
from safeloader.runtime.comparison import MAIN, Comparison
from safeloader.runtime.main_stream import MainStream
from safeloader.runtime.supervised import MultiProcessing, supervise
from safeloader.services.topology import leaves, topology_of
from safeloader.upstream.api import DataPipe
from safeloader.upstream.services import take_group_of
from safeloader.workers.passes import NOTHING_MERGED, EpochOrders, Merged
from safeloader.workers.pool import Pool


class Run:
    """Begins, positions and leaves epochs in this process and its workers, as `Epochs` tells it to."""

    def __init__(self, pipe: DataPipe, service: Any, options: Options, share: Collection[object]) -> None:
        self.output: Any = pipe  # A custom service may turn it into any iterable.
        self.items: Iterator[Any] = iter(())
        self.ledger = SkipLedger(options.max_skipped)
        self._service = service
        self._options = options
        self._main = MainStream(pipe, options, share, self._count_skip, self._warn, self._compare)
        self.comparison = Comparison(options.checks, 0, 0)
        self._pid = os.getpid()
        self._warned: set[str] = set()  # In this epoch. Every worker may say the same.
        self._counters: Counters | None = None
        self._topology = topology_of(service, group=options.process_group)
        supervise(service, options)
        self._with_workers = [part for part in leaves(service) if isinstance(part, MultiProcessing)]
        self._distributed = next((part for part in leaves(service) if isinstance(part, Distributed)), None)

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
        for part in self._with_workers:
            if part.safe_pool:
                return part.safe_pool
        return None

    @property
    def ranks(self) -> Ranks | None:
        return self._distributed.safe_ranks if self._distributed else None

    @property
    def lockstep(self) -> Lockstep | None:
        return self._distributed.safe_lockstep if self._distributed else None

    def start(self, service_state: bytes | None) -> None:
        if self._service is not None:
            if service_state is None:
                self.output = self._service.initialize(self.output)
            else:
                self.output = self._service.restore(self.output, service_state)
        self._main.find_root(self.output)
        if (ranks := self.ranks) and ranks.size > 1:
            self.comparison.check_pairing(self.agree(self._options.serial))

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

    def begin_epoch(self, start: EpochStart, delivered: Callable[[], int], shared: Shared | None) -> None:
        """Seed the epoch, and tell each stream where it will resume. The last epoch must have been left."""
        pool, progress = self.pool, start.progress
        self._warned.clear()
        self.ledger = SkipLedger(self._options.max_skipped, progress.skips)
        self._counters = progress.counters
        workers, ranks = len(pool.workers) if pool else 0, self.ranks
        self.comparison = Comparison(self._options.checks, ranks.rank if ranks else 0, workers)
        across_ranks = Axis.RANKS if ranks and ranks.size > 1 else Axis.NONE
        has_hooks = bool(self._topology.hooks or self._topology.custom_services)
        peers = None if start.shared_seed is None else Peers(start.shared_seed, across_ranks, has_hooks)
        if pool:
            pool.orders = EpochOrders(
                start.label,
                [start.bookmark(1 + index) for index in range(len(pool.supervisor.children))],
                start.reseeding,
                lambda: self._merged(delivered()),
                lambda worker, skip, error, merged: self._count_skip(skip, error, 1 + worker, merged),
                self._warn,
                lambda: self._merged_for(delivered()),
                peers
                and replace(peers, replicated=across_ranks | (Axis.WORKERS if workers > 1 else Axis.NONE)),
                self.comparison.add,
            )
        self._main.before_seeding()
        if self._service is not None:
            with self.waiting():
                iter_reset_fn = self._service.initialize_iteration(start.seeds)
            if iter_reset_fn:
                self.output = iter_reset_fn(self.output)
        elif start.seeds_stages:
            OPERATIONS.seed_graph(self.output, start.seeds)
        if (lockstep := self.lockstep) is not None:
            lockstep.shared = shared
            lockstep.lengths = list(progress.lengths or lockstep.lengths)
        self._main.start(self.output, start, peers, lambda: self._taken(delivered()))
        self.comparison.may_divide_later = not self._main.only_passes_on and pool is not None
        self._main.is_read_ahead = self.reads_ahead
        hides_merged = self.reads_ahead and not self._main.only_passes_on
        self._main.count_merged = pool.merged if pool and hides_merged else None
        self.items = iter(self.output)

    def shared_generators(self) -> list[SharedGenerator]:
        """Every copy of them in this rank's processes, as the epoch begins."""
        started = [self._main.started, *(self.pool.started if self.pool else ())]
        return [generator for each in started if each for generator in each.generators]

    def compare_streams(self, last: Comparison) -> None:
        """Compare what is known of the new epoch up front, and the rest of the last one's samples."""
        started = {MAIN: self._main.started, **dict(enumerate(self.pool.started if self.pool else ()))}
        known = {stream: each.known for stream, each in started.items() if each}
        self.comparison.begin(known, last, self.agree if self.ranks and self.ranks.size > 1 else None)

    def reseed(self, reseeding: Reseeding) -> None:
        self._main.reseed(reseeding)
        if pool := self.pool:
            with self.waiting():
                pool.reseed(reseeding)

    def skip(self, steps: float, on_progress: Callable[[int], object]) -> int | None:
        """Pass over the epoch's first items, seeking where possible. If there are fewer, returns how many."""
        main, lockstep = self._main, self.lockstep
        if not main.is_under(self.output):  # A custom service makes the items, so they all have to be read.
            wanted = steps
            found = main.discard(self.timed_items(), steps, on_progress)
        else:
            wanted = steps if steps == math.inf else self._taken(int(steps))
            if lockstep is not None and steps < math.inf:
                lockstep.skipped = int(steps)
            with self.waiting(), self.as_stages():
                if main.only_passes_on and (pool := self.pool):
                    found = pool.skip(wanted, on_progress)
                else:
                    found = main.skip(wanted, self._counters, self._noting_progress(on_progress))
        return found if found < wanted < math.inf else None

    def own_iterator(self) -> Any:
        """The iterator whose attributes the user's iterator shows."""
        return self._main.own_iterator() or self.items

    def timed_items(self) -> Iterator[Any]:
        pool = self.pool
        if pool and pool.supervisor.times_each_item(has_threads=self._main.has_threads):
            return _timed(self.items, pool)
        return self.items

    def progress(self, delivered: int) -> RankProgress:
        """What a state needs of this rank. It asks nothing of the workers."""
        taken, pool, lockstep = self._taken(delivered), self.pool, self.lockstep
        marks = [self._main.mark(taken), *(pool.marks(self._merged(delivered)) if pool else ())]
        lengths = (
            lockstep.lengths
            if lockstep is not None and any(each is not None for each in lockstep.lengths)
            else ()
        )
        return RankProgress(
            tuple(marks), tuple(self.ledger.entries), tuple(lengths), self._main.counters(taken)
        )

    def skipped(self, delivered: int, finished: bool) -> list[Skipped]:
        """Without those that the lockstep or a thread has read ahead to."""
        is_over = finished or self.ledger.is_overdrawn or not self.reads_ahead
        return [each.skip.shown for each in self.ledger.entries if each.at < self._taken(delivered) + is_over]

    @property
    def draws_ahead(self) -> bool:
        return self._main.draws_ahead

    def end_epoch(self) -> None:
        self._main.fill_queues()
        if self._service is not None:
            self._service.finalize_iteration()

    def leave_epoch(self, delivered: int, *, finished: bool, surplus: bool, remembers: bool) -> str | None:
        """Returns the name of something that the epoch leaves for later ones, and that no mark can hold."""
        pool, main = self.pool, self._main
        leaving = Leaving(self._taken(delivered), finished, surplus, must_read_on=remembers)
        if pool is None:
            main.fill_queues()
            return self._leave_main(leaving)
        # Stages here may yet read on, and the workers must not take that for delivery.
        pool.orders = replace(pool.orders, leaving_at=lambda: NOTHING_MERGED)
        merged = self._merged_for(delivered)
        if main.has_threads and not main.may_remember:  # Otherwise its stages may have to read on.
            pool.abandon()
        if (
            main.hides_count_in_thread
            and pool.remembers
            and not (finished and pool.has_ended and not surplus)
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
        if self.is_inherited:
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
        return ((lockstep := self.lockstep) is not None and lockstep.reads_ahead) or self._main.is_prefetched

    def taken(self, steps: int, lengths: Sequence[int | None]) -> int:
        """How many of this rank's own items that many steps use, once the ranks have these lengths."""
        ranks = self.ranks
        if not (ranks and lengths and self._options.uneven_ranks == "balance"):
            return steps
        return dealing.taken(steps * ranks.size, list(lengths))[ranks.rank]

    def _leave_main(self, leaving: Leaving) -> str | None:
        leaving = leaving._replace(must_read_on=leaving.must_read_on and self._main.may_remember)
        with self.waiting(), self.as_stages():
            carried = self._main.leave(leaving if self.reads_ahead else None)
        self.items = iter(())
        return carried

    def _taken(self, steps: int) -> int:
        return steps if (lockstep := self.lockstep) is None else lockstep.taken(steps)

    def _merged(self, steps: int) -> int | None:
        """How many of the workers' items that many steps have used, unless a stage here hides it."""
        return self._taken(steps) if self._main.only_passes_on and self._main.is_under(self.output) else None

    def _merged_for(self, steps: int) -> Merged:
        """Where the workers are left, if the epoch ends after that many steps."""
        assert self.pool is not None
        return self._main.merged_for(self._taken(steps)) or self.pool.merged(self._merged(steps))

    def as_stages(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if (lockstep := self.lockstep) is None else lockstep.reading()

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

    def _compare(self, sampled: Sampled) -> None:
        self.comparison.add(MAIN, sampled)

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
