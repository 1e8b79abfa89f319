"""This rank's part of an epoch: the runs of its streams, and the dealing of their items among the ranks.

As a rule there is one run, under the user's own services. Streams that those services would not make, because
of `num_streams` or because they were saved on another topology, run under services that stand in for them.
Those share this rank's `num_workers` processes.
"""

from __future__ import annotations

import contextlib
import copy
import math
import multiprocessing
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from safeloader.checkpoint.position import Epoch
from safeloader.checkpoint.progress import EpochStart, RankProgress
from safeloader.checkpoint.streams import DISTRIBUTED, IN_PROCESS, WORKERS, Dealt, Streams, hooks_of
from safeloader.engine.marks import MAIN_STREAM, Leaving
from safeloader.engine.origins import Counts
from safeloader.engine.reshuffles import Reshuffles
from safeloader.engine.runner import Reseeding
from safeloader.engine.skips import CountedSkip, Skipped
from safeloader.engine.taps import Peers
from safeloader.errors import RankError, warn_user
from safeloader.graph.plan import Axis
from safeloader.options import Options
from safeloader.ranks import dealing
from safeloader.ranks.group import EPOCH, Ranks
from safeloader.ranks.lockstep import Lockstep, Shared
from safeloader.ranks.parallel import compared_with_peers
from safeloader.ranks.service import AsSavedRank, connect_ranks
from safeloader.rng import StageGenerators
from safeloader.runtime.comparison import Comparison
from safeloader.runtime.reseeding import generators_to_reseed
from safeloader.runtime.run import Run
from safeloader.services.topology import leaves, workers_of
from safeloader.upstream.api import (
    DataPipe,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
    iter_pipes,
)
from safeloader.upstream.services import arguments_of
from safeloader.upstream.states import for_epoch
from safeloader.workers.supervisor import Hosting, Supervisor


class PipeSource(Protocol):
    """What `host` needs of the loader's template."""

    @property
    def shared_data(self) -> tuple[object, ...]: ...

    def working_copy(self, streams: Streams) -> DataPipe: ...

    def fits_a_worker(self) -> bool: ...


class LocalStreams:
    """Call `start_own`, or else `connect` and `host`. Positions are counted in steps."""

    def __init__(self, service: Any, options: Options, share: Collection[object]) -> None:
        self.runs: list[Run] = []
        self.streams: Streams | None = None  # Those that the runs make.
        self.ranks: Ranks | None = None
        self.is_own = False  # The user's services run.
        self.deals = False  # The items go through the lockstep, which reads ahead.
        self.comparison = Comparison(options.checks)
        self._service, self._options, self._share = service, options, share
        self._lockstep: Lockstep | None = None
        self._supervisor: Supervisor | None = None
        self._workers: list[int] = []  # Of each rank.
        self._in_workers = False  # Saved ranks that had no workers have one each.
        self._dealt = Dealt()  # Of the epoch that the runs are in.
        self._pid = os.getpid()

    @property
    def is_usable(self) -> bool:
        """False in a forked process, and once the process group that it began under has been destroyed."""
        return self._pid == os.getpid() and not (self.ranks and self.ranks.is_outdated)

    def agree(self, content: Any) -> list[Any]:
        """Give `content` to every rank, and return what each of them gave."""
        return self.ranks.exchange(EPOCH, content) if self.ranks else [content]

    def announcing_errors(self) -> contextlib.AbstractContextManager[object]:
        """For errors outside the lockstep, which the other ranks would otherwise wait out."""
        is_awaited = self._options.uneven_ranks != "keep"
        return self.ranks.announcing_errors() if self.ranks and is_awaited else contextlib.nullcontext()

    def start_own(self, pipe: DataPipe, streams: Streams, service_state: bytes | None) -> None:
        self.is_own, self.streams = True, streams
        self.runs = [run := Run(pipe, self._service, self._options_for(streams), self._share)]
        run.start(service_state)
        self.ranks, self._lockstep = run.lockstep.ranks if run.lockstep is not None else None, run.lockstep
        run.rank = self.ranks.rank if self.ranks else 0
        run.sequences = [run.rank if streams.in_step else 0]
        self._meet()

    def connect(self, pipe: DataPipe) -> None:
        parts = list(leaves(self._service))
        for part in parts:
            if isinstance(part, DistributedReadingService):
                self.ranks = connect_ranks(part, self._options, pipe, has_workers=any(map(workers_of, parts)))
        self._meet()

    def host(self, streams: Streams, dealt: Dealt, source: PipeSource) -> bool:
        """Run this rank's share of `streams`, in an epoch that is `dealt` so. True if that took new runs."""
        ranks = self.ranks if self.ranks and streams.in_step else Ranks(None)
        workers = self._workers if streams.in_step else [0]
        hosts = dealing.hosts_of(streams.sequences, workers, dealt.used(0) % ranks.size)
        if self._lockstep is not None and (self.streams, self._lockstep.hosts) == (streams, hosts):
            return False
        self._close_runs()
        self.streams, self._lockstep = streams, Lockstep(None, ranks, self._options.uneven_ranks)
        self._lockstep.hosts = hosts
        own = [sequence for sequence, host in enumerate(hosts) if host == ranks.rank]
        settings = _settings_of(self._service)
        context = multiprocessing.get_context(settings.get("multiprocessing_context"))
        processes = int(settings.get("num_workers", 0))
        self._in_workers = bool(processes) and _may_get_workers(streams) and source.fits_a_worker()
        running = (
            replace(streams, workers=1, services=[DISTRIBUTED, WORKERS]) if self._in_workers else streams
        )
        count = len(own) * (1 if streams.is_fixed else running.workers)
        saved_services = len(streams.services) if self._in_workers else 0
        hosting = Hosting(processes, context, count, source.shared_data, saved_services)
        supervisor = self._supervisor = Supervisor(self._options, hosting)
        options = replace(
            self._options_for(streams),
            process_group=None,
            shares_process=len(own) > 1 and not running.workers,
        )
        for sequences in [own] if streams.is_fixed and own else ([each] for each in own):
            rank = 0 if streams.is_fixed else sequences[0] if streams.in_step else self._rank
            pipe = source.working_copy(running)
            if isinstance(pipe, iter_pipes.FullSync):  # The lockstep takes its place.
                pipe = pipe.datapipe
            run = Run(pipe, _service_like(running, rank, self._service), options, self._share)
            run.rank, run.sequences = rank, sequences
            self.runs.append(run)
            run.start(None, supervisor, set(own) if streams.is_fixed else None)
        supervisor.launch()
        if streams.is_fixed and sum(self._workers) > streams.workers and not self._rank:
            warn_user(
                f"There are {sum(self._workers)} workers for num_streams={streams.workers}, so some have "
                "nothing to do. Use fewer, or begin the run with more streams."
            )
        return True

    def enter(
        self,
        epoch: Epoch,
        progress: list[str],
        new_reshuffles: Callable[..., Reshuffles],
        delivered: Callable[[], int],
        shared: Shared | None,
    ) -> Any:
        """Seed the epoch, and tell each stream where it will resume. Returns upstream's seed generator.

        Args:
            progress: The saved marks of each sequence.
            delivered: Gives the steps of this epoch that the user has had.
            shared: None if the epoch is read only for what it leaves to the next.
        """
        streams, dealt = self.streams, epoch.dealt
        assert streams is not None
        self._dealt, seeds = dealt, for_epoch(epoch.generator, epoch.repeat)
        self.comparison = Comparison(self._options.checks, streams, is_shared=self._size > 1)
        seed = f"{epoch.generator} {epoch.repeat}"
        reseeding = None if epoch.reseeds == [] else Reseeding(epoch.reseeds, seed)
        axes = Axis.RANKS if streams.ranks > 1 else Axis.NONE
        peers = Peers(seed, axes, bool(streams.hooks or streams.is_custom)) if epoch.is_current else None
        is_moved = not (self.is_own or streams.is_fixed)
        self.deals = is_moved or dealt.ranks > 1
        peers = peers and replace(peers, spans_ranks=streams.is_fixed and self.deals)
        if (lockstep := self._lockstep) is not None:
            lockstep.lengths, lockstep.balanced = dealt.lengths, dealt.balanced
            lockstep.start, lockstep.shared = dealt.used(0), shared
        changes = [(dealing.taken(at, dealt.lengths), old) for at, old in epoch.earlier_weights]
        for run in self.runs:
            seeds = for_epoch(epoch.generator, epoch.repeat)
            drawn = epoch.draws if self.is_own or not run.sequences[0] else copy.deepcopy(epoch.draws)
            start = EpochStart(
                seeds,
                epoch.seeds_stages,
                epoch.label,
                reseeding,
                partial(new_reshuffles, drawn, derive=streams.ranks > 1),
                self._saved_progress(run, epoch, progress),
                shared is not None and dealt.used(epoch.delivered) > 0,
            )
            run.is_dealt = self.deals
            # Several streams must not draw from one generator, nor may peers draw from their scripts'.
            if is_moved and (streams.sequences > 1 or dealt.ranks > 1 or self._has_outsiders):
                run.generators = StageGenerators(f"{epoch.generator} {run.rank}")
            run.earlier_weights = [([taken[each] for each in run.sequences], old) for taken, old in changes]
            run.begin_epoch(start, peers, self.comparison, partial(self._taken_now, run, delivered))
        self.begin_window()
        return seeds

    def begin_window(self) -> None:
        """Count skips and restarts from here on. An endless pipeline has several epochs in one pass."""
        for run in self.runs:
            run.begin_window(replace(self._dealt, offset=0).taken_from(run.sequences, 0))

    def reseed_out_of_step(self, epoch: Epoch, last: Epoch | None, *, after_break: bool) -> None:
        """Give one new seed to the copies of each generator before a sharder that no longer agree."""
        copies = self.runs[0].shared_generators() if self.runs else []
        keys = generators_to_reseed(
            self.agree, copies, epoch, last, after_break=after_break, is_fixed=self._is_fixed
        )
        for run in self.runs if keys else ():
            run.reseed(Reseeding(keys, f"{epoch.generator} {epoch.repeat}"))

    def compare_streams(self, last: Comparison) -> None:
        """Compare what is known of the new epoch up front, and the rest of the last one's samples."""
        known = {source: each for run in self.runs for source, each in run.known().items()}
        self.comparison.begin(known, last, self.agree)

    def skip(self, steps: float, on_progress: Callable[[int], object]) -> int | None:
        """Pass over the epoch's first steps, seeking if it can. If a run has too few items, says how many."""
        for run in self.runs:
            wanted = steps  # If a custom service makes the items, they are dealt again as they are read.
            if run.is_under_output and steps < math.inf:
                wanted = self._dealt.taken_from(run.sequences, int(steps))
            if (found := run.skip(wanted, on_progress)) < wanted < math.inf:
                return found
        if self._lockstep is not None and steps < math.inf and all(run.is_under_output for run in self.runs):
            self._lockstep.start = self._dealt.used(int(steps))
        return None

    def items(self) -> Iterator[Any]:
        """The rest of the epoch, as the user gets it."""
        if self.is_own:
            return self.runs[0].timed(self.runs[0].items)
        assert self._lockstep is not None
        items = self._lockstep.deal([run.source() for run in self.runs]) if self.deals else self.runs[0].items
        items = compared_with_peers(items, self.ranks) if self.ranks else items
        return self.runs[0].timed(items) if self.runs else items

    def progress(self, steps: int) -> dict[int, RankProgress]:
        """What a state needs of each sequence that is read here. It asks nothing of the workers."""
        found: dict[int, RankProgress] = {}
        for run in self.runs:
            progress = run.progress(self._dealt.taken_from(run.sequences, steps))
            progress = _as_main(progress) if self._in_workers else progress
            parts = _by_stream(progress) if self._is_fixed else [progress]
            found |= dict(zip(run.sequences, parts, strict=True))
        return found

    def source_counts(self, steps: int) -> list[Counts]:
        """What the mixes of each stream that is read here had taken for the epoch's first steps."""
        taken = partial(self._dealt.taken_from, steps=steps)
        return [counts for run in self.runs for counts in run.source_counts(taken(run.sequences))]

    def lengths(self) -> list[int | None]:
        """Of all sequences, as far as they have run out. Without dealing, only the merge has seen that."""
        return self.runs[0].lengths() if self._is_fixed and not self.deals else self._dealt.lengths

    def skipped(self, steps: int, finished: bool) -> list[Skipped]:
        return [
            each
            for run in self.runs
            for each in run.skipped(self._dealt.taken_from(run.sequences, steps), finished)
        ]

    def leave(self, steps: int | None, leaving: Leaving) -> str | None:
        """`steps` is None if nothing has been read. Returns the name of something that no mark can hold."""
        carried = [
            run.leave_epoch(
                leaving._replace(taken=0 if steps is None else self._dealt.taken_from(run.sequences, steps))
            )
            for run in self.runs
        ]
        return next(filter(None, carried), None)

    def close(self) -> None:
        if self._pid == os.getpid():
            with contextlib.ExitStack() as stack:
                if self.ranks and not self.is_own:
                    stack.callback(self.ranks.close)
                self._close_runs()

    @property
    def _rank(self) -> int:
        return self.ranks.rank if self.ranks else 0

    @property
    def _size(self) -> int:
        return self.ranks.size if self.ranks else 1

    @property
    def _has_outsiders(self) -> bool:
        return bool(self.ranks and self.ranks.has_outsiders)

    @property
    def _is_fixed(self) -> bool:
        return bool(self.streams and self.streams.is_fixed)

    def _meet(self) -> None:
        options, workers = self._options, int(sum(map(workers_of, leaves(self._service))))
        ending = f'uneven_ranks="{options.uneven_ranks}"'
        if options.uneven_ranks != "keep":
            ending += f" and epoch_length={options.epoch_length}"
        answers = self.agree([options.serial, workers, ending])
        serials, self._workers, endings = map(list, zip(*answers, strict=True))
        if self._size > 1:
            self.comparison.check_pairing(serials)
        for rank, theirs in enumerate(endings):
            if theirs != endings[0]:
                raise RankError(
                    f"Rank 0 has {endings[0]}, but rank {rank} has {theirs}, so their epochs would end at "
                    "different steps. Give every rank the same."
                )

    def _options_for(self, streams: Streams) -> Options:
        is_alone = streams.workers <= 1 and streams.ranks == 1 and self._options.is_only_stream
        return replace(self._options, is_only_stream=is_alone)

    def _taken_now(self, run: Run, delivered: Callable[[], int]) -> int:
        return self._dealt.taken_from(run.sequences, delivered())

    def _saved_progress(self, run: Run, epoch: Epoch, texts: list[str]) -> RankProgress:
        parts = [RankProgress.from_text("".join(texts[each : each + 1])) for each in run.sequences]
        lengths = [epoch.dealt.lengths[each] for each in run.sequences]
        progress = _of_streams(parts, lengths) if self._is_fixed else parts[0]
        progress = _as_worker(progress) if self._in_workers else progress
        taken = epoch.dealt.taken_from(run.sequences, epoch.delivered) + epoch.finished
        return replace(progress, skips=tuple(each for each in progress.skips if each.at < taken))

    def _close_runs(self) -> None:
        runs, self.runs = self.runs, []
        with contextlib.ExitStack() as stack:
            if self._supervisor:
                stack.callback(self._supervisor.close)
            for run in runs:
                stack.callback(run.close)


def _may_get_workers(streams: Streams) -> bool:
    """A single rank draws from the script's own generators, and hooks expect the main process."""
    is_plain = streams.services in ([DISTRIBUTED], [DISTRIBUTED, IN_PROCESS]) and not streams.hooks
    return is_plain and streams.ranks > 1


def _as_worker(progress: RankProgress) -> RankProgress:
    """That of a rank without workers, as if its one worker had made it."""
    mark = progress.bookmark(MAIN_STREAM).mark
    return RankProgress((None, mark), tuple(each._replace(stream=1) for each in progress.skips))


def _as_main(progress: RankProgress) -> RankProgress:
    """The reverse of `_as_worker`."""
    return RankProgress(
        progress.marks[1:], tuple(each._replace(stream=MAIN_STREAM) for each in progress.skips)
    )


def _by_stream(progress: RankProgress) -> list[RankProgress]:
    """As if each worker were a rank with one worker, so that any rank can take it over."""
    found = []
    for child, mark in enumerate(progress.marks[1:], 1):
        skips = (
            CountedSkip(1, skip.before_item, skip) for stream, _, skip in progress.skips if stream == child
        )
        found.append(RankProgress((None, mark), tuple(skips)))
    return found


def _of_streams(parts: list[RankProgress], lengths: list[int | None]) -> RankProgress:
    """The reverse of `_by_stream`."""

    def merged_before(child: int, count: int) -> int:
        turns = (count + (other < child) for other in range(len(parts)))
        return sum(
            turn if length is None else min(turn, length) for turn, length in zip(turns, lengths, strict=True)
        )

    skips = [
        CountedSkip(1 + child, merged_before(child, at), skip)
        for child, part in enumerate(parts)
        for _, at, skip in part.skips
    ]
    marks = (part.marks[1] if part.marks else None for part in parts)
    return RankProgress((None, *marks), tuple(sorted(skips, key=lambda each: each.at)))


def _settings_of(service: Any) -> dict[str, Any]:
    """The arguments of all the services. Those of one with workers count most."""
    parts = sorted(leaves(service), key=workers_of)
    return {name: value for part in parts for name, value in arguments_of(part).items()}


def _service_like(streams: Streams, rank: int, own: Any) -> Any:
    """The chain of services that makes one rank of `streams`, with the settings and hooks of the user's."""
    settings, hooks, parts = _settings_of(own), hooks_of(own), []
    for kind in streams.services:
        if kind == DISTRIBUTED:
            parts.append(AsSavedRank(rank, streams.ranks))
            continue
        init, reset = hooks.pop("init", None), hooks.pop("reset", None)
        if kind == WORKERS:
            names = ("multiprocessing_context", "worker_prefetch_cnt", "main_prefetch_cnt")
            kept = {name: settings[name] for name in names if name in settings}
            parts.append(
                MultiProcessingReadingService(
                    streams.workers, **kept, worker_init_fn=init, worker_reset_fn=reset
                )
            )
        else:
            parts.append(InProcessReadingService(settings.get("prefetch_cnt", 0), init, reset))
    return SequentialReadingService(*parts) if parts else None
